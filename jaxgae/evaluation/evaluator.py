"""Playing a policy or a rule on fresh episodes, through the same rollout as training."""

import dataclasses
from collections.abc import Callable, Collection
from operator import itemgetter
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxgae.core.backend import compiler_options
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.programs import Program
from jaxgae.core.types import EnvParameters, Key, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.evaluation.scores import Evaluation, Ratio
from jaxgae.learners.collector import Actor, Collector, Position
from jaxgae.learners.faults import describe_stray, first_fault, first_stray, raise_fault
from jaxgae.learners.metrics import Measure, Measures, describe_unreported
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Weights
from jaxgae.storage.folder import replacing

# Steps between two looks at whether the episodes are over. A simulator's spare ones are dear.
_JAX_BLOCK, _SIMULATOR_BLOCK = 100, 10
_JAX_EPISODES, _SIMULATOR_EPISODES = 128, 32
_MOST_FRAMES, _FRAME_MILLISECONDS = 1000, 40


def evaluation_key(seed: int, periodic: bool = False) -> Key:
    """Return a key whose stream training never draws from: `init` splits its key in three.

    The `periodic` one chooses the best policy, so that the other can score it without flattery.
    """
    return jax.random.fold_in(jax.random.key(seed), 2**31 + periodic)


class Tally:
    """Reward, steps, time, termination and end of an episode in each of the first environments.

    The first `warmup` rows do not count.
    Each of `figures` is an amount, a weight and the number of reports.
    """

    def __init__(self, episodes: int, max_steps: int, measures: Measures, warmup: int) -> None:
        self._max_steps, self._measures = max_steps, measures
        self._warmup, self._discarded = warmup, 0
        self.totals = np.zeros((5, episodes))
        self.figures = {name: np.zeros((3, episodes)) for name in measures}

    @property
    def share(self) -> float:
        _, steps, *_, ended = self.totals
        done = (self._discarded + steps) / (self._warmup + self._max_steps)
        return float(np.where(ended > 0, 1, done).mean())

    @property
    def finished(self) -> bool:
        _, steps, *_, ended = self.totals
        return bool(((ended > 0) | (steps >= self._max_steps)).all())

    def add(self, amounts: PyTree, figures: dict[str, PyTree]) -> None:
        episodes = self.totals.shape[1]
        rows = np.array(amounts, float)[..., :episodes]
        early = min(self._warmup - self._discarded, rows.shape[1])
        if rows[-1, :early].any():
            raise ConfigError(
                "an episode ended within eval.warmup_steps, which is for tasks that never end"
            )
        rows[:, :early], self._discarded = 0, self._discarded + early
        _, steps, *_, ended = self.totals[:, None] + rows.cumsum(1) - rows
        counted = (ended == 0) & (steps < self._max_steps)
        counted[:early] = False
        self.totals += np.where(counted, rows, 0).sum(1)
        for name, (amount, weight, value) in figures.items():
            own = np.where(
                counted, np.array([amount, weight, ~np.isnan(value)], float)[..., :episodes], 0
            )
            if self._measures[name].kind == "last":
                own[0] *= own[2].cumsum(0) == own[2].sum(0)
                self.figures[name][0] *= ~own[2].any(0)
            self.figures[name] += own.sum(1)


class Evaluator:
    """Plays in rounds: all environments are reset with new seeds, and each gives one episode.

    So the starts never depend on the policy, and short episodes get no extra say. `doubts` gathers
    what a user should be warned of, and `heard` the figures that some policy has reported.
    """

    def __init__(
        self,
        driver: Driver,
        actor: Actor,
        episodes: int | None,
        max_steps: int,
        measures: Measures = MappingProxyType({}),
        warmup_steps: int = 0,
    ) -> None:
        agent = actor.agent
        self.doubts: dict[str, None] = {}
        # A JAX environment's keys are checked when it is traced.
        self.heard = set(measures.values() if driver.compiled else ())
        self._exactly, self._measures = bool(episodes), measures
        self._space, self._warmup_steps = agent.observation_space, warmup_steps
        episodes = episodes or (_JAX_EPISODES if driver.compiled else _SIMULATOR_EPISODES)
        driver = driver.resized(episodes)
        self._rounds = np.diff([*range(0, episodes, driver.num_envs), episodes]).tolist()
        self._max_steps = max(max_steps, driver.spec.max_episode_steps or 0)
        self._block_steps = _JAX_BLOCK if driver.compiled else _SIMULATOR_BLOCK
        collector = Collector(driver, actor, self._block_steps)

        def read(rows: Rollout) -> PyTree:
            endings = rows.timestep.terminated, rows.done
            amounts = rows.total_reward, rows.step_counts, rows.timestep.duration, *endings
            figures = {
                name: (*own.shares(rows), own.reported(rows)) for name, own in measures.items()
            }
            return amounts, figures, first_fault(agent, rows), first_stray(self._space, rows)

        def start(parameters: EnvParameters, key: Key) -> tuple[Position, Key]:
            start_key, key = jax.random.split(key)
            return collector.start(parameters, start_key), key

        def block(weights: Weights, parameters: EnvParameters, at: Position, key: Key) -> PyTree:
            rollout_key, key = jax.random.split(key)
            at, rows = collector(weights, parameters, at, rollout_key)
            return at, key, self._read(rows)

        def starts(*arguments: PyTree) -> PyTree:
            return jax.vmap(start)(*arguments)

        def blocks(*arguments: PyTree) -> PyTree:
            return jax.vmap(block)(*arguments)

        reads = collector.identity, tuple(measures.items())
        self._starts, self._blocks = Program(starts, *reads), Program(blocks, *reads)
        self._start: Any = start
        self._block: Any = block
        self._read: Callable[[Rollout], PyTree] = read
        if driver.compiled:
            self._start = Program(start, *reads, compiler_options=compiler_options(0))
        if collector.compiled:
            self._block = Program(block, *reads, compiler_options=compiler_options(1))
        else:
            self._read = Program(read, *reads)
        self._is_compiled = collector.compiled
        self.rows_per_block = self._block_steps * driver.num_envs * (driver.spec.members or 1)
        self.has_one_round = driver.num_envs >= episodes

    def rehearse(self, weights: Weights, parameters: EnvParameters, key: Key) -> None:
        """Trace a JAX environment's evaluation, which fails now if it ever will."""
        if self._is_compiled:
            self._block.trace(weights, parameters, *self._start.trace(parameters, key).out_info)

    def __call__(
        self,
        weights: PyTree,
        parameters: EnvParameters,
        key: Key,
        show: Callable[[float], None] = lambda share: None,
    ) -> Evaluation:
        """A rule has no weights. `show` is told now and then what share of the work is done."""
        keys = [key] if len(self._rounds) == 1 else jax.random.split(key, len(self._rounds))
        tallies: list[Tally] = []
        steps = 0
        for episodes, key in zip(self._rounds, keys, strict=True):
            position, key = self._start(parameters, key)
            tally = Tally(episodes, self._max_steps, self._measures, self._warmup_steps)
            while not tally.finished:
                position, key, block = self._block(weights, parameters, position, key)
                self._record(tally, jax.device_get(block), steps)
                steps += self._block_steps
                show((len(tallies) + tally.share) / len(self._rounds))
            tallies.append(tally)
            # Runs of a task that never ends are long, so unless more are asked for one round does.
            if not (self._exactly or any(own.totals[-1].any() for own in tallies)):
                break
        return self._evaluation(tallies)

    def together(
        self, weights: Weights, parameters: EnvParameters, keys: Key, show: Callable[[float], None]
    ) -> dict[int, Evaluation]:
        """Score S policies at once in a JAX environment. All arguments have a leading axis [S].

        A policy that meets a fault is left out of the result. Scoring it alone names the fault.
        """
        (episodes,) = self._rounds
        limits = episodes, self._max_steps, self._measures, self._warmup_steps
        tallies = {index: Tally(*limits) for index in range(len(keys))}
        positions, keys = self._starts(parameters, keys)
        while playing := [index for index, tally in tallies.items() if not tally.finished]:
            show(min(tallies[index].share for index in playing))
            positions, keys, blocks = self._blocks(weights, parameters, positions, keys)
            blocks = jax.device_get(blocks)
            for index in playing:
                try:
                    self._record(tallies[index], jax.tree.map(itemgetter(index), blocks), 0)
                except TrainingError:
                    del tallies[index]
        return {index: self._evaluation([tally]) for index, tally in tallies.items()}

    def _record(self, tally: Tally, block: PyTree, steps: int) -> None:
        amounts, figures, fault, stray = block
        if stray >= 0:
            self.doubts[describe_stray(self._space, stray)] = None
        raise_fault(fault, steps, "in evaluation")
        tally.add(amounts, figures)

    def _evaluation(self, tallies: list[Tally]) -> Evaluation:
        returns, lengths, times, terminated, ended = np.hstack([own.totals for own in tallies])
        figures = {name: self._figure(name, tallies, ended.any()) for name in self._measures}
        return Evaluation(returns, lengths.astype(int), times, ended > 0, figures, terminated > 0)

    def _figure(self, name: str, tallies: list[Tally], any_ended: bool) -> Ratio:
        measure = self._measures[name]
        amounts, weights, reports = np.hstack([own.figures[name] for own in tallies])
        if reports.any():
            self.heard.add(measure)
            self.doubts.pop(_unreported(measure), None)
        elif measure not in self.heard:
            self.doubts[_unreported(measure)] = None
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
    key: Key,
    path: Path,
) -> None:
    """Draw the state at each decision of the first environment's first episode."""
    collector = Collector(driver, actor, 1)
    step = Program(collector.__call__, collector.identity) if collector.compiled else collector
    start_key, *keys = jax.random.split(key, 1 + _MOST_FRAMES)
    position, frames = collector.start(driver.parameters, start_key), []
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
