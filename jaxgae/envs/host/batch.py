"""Groups of host environments behind the interface that the rollout uses."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from jaxgae import spaces
from jaxgae.envs.batched import Outcome, reward_timing
from jaxgae.envs.host.groups import Group
from jaxgae.envs.host.reading import Step
from jaxgae.errors import ConfigError, TrainingError
from jaxgae.estimators.decay import RewardAt
from jaxgae.records import PyTree, TimeStep


class HostEnvs:
    """The state lives in the environments, so each seed of a run has its own group: see `use`."""

    on_host = True

    def __init__(
        self, make_group: Callable[[], Group], num_envs: int, reward_at: RewardAt | None
    ) -> None:
        self.num_envs = num_envs
        self._make_group, self._groups = make_group, [make_group()]
        self._group, self._rehearsing = self._groups[0], False
        self._step_counts: Counter[Group] = Counter()
        self._starts: list[tuple[Any, Any]] = []
        try:
            description = self._group.describe()
            self.reward_at = reward_timing(description, reward_at)
        except BaseException:
            self.close()
            raise
        self.observation_space = description.observation_space
        self.action_space = description.action_space
        self.max_episode_steps = description.max_episode_steps

    def use(self, index: int) -> None:
        """Direct `reset` and `step` to one seed's group."""
        while len(self._groups) <= index:
            self._groups.append(self._make_group())
        self._group = self._groups[index]

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Meanwhile, steps repeat the last reset and leave the environments alone."""
        self._rehearsing = True
        try:
            yield
        finally:
            self._rehearsing = False

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def reset(self, key: jax.Array) -> tuple[None, TimeStep]:
        if isinstance(key, jax.core.Tracer):
            raise ConfigError("Gymnasium environments run on the host, so not under jit or vmap")
        seeds = np.random.SeedSequence(jax.random.key_data(key).tolist()).generate_state(
            self.num_envs
        )
        self._starts = self._group.reset((seeds >> 1).tolist())
        observations, masks = zip(*self._starts, strict=True)
        return None, TimeStep(
            observation=self._stack(observations), action_mask=_stack_masks(masks)
        )

    def noise(self, step_keys: jax.Array, reset_keys: jax.Array) -> None:
        return None

    def step(self, state: None, action: PyTree, noise: None) -> tuple[None, Outcome]:
        steps = self._steps(action)
        finals, rewards, durations, terminated, truncated, following, masks = zip(
            *steps, strict=True
        )
        timestep = TimeStep(
            observation=self._stack(finals),
            reward=np.array(rewards, np.float32),
            duration=np.array(durations, np.float32),
            terminated=np.array(terminated),
            truncated=np.array(truncated),
        )
        was_reset = any(terminated) or any(truncated)
        observation = self._stack(following) if was_reset else timestep.observation
        self._check_finite(observation)
        return None, Outcome(
            timestep=timestep, observation=observation, action_mask=_stack_masks(masks)
        )

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        leaves, structure = jax.tree.flatten(jax.device_get(inputs))
        rows = []
        for row in zip(*leaves, strict=True):
            carry, output = step(carry, jax.tree.unflatten(structure, row))
            rows.append(output)
        return carry, jax.tree.map(lambda *column: np.array([np.asarray(x) for x in column]), *rows)

    def _steps(self, action: PyTree) -> list[Step]:
        if self._rehearsing:
            return [Step(start[0], 0.0, 1.0, False, False, *start) for start in self._starts]
        steps = self._group.step(_unstack(self.action_space, action))
        self._step_counts[self._group] += 1
        if self._step_counts.total() == 1:
            _warn_about(self._group.unused_time_keys())
        return steps

    def _check_finite(self, observation: PyTree) -> None:
        """A NaN here would come back to the simulator as an action."""
        for part in jax.tree.leaves(observation):
            if part.dtype.kind == "f" and not (finite := np.isfinite(part)).all():
                raise TrainingError(
                    f"environment {np.argwhere(~finite)[0, 0]} at its step "
                    f"{self._step_counts[self._group]} gave an observation that is not finite"
                )

    def _stack(self, observations: Sequence[PyTree]) -> PyTree:
        return spaces.map_leaves(_stack_leaf, self.observation_space, *observations)


def _stack_leaf(leaf: Any, *values: Any) -> np.ndarray:
    dtype = spaces.observed_dtype(leaf)
    with contextlib.suppress(TypeError, ValueError):
        given = np.array(values)
        stacked = given.astype(dtype, copy=False)
        # Whole numbers must survive the cast: 0.7 and 300 are not bytes.
        intact = dtype.kind == "f" or stacked is given or np.array_equal(stacked, given)
        if intact and stacked.shape[1:] == leaf.shape:
            return stacked
    index = next((i for i, value in enumerate(values) if np.shape(value) != leaf.shape), 0)
    raise TrainingError(
        f"environment {index} gave an observation that does not fit {leaf}: {values[index]!r}"
    )


def _stack_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    return None if masks[0] is None else np.array(masks)


def _unstack(space: Space, action: PyTree) -> list[Any]:
    """Split a batched action into one for each environment, in the space's own dtypes."""
    if isinstance(space, Dict):
        parts = [_unstack(part, action[key]) for key, part in space.items()]
        return [dict(zip(space.keys(), own, strict=True)) for own in zip(*parts, strict=True)]
    if isinstance(space, Tuple):
        return list(zip(*map(_unstack, space.spaces, action), strict=True))
    return list(spaces.to_host(space, action))


def _warn_about(keys: list[str]) -> None:
    if keys:
        warnings.warn(
            f"every step is taken to last 1, but info has {', '.join(map(repr, keys))}. Set "
            "env.duration_key if that is a step's duration, or env.clock_key if it is a clock",
            stacklevel=2,
        )
