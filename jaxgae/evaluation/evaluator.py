"""Playing a policy or a rule on fresh episodes, through the same rollout as training."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from PIL import Image

from jaxgae.core.backend import compiler_options
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.files import replacing
from jaxgae.core.keys import KeyBits
from jaxgae.core.programs import Program
from jaxgae.core.types import EnvParameters, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.evaluation.scores import Evaluation, Ratio, Share
from jaxgae.evaluation.tally import REWARD, Tally, has_ending, unsettled
from jaxgae.learners.collector import Actor, Position
from jaxgae.learners.faults import describe_stray, first_fault, first_stray, raise_fault
from jaxgae.learners.metrics import (
    Measure,
    Measures,
    Quotient,
    describe_undivided,
    describe_unreported,
)
from jaxgae.learners.rule_collector import collector_for
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Weights

# Steps between two looks at whether the episodes are over. A simulator's spare ones are dear.
_JAX_BLOCK, _SIMULATOR_BLOCK = 100, 10
_JAX_EPISODES, _SIMULATOR_EPISODES = 128, 32
# Fewer runs of a task that never ends would not show whether it has settled.
LEAST_RUNS = 16
# Student's interval holds once there are this many episodes for each unit of skewness squared.
# It is four times Cochran's 25, as a sample that has missed the tail also looks less skewed.
_EPISODES_FOR_SKEW = 100.0
# Where none ends, skew says that runs are short for the system's memory. More of them would narrow
# the interval around what is left of the start, so each stage's are twice as long.
_RUNS_FOR_SKEW, _STAGES = 50.0, 3
_MOST_JAX_EPISODES, _MOST_SIMULATOR_EPISODES = 4096, 512
_MOST_FRAMES, _FRAME_MILLISECONDS = 1000, 40

Occasion = Literal["asked", "periodic", "final"]


class Episodes(NamedTuple):
    """Names a stream of episodes that training never meets.

    A winner looks too good on the episodes that it won on. So the best checkpoint is chosen on the
    periodic ones and a sweep on the final ones, and what a user asks for later is on others again.
    """

    seed: int
    occasion: Occasion = "asked"

    def key(self, round_: int, block: int) -> KeyBits:
        """Block 0 is a round's reset."""
        return KeyBits.seeded(self.seed, 1 + get_args(Occasion).index(self.occasion), round_, block)


def usual_episodes(driver: Driver) -> int:
    return _JAX_EPISODES if driver.compiled else _SIMULATOR_EPISODES


class Evaluator:
    """Plays in rounds: all environments are reset with new seeds, and each gives one episode.

    So the starts never depend on the policy, and short episodes get no extra say. `doubts` gathers
    what a user should be warned of, and `heard` the figures that some policy has reported.
    A block also holds the rows of the first `kept` environments.
    """

    def __init__(
        self,
        driver: Driver,
        actor: Actor,
        episodes: int | None,
        max_steps: int | None,
        measures: Measures = MappingProxyType({}),
        warmup_steps: int = 0,
        kept: int = 0,
    ) -> None:
        agent = actor.agent
        self.doubts: dict[str, None] = {}
        # A JAX environment's keys are checked when it is traced.
        self.heard = set(measures.values() if driver.compiled else ())
        self._exactly, self._measures = bool(episodes), measures
        self._space = agent.observation_space
        self._adapts = not (episodes or max_steps or warmup_steps)
        self._limits = max_steps, measures, warmup_steps, driver.spec.max_episode_steps or 0
        episodes = episodes or usual_episodes(driver)
        self._most_episodes = _MOST_JAX_EPISODES if driver.compiled else _MOST_SIMULATOR_EPISODES
        driver = driver.resized(episodes)
        self._episodes, self._num_envs = episodes, driver.num_envs
        self._stage = max(LEAST_RUNS, driver.num_envs)
        self._block_steps = _JAX_BLOCK if driver.compiled else _SIMULATOR_BLOCK
        collector = collector_for(driver, actor, self._block_steps)

        def read(rows: Rollout) -> PyTree:
            endings = rows.timestep.terminated, rows.done
            amounts = rows.total_reward, rows.step_counts, rows.timestep.duration, *endings
            figures = {
                name: (*own.shares(rows), own.reported(rows)) for name, own in measures.items()
            }
            own = jax.tree.map(lambda x: x[:, :kept], rows) if kept else None
            faults = first_fault(agent, rows), first_stray(self._space, rows)
            return amounts, figures, *faults, rows.action, own

        def start(parameters: EnvParameters, bits: KeyBits) -> Position:
            return collector.start(parameters, bits.keys())

        def block(
            weights: Weights, parameters: EnvParameters, at: Position, bits: KeyBits
        ) -> PyTree:
            at, rows = collector(weights, parameters, at, bits.keys())
            return at, self._read(rows)

        def starts(*arguments: PyTree) -> PyTree:
            return jax.vmap(start)(*arguments)

        def blocks(*arguments: PyTree) -> PyTree:
            return jax.vmap(block)(*arguments)

        reads = collector.identity, tuple(measures.items()), kept
        self._starts, self._blocks = Program(starts, *reads), Program(blocks, *reads)
        self._start: Any = start
        self._block: Any = block
        self._read: Callable[[Rollout], PyTree] = read
        if driver.compiled:
            self._start = Program(start, *reads, compiler_options=compiler_options(0))
        if collector.compiled:
            self._block = Program(block, *reads, compiler_options=compiler_options(1))
        else:
            self._read = Program(read, *reads, compiler_options=compiler_options(0))
        self._is_compiled = collector.compiled
        self.rows_per_block = self._block_steps * driver.num_envs * (driver.spec.members or 1)
        self.has_one_round = driver.num_envs >= episodes

    def rehearse(self, weights: Weights, parameters: EnvParameters) -> None:
        """Compile a JAX environment's evaluation, which fails now if it ever will.

        The weights need have only shapes.
        """
        if self._is_compiled:
            bits = Episodes(0).key(0, 0)
            start = self._start.trace(parameters, bits)
            for traced in (start, self._block.trace(weights, parameters, start.out_info, bits)):
                traced.lower().compile()

    def __call__(
        self,
        weights: PyTree,
        parameters: EnvParameters,
        episodes: Episodes,
        show: Callable[[float], None] = lambda share: None,
    ) -> Evaluation:
        """A rule has no weights. `show` is told now and then what share of the work is done."""
        tallies: list[Tally] = []
        played = steps = 0
        while more := self._wanted(tallies, played) - played:
            keys = (episodes.key(len(tallies), block) for block in itertools.count())
            position = self._start(parameters, next(keys))
            doublings = 0 if has_ending(tallies) or not self._adapts else played // self._stage
            tally = Tally(count := min(more, self._num_envs), *self._limits, played, doublings)
            while not tally.finished:
                position, block = self._block(weights, parameters, position, next(keys))
                self._record(tally, jax.device_get(block), steps)
                steps += self._block_steps
                show((played + count * tally.share) / (played + more))
            tallies.append(tally)
            played += count
        return self._evaluation(tallies)

    def together(
        self,
        weights: Weights,
        parameters: EnvParameters,
        each: Sequence[Episodes],
        show: Callable[[float], None],
    ) -> dict[int, Evaluation]:
        """Score S policies at once in a JAX environment. The arrays have a leading axis [S].

        A policy that meets a fault or needs more rounds is left out, to be scored alone.
        """
        tallies = {index: Tally(self._episodes, *self._limits) for index in range(len(each))}
        keys = (
            jax.tree.map(lambda *bits: np.array(bits), *(own.key(0, block) for own in each))
            for block in itertools.count()
        )
        positions = self._starts(parameters, next(keys))
        while playing := [index for index, tally in tallies.items() if not tally.finished]:
            show(min(tallies[index].share for index in playing))
            positions, blocks = self._blocks(weights, parameters, positions, next(keys))
            blocks = jax.device_get(blocks)
            for index in playing:
                try:
                    self._record(tallies[index], jax.tree.map(itemgetter(index), blocks), 0)
                except TrainingError:
                    del tallies[index]
        return {
            index: self._evaluation([tally])
            for index, tally in tallies.items()
            if self._wanted([tally], self._episodes) == self._episodes
        }

    def _wanted(self, tallies: list[Tally], played: int) -> int:
        """Return how many episodes to play in all, given the rounds so far."""
        if self._exactly or not tallies:
            return self._episodes
        any_ended = has_ending(tallies)
        # Runs of a task that never ends are long.
        least = self._episodes if any_ended else LEAST_RUNS * self._adapts
        if not self._adapts:
            return max(played, least)
        if (score := self._evaluation(tallies)).unscored:
            return played
        most = self._most_episodes if any_ended else _STAGES * self._stage
        limited = [x for name, x in score.figures.items() if name.startswith("constraint.")]
        each = score.ratio("return" if any_ended else REWARD), *limited
        for_skew = _EPISODES_FOR_SKEW if any_ended else _RUNS_FOR_SKEW
        for_skew *= max(ratio.skewness**2 for ratio in each)
        # That an event has not happened yet says little about a limit on it.
        for_skew = most if any_ended and not all(x.amounts.any() for x in limited) else for_skew
        is_enough = played >= min(for_skew, most)
        return max(least, played if is_enough else min(played + self._num_envs, most))

    def _record(self, tally: Tally, block: PyTree, steps: int) -> None:
        amounts, figures, fault, stray, actions, _ = block
        if stray >= 0:
            self.doubts[describe_stray(self._space, stray)] = None
        raise_fault(fault, steps, "in evaluation")
        tally.add(amounts, figures)
        for part in jax.tree.leaves(actions):
            tally.checksum = zlib.crc32(part.tobytes(), tally.checksum)

    def _evaluation(self, tallies: list[Tally]) -> Evaluation:
        returns, lengths, times, terminated, ended = np.hstack([own.totals for own in tallies])
        figures = {name: self._figure(name, tallies, ended.any()) for name in self._measures}
        void = unsettled(tallies)
        reason = "does not settle" if REWARD in void else None
        if stalled := any(tally.stalled for tally in tallies):
            void, reason = {"return", REWARD, *figures}, "stops the clock"
        elif tallies[0].is_automatic and not ended.all():
            void |= {"return", *(name for name, x in self._measures.items() if x.per_episode)}
            reason = "has episodes that do not end" if ended.any() else reason
        return Evaluation(
            *(returns, lengths.astype(int), times, ended > 0),
            figures={name: x.voided() if name in void else x for name, x in figures.items()},
            unscored=reason,
            _terminated=terminated > 0,
            _void=frozenset(void),
            _earned=None if stalled else float(np.hstack([x.earned for x in tallies]).mean()),
            _actions=tuple(tally.checksum for tally in tallies),
        )

    def _figure(self, name: str, tallies: list[Tally], any_ended: bool) -> Ratio:
        measure = self._measures[name]
        amounts, weights, reports = np.hstack([own.figures[name] for own in tallies])
        if reports.any():
            self.heard.add(measure)
            self.doubts.pop(_unreported(measure), None)
        elif measure not in self.heard:
            self.doubts[_unreported(measure)] = None
        if isinstance(measure, Quotient):
            self.doubts.pop(doubt := describe_undivided(measure, "in evaluation"), None)
            self.doubts |= {} if weights.sum() > 0 else {doubt: None}
            return Share(amounts, weights)
        if not measure.per_episode:
            return Ratio(amounts, weights)
        if not any_ended:
            self.doubts[f"{measure.key!r} is a figure per episode, but no episode ended"] = None
        return Ratio(amounts, any_ended * ((reports > 0) | (measure.kind == "sum")).astype(float))


def without_unheard(score: Evaluation, measures: Measures, heard: set[Measure]) -> Evaluation:
    """A key that has never been reported may be misspelt, so its figures have no value."""
    blank = Ratio(*np.zeros((2, len(score.returns))))
    unknown = {name: blank for name, measure in measures.items() if measure not in heard}
    return dataclasses.replace(score, figures=score.figures | unknown)


def doubts_of(evaluators: Collection[Evaluator]) -> list[str]:
    """A key that any policy has reported is not misspelt."""
    settled = {_unreported(measure) for own in evaluators for measure in own.heard}
    doubts = dict.fromkeys(doubt for own in evaluators for doubt in own.doubts)
    return [doubt for doubt in doubts if doubt not in settled]


def _unreported(measure: Measure) -> str:
    return describe_unreported(measure, "in evaluation")


def film(
    driver: Driver,
    actor: Actor,
    weights: PyTree,
    episodes: Episodes,
    path: Path,
) -> None:
    """Draw the state at each decision of the first environment's first episode."""
    collector = collector_for(driver, actor, 1)
    step = Program(collector.__call__, collector.identity) if collector.compiled else collector
    keys = (episodes.key(0, block).keys() for block in range(1 + _MOST_FRAMES))
    position, frames = collector.start(driver.parameters, next(keys)), []
    for step_key in keys:
        frame = np.asarray(driver.render(position.env))
        if frame.ndim != 3:
            raise ConfigError(
                "this environment does not render. A JAX environment needs a render(state) method, "
                'and a Python one render_mode="rgb_array". For a built-in classic task, use '
                "Gymnasium's version, as in env.id=gymnasium:CartPole-v1"
            )
        frames.append(Image.fromarray(frame.astype(np.uint8)).convert("RGB").quantize())
        position, rows = step(weights, driver.parameters, position, step_key)
        if rows.done[0, 0]:
            break
    with replacing(path) as partial:
        frames[0].save(
            partial,
            "GIF",
            save_all=True,
            append_images=frames[1:],
            duration=_FRAME_MILLISECONDS,
            loop=0,
        )
