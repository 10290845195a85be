"""Scoring a policy on fresh episodes, through the same rollout as training."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxgae.core.backend import compiler_options
from jaxgae.core.types import EnvParameters, Key, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.envs.jax_driver import JaxDriver
from jaxgae.evaluation.confidence import standard_error
from jaxgae.learners.collecting import Collector, Position
from jaxgae.learners.faults import first_fault, raise_fault
from jaxgae.learners.rollout import Rollout
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Weights

_BLOCK_STEPS = 100
_JAX_EPISODES, _SIMULATOR_EPISODES = 128, 32


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Plain totals [episodes]. Where `ended` is False, the episode was cut at `max_steps`."""

    returns: np.ndarray
    steps: np.ndarray
    times: np.ndarray
    ended: np.ndarray

    @property
    def mean_return(self) -> float | None:
        """None where no episode ends. Cut episodes count, or the mean would favour short ones."""
        return float(self.returns.mean()) if self.ended.any() else None

    @property
    def return_se(self) -> float | None:
        return standard_error(self.returns) if self.ended.any() else None

    @property
    def reward_rate(self) -> float | None:
        """sum(r) / sum(dt), or None if no time passed."""
        return float(self.returns.sum() / self.times.sum()) if self.times.any() else None

    @property
    def reward_rate_se(self) -> float | None:
        """The standard error of that ratio, by the delta method over independent episodes."""
        if (rate := self.reward_rate) is None:
            return None
        return standard_error((self.returns - rate * self.times) / self.times.mean())

    def summary(self) -> dict[str, float | None]:
        return {
            "return": self.mean_return,
            "return_se": self.return_se,
            "reward_rate": self.reward_rate,
            "reward_rate_se": self.reward_rate_se,
            "episodes": int(self.ended.sum()),
            "cut_episodes": int((~self.ended).sum()),
            "decisions": int(self.steps.sum()),
        }


def summarize_scores(scores: Sequence[Evaluation | None]) -> dict[str, list[float | None]]:
    """Return a list over seeds for each figure, with None for a seed that has no score."""
    names = Evaluation(*[np.zeros(0, bool)] * 4).summary()
    summaries = [score.summary() if score else {} for score in scores]
    return {name: [summary.get(name) for summary in summaries] for name in names}


def evaluation_key(seed: int) -> Key:
    """Return a key whose stream training never draws from: `init` splits its key in three."""
    return jax.random.fold_in(jax.random.key(seed), 2**31)


class Evaluator:
    """Takes the same number of episodes from every environment, so short ones get no extra say."""

    def __init__(
        self,
        driver: Driver,
        agent: Agent,
        episodes: int | None,
        max_steps: int,
        exploration: Exploration = "greedy",
    ) -> None:
        episodes = episodes or (_JAX_EPISODES if driver.compiled else _SIMULATOR_EPISODES)
        if isinstance(driver, JaxDriver):
            driver = driver.resized(episodes)
        self._shape = driver.num_envs, math.ceil(episodes / driver.num_envs)
        self._max_steps = max(max_steps, driver.spec.max_episode_steps or 0)
        collector = Collector(driver, agent, _BLOCK_STEPS, exploration)

        @jax.jit
        def read(rows: Rollout) -> PyTree:
            amounts = rows.total_reward, rows.step_counts, rows.timestep.duration, rows.done
            return amounts, first_fault(agent, rows)

        def start(parameters: EnvParameters, key: Key) -> tuple[Position, Key]:
            start_key, key = jax.random.split(key)
            return collector.start(parameters, start_key), key

        def block(weights: Weights, parameters: EnvParameters, at: Position, key: Key) -> PyTree:
            rollout_key, key = jax.random.split(key)
            at, rows = collector(weights, parameters, at, rollout_key)
            return at, key, read(rows)

        self._start, self._block = start, block
        if driver.compiled:
            self._start = jax.jit(start, compiler_options=compiler_options(0))
            self._block = jax.jit(block, compiler_options=compiler_options(1))

    def rehearse(self, weights: Weights, parameters: EnvParameters, key: Key) -> None:
        """Trace a JAX environment's evaluation, which fails now if it ever will."""
        position, key = jax.eval_shape(self._start, parameters, key)
        jax.eval_shape(self._block, weights, parameters, position, key)

    def __call__(self, weights: Weights, parameters: EnvParameters, key: Key) -> Evaluation:
        position, key = self._start(parameters, key)
        tally = _Tally(*self._shape, self._max_steps)
        steps = 0
        while not tally.finished:
            position, key, block = self._block(weights, parameters, position, key)
            amounts, fault = jax.device_get(block)
            raise_fault(fault, steps, "in evaluation")
            tally.add(*amounts)
            steps += _BLOCK_STEPS
        return tally.result()


class _Tally:
    """Totals in float64 for the first `quota` episodes of each environment."""

    def __init__(self, num_envs: int, quota: int, max_steps: int) -> None:
        self._quota, self._max_steps = quota, max_steps
        self._totals = np.zeros((4, num_envs * quota))
        self._episode = np.zeros(num_envs, int)
        self._age = np.zeros(num_envs, int)

    @property
    def finished(self) -> bool:
        return bool((self._episode >= self._quota).all())

    def add(
        self, rewards: np.ndarray, steps: np.ndarray, durations: np.ndarray, done: np.ndarray
    ) -> None:
        episode = self._episode + done.cumsum(0) - done
        row = steps.cumsum(0).astype(int)
        last_end = np.maximum.accumulate(np.where(done, row, -self._age), axis=0)
        age = row - np.vstack([-self._age, last_end[:-1]])
        # An environment cannot be reset early, so it retires with the first episode that is cut.
        cut = (age >= self._max_steps) & ~done
        counted = (episode < self._quota) & (cut.cumsum(0) - cut == 0)
        slots = (np.arange(done.shape[1]) * self._quota + episode)[counted]
        for totals, amounts in zip(self._totals, (rewards, steps, durations, done), strict=True):
            totals += np.bincount(slots, amounts[counted], len(totals))
        self._episode = np.where(cut.any(0), self._quota, episode[-1] + done[-1])
        self._age = row[-1] - last_end[-1]

    def result(self) -> Evaluation:
        returns, steps, times, ended = self._totals[:, self._totals[1] > 0]
        return Evaluation(returns, steps.astype(int), times, ended > 0)
