"""An environment in brax's manner, which MuJoCo Playground shares, as one of ours."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from jaxgae.adapters.suites.brax_wrappers import Episodes
from jaxgae.adapters.suites.foreign import Theirs
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Numbers, Observation, PyTree

_PRIVILEGED = "privileged_state"


class FromPhysics:
    """`env` has no training wrappers. `reset` stands in for its own."""

    # A reset runs the physics, and can cost several times as much as a step.
    reset_pool = 256

    def __init__(self, env: Theirs, episodes: Episodes, reset: Callable | None = None) -> None:
        self.env, self.max_episode_steps, self._repeat = env, episodes.decisions, episodes.repeat
        # Physics takes seconds to trace, and `jit` does so once. It also hands `step` a copy of
        # the state, whose dicts these environments change in place.
        self._reset, self._step = jax.jit(reset or env.reset), jax.jit(self._repeated)
        # Their own agents act through tanh, and each task scales that to its motors.
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        key, action = jax.random.key(0), np.zeros(env.action_size, np.float32)
        state = jax.eval_shape(self.reset, key)[0]
        seen = jax.eval_shape(self.step, key, state, action)[1].observation
        self.observation_space = _space_of(seen)
        asymmetric = isinstance(seen, dict) and _PRIVILEGED in seen and len(seen) > 1
        self.critic_only = (_PRIVILEGED,) if asymmetric else ()

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        state = self._reset(jax.random.key_data(key))
        return state, TimeStep(observation=state.obs)

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        """Any randomness comes from a key that the environment keeps in its state."""
        after = self._step(state, action)
        # info["time_out"] is no sign of a time limit: inverted_pendulum sets it when it falls.
        done = jnp.asarray(after.done, bool)

        def mended(tree: PyTree, fallback: PyTree) -> PyTree:
            """Tasks end an episode whose physics has diverged, and report NaN as they do."""
            return jax.tree.map(
                lambda x, other: jnp.where(done & ~jnp.isfinite(x), other, x), tree, fallback
            )

        paid = after.reward, after.metrics
        reward, metrics = mended(paid, jax.tree.map(jnp.zeros_like, paid))
        return after, TimeStep(
            observation=mended(after.obs, state.obs),
            reward=reward,
            terminated=done,
            info=metrics,
        )

    def render(self, state: EnvState) -> Numbers:
        # brax draws the physics, and Playground the whole state.
        drawn = jax.device_get(getattr(state, "pipeline_state", state))
        _check_opengl()
        return self.env.render(drawn)

    def _repeated(self, state: EnvState, action: Action) -> EnvState:
        """As in brax, rewards add up, and all else is that of the last repeat."""
        if self._repeat == 1:
            return self.env.step(state, action)

        def once(state: EnvState, _: None) -> tuple[EnvState, Numbers]:
            state = self.env.step(state, action)
            return state, state.reward

        state, rewards = jax.lax.scan(once, state, length=self._repeat)
        return state.replace(reward=rewards.sum())


def _space_of(observation: Observation) -> Space:
    if isinstance(observation, dict):
        return spaces.Dict({key: _space_of(part) for key, part in observation.items()})
    if observation.dtype == np.uint8:
        return spaces.Box(0, 255, observation.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, observation.shape, np.float32)


@functools.cache
def _check_opengl() -> None:
    mujoco = require("mujoco", "brax")
    try:
        with warnings.catch_warnings(action="ignore"):
            mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8).close()
    except Exception as error:  # Each way of reaching OpenGL fails with a type of its own.
        raise ConfigError(
            f"MuJoCo cannot draw here ({error}). Without a display, install EGL or OSMesa, and "
            "start the program with MUJOCO_GL=egl or MUJOCO_GL=osmesa"
        ) from error
