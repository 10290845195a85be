"""Scoring a policy on fresh episodes, through the same rollout as training."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxgae.distributions import Exploration
from jaxgae.envs.batched import BatchedEnv, Environments
from jaxgae.learn.compiling import effort
from jaxgae.learn.faults import first_fault
from jaxgae.learn.rollout import Rollout, RolloutState, Rows
from jaxgae.networks.agent import Agent, Weights
from jaxgae.records import PyTree
from jaxgae.run.diagnostics import raise_fault
from jaxgae.run.intervals import standard_error

_BLOCK_STEPS = 100
_JAX_EPISODES, _HOST_EPISODES = 128, 32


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


def evaluation_key(seed: int) -> jax.Array:
    """Return a key whose stream training never draws from: `init` splits its key in three."""
    return jax.random.fold_in(jax.random.key(seed), 2**31)


class Evaluator:
    """Takes the same number of episodes from every environment, so short ones get no extra say."""

    def __init__(
        self,
        envs: Environments,
        agent: Agent,
        episodes: int | None,
        max_steps: int,
        exploration: Exploration = "greedy",
    ) -> None:
        episodes = episodes or (_HOST_EPISODES if envs.on_host else _JAX_EPISODES)
        if isinstance(envs, BatchedEnv):
            envs = envs.resized(episodes)
        self._shape = envs.num_envs, math.ceil(episodes / envs.num_envs)
        self._max_steps = max(max_steps, envs.max_episode_steps or 0)
        rollout = Rollout(envs, agent, _BLOCK_STEPS, exploration)

        @jax.jit
        def read(rows: Rows) -> PyTree:
            amounts = rows.total_reward, rows.step_counts, rows.timestep.duration, rows.done
            return amounts, first_fault(agent, rows)

        def start(key: jax.Array) -> tuple[RolloutState, jax.Array]:
            start_key, key = jax.random.split(key)
            return rollout.start(start_key), key

        def block(weights: Weights, state: RolloutState, key: jax.Array) -> PyTree:
            rollout_key, key = jax.random.split(key)
            state, rows = rollout(weights, state, rollout_key)
            return state, key, read(rows)

        self._start = start if envs.on_host else jax.jit(start, compiler_options=effort(0))
        self._block = block if envs.on_host else jax.jit(block, compiler_options=effort(1))

    def __call__(self, weights: Weights, key: jax.Array) -> Evaluation:
        state, key = self._start(key)
        tally = _Tally(*self._shape, self._max_steps)
        steps = 0
        while not tally.finished:
            state, key, block = self._block(weights, state, key)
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
