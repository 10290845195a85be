"""The code that the runs in tests/fixtures/chosen_defaults need, and what their policies are shown.

They have format 2, and were made by commit 1514e4d as cases_2.py says, with "/" as the working
directory. Their units, centring, restarts and compression were left for jaxgae to choose. A horizon
is three decisions, since the offset of a longer one would hide how a value depends on its inputs.
Commit df0c3e3 made common_noise, which was given that setting, counts and frequent restarts.

chosen_defaults.json holds the `behaviour` of each, the mean of 2 ** 20 `draws`, and the steps and
learning rates of a resumed copy.

The stored numbers depend on the environments and inputs here.
"""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae import TimeStep
from tests.compatibility.cases import _wave
from tests.compatibility.cases_2 import Case, Yard, _in_yard


class Desk:
    """Answers calls at one of three speeds. Neither its pay nor its time is near 1."""

    observation_space = spaces.Dict(
        queues=spaces.Box(0, np.inf, (2,)), gauges=spaces.Box(-np.inf, np.inf, (2,))
    )
    action_space = spaces.Discrete(3)
    max_episode_steps = 6

    def reset(self, key):
        return (), TimeStep(observation=_desk_views(jax.random.uniform(key, (4,))))

    def step(self, key, state, action):
        draws = jax.random.uniform(key, (5,))
        return (), TimeStep(
            observation=_desk_views(draws),
            reward=200 + 50 * draws[0] - 40 * action,
            duration=20 + 30 * draws[1],
            info={"calls": 1.0 + action, "late": 1.0 * (draws[4] > 0.3 * action)},
        )


def _desk_views(draws):
    return {"queues": (9 * draws[:2]) // 1, "gauges": 3 + draws[2:4]}


class SlowYard(Yard):
    """Its members keep their own clocks, so the unit of time is part of each kind's inputs."""

    def step(self, key, state, action):
        state, step = super().step(key, state, action)
        return state, step.replace(duration=7 * step.duration)


def layers(rngs):
    """The parameters of a Sequential have numbers among their keys."""
    from flax import nnx  # Some releases of it fail to import where Linen works.

    return nnx.Sequential(_joined, nnx.Linear(4, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs))


def _joined(views):
    return jnp.hstack([views["gauges"], views["queues"]])


def _at_desk(step):
    """Later views lie far outside those of training, where compression tells."""
    return _desk_views(np.float32(_wave(step, 4) * (1 + 2 * step))), None, {}


def _at_desk_after_a_call(step):
    given = {"previous_reward": 120.0 + 60 * step, "previous_duration": 50.0 - 15 * step}
    return _at_desk(step)[0], None, given


def _in_slow_yard(step):
    views, mask, given = _in_yard(step)
    views["the.crane"] += step
    return views, mask, {**given, "previous_duration": 7 * given["previous_duration"]}


CASES = {
    "ratio_limit": Case(_at_desk_after_a_call, {"env": Desk()}),
    "nnx_average": Case(_at_desk, {"env": Desk(), "network": layers}),
    "named_kinds": Case(_in_slow_yard, {"env": SlowYard()}),
    "common_noise": Case(_at_desk, {"env": Desk()}),
}
