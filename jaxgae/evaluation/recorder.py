"""An evaluation that keeps the steps which it counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.backend import compiler_options
from jaxgae.core.errors import ConfigError
from jaxgae.core.info_keys import HELD, REPEATED
from jaxgae.core.programs import Program
from jaxgae.core.records import Record, named_leaves
from jaxgae.core.types import Action, FlatMask, Info, Numbers, Observation, PyTree, Tree
from jaxgae.envs.driver import Driver
from jaxgae.estimators.decay import RewardAt
from jaxgae.evaluation.evaluator import Episodes, Evaluator
from jaxgae.evaluation.tally import Tally
from jaxgae.learners.collector import Actor
from jaxgae.learners.metrics import Measure, Measures
from jaxgae.learners.timing import Timing
from jaxgae.learners.trajectory import as_trajectory, credit_for
from jaxgae.learners.transition import Rollout, Transition
from jaxgae.models.agent import Agent, Discounting, Weights

# Sorting the rows and laying them out as a table takes this many times their size.
_COPIES = 4
# Recordings are padded to a power of two, so that most share one program for their advantages.
_LEAST_PADDED = 2**14

Table = dict[str, np.ndarray]


class Steps(Record):
    """Arrays [N, ...]. `outcome` has rewards, durations and flags, and nothing that is observed.

    `row` counts from the episode's start. Only a policy has a critic's estimates.
    """

    episode: np.ndarray
    row: np.ndarray
    time: np.ndarray
    reward: np.ndarray
    outcome: Transition
    value: Numbers = None
    next_value: Numbers = None
    baseline: Numbers = None

    @property
    def decided(self) -> np.ndarray:
        """[N, A], where one agent counts as a team of one."""
        deciding = self.outcome.context.deciding
        return np.ones((len(self.row), 1), bool) if deciding is None else deciding


class Decisions(Record):
    """Arrays [D, ...] for the steps' decisions, by step and then by member."""

    observation: Observation
    action: Action
    action_mask: FlatMask
    probabilities: Numbers = None


class Recorded(NamedTuple):
    """The steps are by episode and then by time. The `levels` of `info` do not add up."""

    steps: Steps
    decisions: Decisions
    info: Table
    levels: set[str]


class Recorder(Evaluator):
    """Plays all that the evaluation plays beside the first `count` episodes, and keeps those.

    Fewer would be quicker, but the others decide how long a task that never ends is played, and a
    network rounds differently in a batch of another size. With no `count`, it keeps all.
    """

    def __init__(
        self,
        driver: Driver,
        actor: Actor,
        episodes: int | None,
        max_steps: int | None,
        measures: Measures,
        warmup_steps: int,
        count: int | None,
        memory: float,
    ) -> None:
        lanes = count or np.iinfo(np.int32).max
        super().__init__(driver, actor, episodes, max_steps, measures, warmup_steps, lanes)
        self._driver, self._count, self._memory = driver, count, memory
        self._kinds: dict[str, str] = dict(driver.spec.info_kinds)
        plain = [own for own in measures.values() if own.kind != "ratio"]
        self._kinds |= {own.key: own.kind for own in reversed(plain)}
        self._tallies: list[Tally] = []
        self._pieces: list[tuple[Steps, Decisions, Table]] = []
        self._overheard: list[list[Info]] = [[] for _ in range(min(lanes, driver.num_envs))]
        self._size = 0
        self._weights: Weights | None = None
        agent, kinds = actor.agent, self._kinds

        def examine(weights: Weights | None, rows: Rollout) -> PyTree:
            found = weights and jax.lax.map(lambda row: _estimates(agent, weights, row), rows)
            return found or {}, _figures(rows, kinds), rows.total_reward

        reads = agent.identity, tuple(kinds.items())
        self._examine = Program(examine, *reads, compiler_options=compiler_options(0))

    def record(
        self, weights: PyTree, episodes: Episodes, show: Callable[[float], None]
    ) -> Recorded:
        self._weights = weights if isinstance(weights, Weights) else None  # A tree has no critic.
        self._driver.overhear(self._overheard)
        self(weights, self._driver.parameters, episodes, show)
        steps, decisions, figures = zip(*self._pieces, strict=True)
        self._pieces = []
        info = stacked_tables(figures, [len(own.row) for own in steps])
        steps, decisions = _joined(steps), _joined(decisions)
        first, last = np.hstack([tally.ends for tally in self._tallies])[:, steps.episode]
        kept = np.flatnonzero((first <= steps.row) & (steps.row < last))
        kept = kept[np.argsort(steps.episode[kept], stable=True)]
        numbers = steps.decided.cumsum().reshape(steps.decided.shape) - 1
        chosen = numbers[kept][steps.decided[kept]]
        levels = {key for key, kind in self._kinds.items() if kind not in ("sum", "rate")}
        rows = _at(steps, kept), _at(decisions, chosen), _at(info, kept)
        return Recorded(*rows, levels)

    def _wanted(self, tallies: list[Tally], played: int) -> int:
        if self._count and played >= self._count:
            return played
        return max(super()._wanted(tallies, played), self._count or 0)

    def _record(self, tally: Tally, block: PyTree, steps: int) -> None:
        if tally not in self._tallies[-1:]:
            self._tallies.append(tally)
            self._clocks = np.zeros(len(tally.numbers))
        super()._record(tally, block, steps)
        lanes = int((tally.numbers < (self._count or math.inf)).sum())
        self._keep(tally, block[-1], lanes)
        tally.finished |= bool(tally.totals[-1, :lanes].all())

    def _keep(self, tally: Tally, rows: Rollout, lanes: int) -> None:
        """Of a block [T, B], keep the rows that count in the first `lanes` environments."""
        durations = np.asarray(rows.timestep.duration[:, :lanes], float)
        times = np.vstack([self._clocks[:lanes], durations]).cumsum(0)
        self._clocks, heard = times[-1], _drained(self._overheard, len(durations))
        step, lane = at = np.nonzero(tally.counted[:, :lanes])
        if not step.size:
            return
        estimates, figures, reward = jax.device_get(self._examine(self._weights, rows))
        context, chances = rows.context, estimates.pop("probabilities", None)
        decisions = Decisions(
            observation=context.observation,
            action=rows.action,
            action_mask=context.action_mask,
            probabilities=chances,
        )
        steps = Steps(
            episode=tally.numbers[lane],
            row=tally.played - len(durations) + step,
            time=times[at],
            reward=reward[at].astype(float),
            outcome=_at(_outcome(rows), at),
            **_at(estimates, at),
        )
        index, member = np.nonzero(steps.decided)
        deciders = step[index], lane[index], *[member] * (context.deciding is not None)
        self._pieces.append((steps, _at(decisions, deciders), _at(heard | figures, at)))
        self._size += sum(x.nbytes for x in jax.tree.leaves(self._pieces[-1]))
        if _COPIES * self._size > self._memory:
            count = sum(len(own.row) for own, _, _ in self._pieces)
            raise ConfigError(
                f"after {count:,} steps, this recording would need over {self._memory / 1e9:.2g} "
                "GB, which is all the memory that is free: record fewer episodes, or set "
                "eval.max_steps lower"
            )


def advantages(
    steps: Steps, agent: Agent, discounting: Discounting, reward_at: RewardAt
) -> np.ndarray:
    """Return the learner's advantages [N, (A)], with each episode cut where its recording ends.

    No rate is fitted to these steps, so each episode's depend on that episode alone.
    """
    timing = Timing(
        **{name: x for name, x in vars(discounting).items() if x is not None},
        reward_at=reward_at if discounting.use_durations else "start",
        average=(is_average := discounting.earned is not None),
        centres=is_average,
    )

    def estimate(steps: Steps, timing: Timing) -> jax.Array:
        credit = credit_for(agent.architecture)
        counted = credit.counted(timing.counted(as_trajectory(steps.outcome, agent, timing)))
        found = timing.gae(counted, steps.value, steps.next_value)
        return credit.assign(*found, steps.baseline, steps.outcome.log_prob)[:, 0]

    def padded(array: np.ndarray) -> np.ndarray:
        blank = np.zeros((size - count, *array.shape[1:]), array.dtype)
        return np.concatenate([array, blank])[:, None]

    count, timestep = len(steps.row), steps.outcome.timestep
    size = max(1 << (count - 1).bit_length(), _LEAST_PADDED)
    is_last = np.diff(steps.episode, append=-1) != 0
    outcome = steps.outcome.replace(
        timestep=timestep.replace(truncated=timestep.truncated | is_last)
    )
    program = Program(estimate, agent.architecture, compiler_options=compiler_options(0))
    return np.asarray(program(jax.tree.map(padded, steps.replace(outcome=outcome)), timing))[:count]


def stacked_tables(tables: Sequence[Mapping[str, np.ndarray]], sizes: Sequence[int]) -> Table:
    """Put tables under each other. A column is NaN in the rows of a table that lacks it."""

    def column(name: str) -> np.ndarray:
        parts = [own.get(name) for own in tables]
        if len({x is None or (x.shape[1:], x.dtype.kind == "O") for x in parts}) > 1:
            parts = [
                x if x is None or (x.dtype.kind == "f" and x.ndim == 1) else cells(x) for x in parts
            ]
        pairs = zip(parts, sizes, strict=True)
        return np.concatenate([np.full(size, np.nan) if x is None else x for x, size in pairs])

    return {name: column(name) for name in dict.fromkeys(key for own in tables for key in own)}


def cells(column: np.ndarray) -> np.ndarray:
    """Return a column of objects, in which each may be a picture."""
    return np.fromiter(column, object, len(column))


def _estimates(agent: Agent, weights: Weights, row: Transition) -> dict[str, Numbers]:
    now = agent.outputs(weights, row.context, row.sample)
    later = agent.outputs(weights, row.next_context)
    values = {"value": now.value, "next_value": later.value, "baseline": now.baseline}
    chances = [
        leaf.reshape(*row.log_prob.shape, -1)
        for leaf in jax.tree.leaves(agent.actions.probabilities(now.policy))
    ]
    return jax.tree.map(weights.units.restore, values) | {
        "probabilities": jnp.concatenate(chances, -1) if chances else None
    }


def _figures(rows: Rollout, kinds: Mapping[str, Numbers]) -> dict[str, jax.Array]:
    """Read each key that has one number for a step or a member, as a figure reads it."""
    shapes = rows.done.shape, (*rows.done.shape, 1), rows.log_prob.shape
    return {
        key: Measure(key, kinds.get(key, "sum")).reported(rows)
        for key, values in named_leaves(dict(rows.timestep.info))
        if values.shape in shapes and not key.startswith((f"{HELD}.", f"{REPEATED}."))
    }


def _drained(overheard: list[list[Info]], steps: int) -> Table:
    """Empty each environment's list of infos, and return their numbers as arrays [T, B]."""
    found: Table = {}
    for lane, infos in enumerate(overheard):
        for step, info in enumerate(infos):
            for key, value in info.items():
                if key not in found:
                    found[key] = np.full((steps, len(overheard)), np.nan, np.float32)
                found[key][step, lane] = value
        infos.clear()
    return found


def _outcome(rows: Rollout) -> Rollout:
    unseen = {"observation": None, "action_mask": None}
    return Transition(
        context=rows.context.replace(**unseen, memory=None, previous={}),
        action=None,
        sample=(),
        log_prob=rows.log_prob,
        timestep=rows.timestep.replace(**unseen, info={}),
    )


def _joined(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def _at(tree: Tree, index: Numbers) -> Tree:
    return jax.tree.map(itemgetter(index), tree)
