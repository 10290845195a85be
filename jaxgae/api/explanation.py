"""Explaining a policy or a rule by a small decision tree, which is itself a rule."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Dict

from jaxgae.api.defaults import with_info_kinds
from jaxgae.api.environments import make_driver
from jaxgae.api.evaluation import Comparison, Contestant, compare, config_of, player_of
from jaxgae.api.limits import check_evaluation_memory
from jaxgae.api.plan import constraints_of, watched_measures
from jaxgae.config import Config, ConfigSource
from jaxgae.core import padding, spaces
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.names import Columns
from jaxgae.core.spec import Spec
from jaxgae.core.types import EnvSource
from jaxgae.envs.driver import Driver
from jaxgae.evaluation.evaluator import LEAST_RUNS, Episodes, usual_episodes
from jaxgae.evaluation.fidelity import Audit, Sampler, share_of_gain
from jaxgae.evaluation.scores import Evaluation
from jaxgae.evaluation.verdicts import as_row, is_better, usual_measure
from jaxgae.learners.collector import RuleActor
from jaxgae.learners.distillation import Examples, fit, meeting
from jaxgae.learners.teacher import Reservoir, Teacher
from jaxgae.models.kinds import KindsAgent
from jaxgae.policies.tree import Node, Parts, Path, Tree, leaves_of
from jaxgae.reports import trees
from jaxgae.reports.progress import wait_display

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROUNDS, _MOST_LEAVES = 8, 256
# A round should meet the first number of decisions, and keeps no more than the second.
_LEAST_DECISIONS, _MOST_DECISIONS = 4096, 16_384
# A round keeps at most this many numbers, so a wide problem would leave too few decisions.
_MOST_NUMBERS, _WIDEST = 2**21, 4096
_MOST_EPISODES = 512
# The teacher is watched for the first number of steps. If no episode ends, the second will do.
_WATCHED_STEPS, _ENDLESS_STEPS = 10_000, 2_000
# A poor tree's episodes are cut at this many times the teacher's longest.
_PATIENCE = 4
# Rounding or a random tie-break may change a few answers when a question is repeated.
_LEAST_REPEATED = 0.9
_SHOWN_DIFFERENCES = 5


class Differences(list[dict[str, Any]]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        return trees.differences(self) if self else "no differences"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as the tree, and the verdict on it. No figure is from episodes that shaped the tree.

    Attributes:
        rule: The tree, as `rule(observation, action_mask)`. It has a number of `leaves`.
        agreement: The share of the tree's decisions in which the policy would have done the same.
        comparison: Of "rule", "tree" and "policy", or without a rule of "policy" and "tree".
        kept, kept_interval: The tree's gain on the rule over the policy's, with its 95% interval.
            They are None unless the policy is clearly better than the rule.
        differences: Up to ten ways in which the policy departs from the rule, the commonest first.
            In a `share` of its decisions the `rule` does one thing and the `policy` would do
            another. `where` has conditions that hold in the share `covered` of those.
    """

    rule: Tree
    agreement: float
    comparison: Comparison
    kept: float | None
    kept_interval: tuple[float, float] | None
    differences: Differences
    _shares: dict[Path, float]

    def __repr__(self) -> str:
        parts = [trees.listing(self.rule, self._shares), self._verdict, str(self.comparison)]
        if shown := self.differences[:_SHOWN_DIFFERENCES]:
            heading = "Where the policy would depart from the rule, in the rule's own episodes:"
            parts.append(f"{heading}\n{trees.differences(shown)}")
        return "\n\n".join(parts)

    def plot(self) -> "Figure":
        """Draw the tree, with the share of the decisions that reach each leaf."""
        return trees.picture(self.rule, self._shares, self._verdict)

    @property
    def _verdict(self) -> str:
        leaves = f"{self.rule.leaves} {'leaf' if self.rule.leaves == 1 else 'leaves'}"
        kept = trees.verdict(self.comparison.table, self.kept, self.kept_interval)
        return (
            f"With {leaves}, the tree acts as the policy would in {trees.percent(self.agreement)} "
            f"of its decisions.\n{kept}"
        )


def explain(
    policy: Contestant,
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    against: Contestant | None = None,
    leaves: int = 12,
    seed: int = 0,
    progress: bool | None = None,
) -> Explanation:
    """Find a decision tree of at most `leaves` that acts like a policy or a rule, and score it.

    In each of several rounds, the last tree plays, the policy says what it would have done there,
    and a new tree is fitted to all its answers so far. Choosing a in place of the policy's best
    costs ln pi(best | s) - ln pi(a | s). The tree that earned most is then scored as `compare`
    would score it, on other episodes. `against` is the rule in use today, and
    kept = (tree - against) / (policy - against). The other arguments are as in `compare`.

    >>> import jaxgae
    >>> def short_jobs_only(offer, action_mask):
    ...     return int(offer == 0)
    >>> names = {"env.observation_names": ["offer"], "env.action_names": ["reject", "accept"]}
    >>> config = jaxgae.Config.load("job_selection", names, "eval.max_steps=300")
    >>> story = jaxgae.explain(short_jobs_only, config, against=lambda offer, action_mask: 1)
    >>> story.rule
    if offer == 0:
        accept
    else:
        reject
    >>> story.agreement, story.kept
    (1.0, 1.0)
    """
    is_whole = isinstance(leaves, numbers.Integral) and not isinstance(leaves, bool)
    if not (is_whole and 1 <= leaves <= _MOST_LEAVES):
        raise ConfigError(f"leaves must be a whole number from 1 to {_MOST_LEAVES}, not {leaves!r}")
    require("sklearn.tree", "explain")
    config = config_of(config, env)
    check_evaluation_memory(config)
    with (
        contextlib.closing(make_driver(config.env, env, most_envs=LEAST_RUNS)) as driver,
        wait_display("explaining", progress) as show,
    ):
        teacher = _teacher(policy, driver.spec)
        if against is not None:
            player_of(against, driver.spec, None)
        school = _School(teacher, config, driver, show)
        tree = school.best_tree(policy, int(leaves), Episodes(seed, "periodic"))
        _, audit = school.play(tree, Episodes(seed))
        differences = Differences()
        if against is not None:
            differences += school.play(against, Episodes(seed))[1].differences(tree)
    players: dict[str, Contestant] = {"policy": policy, "tree": tree}
    if against is not None:
        players = {"rule": against, "tree": tree, "policy": policy}
    comparison = compare(players, config, env=env, seed=seed, progress=progress)
    ratios = [score.ratio(comparison.measure) for score in comparison.evaluations.values()]
    share = None if against is None else share_of_gain(*ratios)
    kept, ends = (share[0], share[1:]) if share else (None, None)
    seen = audit.taught.inputs
    shares = {path: float(meeting(seen, path).mean()) for path, _ in leaves_of(tree.root)}
    return Explanation(tree, audit.agreement, comparison, kept, ends, differences, shares)


def _teacher(policy: Contestant, spec: Spec) -> Teacher:
    """Refuse at once what no tree could do."""
    # A tree is asked as any other rule is.
    actor, weights = player_of(policy.__call__ if isinstance(policy, Tree) else policy, spec, False)
    agent, seen = actor.agent, spec.observation_space
    if isinstance(agent, KindsAgent) or (spec.roster and not spec.roster.alike):
        raise ConfigError(
            "this team has several kinds of member, and one tree cannot serve them all: "
            "jaxgae.record shows what each does"
        )
    if agent.has_memory or agent.architecture.previous:
        raise ConfigError(
            "this policy remembers earlier steps, and a tree sees only the present one: put what "
            "matters into the observation, and train without network.memory and network.previous"
        )
    if isinstance(seen, Dict) and (hidden := agent.architecture.critic_only):
        seen = Dict({key: part for key, part in seen.items() if key not in hidden})
    for path, _ in padding.parts(seen, spaces.PaddedSequence | spaces.PaddedGraph):
        raise ConfigError(
            f"{spaces.part(path)} is a sequence or a graph, and a tree needs the same entries in "
            "every observation: observe some totals, or the first few items"
        )
    names = spec.names.otherwise(agent.names)
    inputs = Columns(seen, names.observation, "observation")
    for column in (own for own in inputs if own.shape):
        raise ConfigError(
            f"{spaces.part(column.part)} is an image or the like, of shape {column.shape}, and a "
            "tree over its entries would explain nothing: observe a few named quantities"
        )
    parts = Parts(Columns(spec.action_space, names.action, "action"))
    if (width := len(inputs) + sum(parts.sizes) + len(parts.numbers)) > _WIDEST:
        raise ConfigError(
            f"the observation's entries and the action's choices come to {width:,}, and a small "
            f"tree cannot serve more than {_WIDEST:,}"
        )
    return Teacher(actor, weights, inputs, parts)


class _School:
    """Has the teacher and the trees play in one environment, and the teacher answer for each."""

    def __init__(
        self, teacher: Teacher, config: Config, driver: Driver, show: Callable[[float], None]
    ) -> None:
        config = with_info_kinds(config, driver.spec)
        self._teacher, self._driver, self._show, self._plays = teacher, driver, show, 0
        self._measures, self._constraints = watched_measures(config, driver), constraints_of(config)
        usual = usual_episodes(driver)
        self._episodes = min(config.eval.episodes or usual, usual)
        self._steps, self._warmup = config.eval.max_steps, config.eval.warmup_steps
        sizes = [math.prod(leaf.shape) for (leaf,) in spaces.leaves(driver.spec.observation_space)]
        self._most = min(_MOST_DECISIONS, _MOST_NUMBERS // sum([*sizes, *teacher.parts.sizes]) + 1)

    def best_tree(self, policy: Contestant, leaves: int, episodes: Episodes) -> Tree:
        """DAgger (Ross, Gordon and Bagnell, 2011). All rounds have the same luck, so it cancels."""
        teacher, lessons = self._teacher, [self._watch(policy, episodes)]
        tried: dict[Node, tuple[Tree, Evaluation]] = {}
        # A rule does not say what a mistake costs, so guesses take turns and earnings decide.
        guesses = [0] if teacher.knows_costs or not teacher.parts.sizes else [0, 1, 2]
        repeats = 0
        for round_ in range(_ROUNDS):
            examples = Examples(*map(np.concatenate, zip(*lessons, strict=True)))
            root = fit(examples, teacher.parts, leaves, rarity=guesses[round_ % len(guesses)])
            if (repeats := (repeats + 1) * (root in tried)) == len(guesses):
                break
            if not repeats:
                tree = Tree(root, teacher.inputs, teacher.parts)
                score, audit = self.play(tree, episodes)
                tried[root] = tree, score
                lessons.append(audit.taught)
        return self._winner([*tried.values()])

    def play(self, player: Contestant, episodes: Episodes) -> tuple[Evaluation, Audit]:
        actor, given = player_of(player, self._driver.spec, False)
        kept = Reservoir(self._most)
        steps = self._steps or _WATCHED_STEPS
        limits = self._episodes, steps, self._measures, self._warmup
        evaluator = Sampler(kept, self._driver, actor, *limits)

        def show(share: float) -> None:
            self._show(min((self._plays + share) / (_ROUNDS + 3), 1))

        score = evaluator(given, self._driver.parameters, episodes, show)
        self._plays += 1
        met, parts = kept.decisions(), self._teacher.parts
        return score, Audit(*parts.of(met.action, len(met.luck)), self._teacher(met), parts)

    def _watch(self, policy: Contestant, episodes: Episodes) -> Examples:
        """Let the teacher play, and learn from that how much a round must play."""
        usual = self._episodes
        if not (self._driver.compiled or self._steps):
            self._episodes = min(usual, LEAST_RUNS)
        score, audit = self.play(policy, episodes)
        actor = self._teacher.actor
        remembers = isinstance(actor, RuleActor) and actor.rule.remembers
        if audit.agreement < (1 if remembers else _LEAST_REPEATED):
            raise ConfigError(
                f"asked again about the same observations, the policy chose otherwise in "
                f"{trees.percent(1 - audit.agreement)} of its decisions. So it remembers, draws "
                "random numbers or reads something else, and a tree sees only the observation"
            )
        wanted = min(_LEAST_DECISIONS, self._most) * self._episodes // len(audit.choices)
        self._episodes = max(usual, min(wanted, _MOST_EPISODES))
        if not self._steps and score.ended.all():
            self._steps = _PATIENCE * int(score.steps.max())
        elif not (self._steps or score.ended.any()):
            self._steps = _ENDLESS_STEPS
        return audit.taught

    def _winner(self, tried: Sequence[tuple[Tree, Evaluation]]) -> Tree:
        """Keeping the constraints comes first, and in a tie the smaller tree wins."""
        by_rate = usual_measure([score.summary() for _, score in tried]) == "reward_rate"
        rows = [(tree, as_row(score, episodic=not by_rate)) for tree, score in tried]
        best, *others = sorted(rows, key=lambda pair: -pair[0].leaves)
        for other in others:
            best = other if is_better(other[1], best[1], self._constraints, by_rate) else best
        return best[0]
