"""Scoring a policy on fresh episodes, through the same rollout as training."""

import dataclasses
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
from jaxgae.learners.strays import first_stray
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Weights

# Steps between two looks at whether the episodes are over. A simulator's spare ones are dear.
_JAX_BLOCK, _SIMULATOR_BLOCK = 100, 10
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
    """Plays in rounds: all environments are reset with new seeds, and each gives one episode.

    So the starts never depend on the policy, and short episodes get no extra say.
    """

    def __init__(
        self,
        driver: Driver,
        agent: Agent,
        episodes: int | None,
        max_steps: int,
        exploration: Exploration = "greedy",
    ) -> None:
        self.stray_parts: set[int] = set()
        self._exactly = bool(episodes)
        episodes = episodes or (_JAX_EPISODES if driver.compiled else _SIMULATOR_EPISODES)
        if isinstance(driver, JaxDriver):
            driver = driver.resized(episodes)
        self._rounds = np.diff([*range(0, episodes, driver.num_envs), episodes]).tolist()
        self._max_steps = max(max_steps, driver.spec.max_episode_steps or 0)
        self._block_steps = _JAX_BLOCK if driver.compiled else _SIMULATOR_BLOCK
        collector = Collector(driver, agent, self._block_steps, exploration)

        @jax.jit
        def read(rows: Rollout) -> PyTree:
            amounts = rows.total_reward, rows.step_counts, rows.timestep.duration, rows.done
            return amounts, first_fault(agent, rows), first_stray(agent.observation_space, rows)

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
        keys = [key] if len(self._rounds) == 1 else jax.random.split(key, len(self._rounds))
        totals, steps = [], 0
        for episodes, key in zip(self._rounds, keys, strict=True):
            position, key = self._start(parameters, key)
            tally = _Tally(episodes, self._max_steps)
            while not tally.finished:
                position, key, block = self._block(weights, parameters, position, key)
                amounts, fault, stray = jax.device_get(block)
                self.stray_parts |= {int(stray)} - {-1}
                raise_fault(fault, steps, "in evaluation")
                tally.add(*amounts)
                steps += self._block_steps
            totals.append(tally.totals)
            # Runs of a task that never ends are long, so unless more are asked for one round does.
            if not (self._exactly or any(own[-1].any() for own in totals)):
                break
        returns, lengths, times, ended = np.hstack(totals)
        return Evaluation(returns, lengths.astype(int), times, ended > 0)


class _Tally:
    """Reward, steps, time and ending of one episode in each of the first few environments."""

    def __init__(self, episodes: int, max_steps: int) -> None:
        self._max_steps = max_steps
        self.totals = np.zeros((4, episodes))

    @property
    def finished(self) -> bool:
        _, steps, _, ended = self.totals
        return bool(((ended > 0) | (steps >= self._max_steps)).all())

    def add(self, *amounts: np.ndarray) -> None:
        rows = np.array(amounts, float)[..., : self.totals.shape[1]]
        _, steps, _, ended = self.totals[:, None] + rows.cumsum(1) - rows
        self.totals += np.where((ended == 0) & (steps < self._max_steps), rows, 0).sum(1)
