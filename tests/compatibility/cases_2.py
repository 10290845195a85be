"""The code that the runs in tests/fixtures/format_2 need, and what their policies are shown.

Each run is `jaxgae.train` with the settings in its config.json and the arguments in `CASES`, on one
CPU device, stopped by a callback after three of its four iterations. curves.png and .lock were then
removed, and Orbax's commit_success.txt, which names the path that it was written to, was emptied.
So `files_sha256` does not match, which matters only where the arrays fail to load. NAME.policy
beside each run is what its policy saved.

Of format_2.json, only the steps and learning rates of a resumed copy are compared.

The stored numbers depend on the environments and inputs here.
"""

import dataclasses
from typing import Any, ClassVar

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae import TimeStep
from tests.compatibility.cases import _wave


def _roads(draws, waiting, towns):
    """A queue of `waiting` parcels, and a path through the towns."""
    draws = np.float32(draws)
    links = np.column_stack([np.arange(towns - 1), np.arange(1, towns)])
    return {
        "parcels": tuple({"size": own[None], "kind": int(own < 0.5)} for own in draws[:waiting]),
        "roads": spaces.GraphInstance(draws[-towns:, None], draws[1:towns, None], links),
        "backlog": np.floor(20 * draws[:2]),
    }


class Depot(gymnasium.Env):
    """Sends a parcel or waits. Every episode replays the draws of the last seed."""

    observation_space = spaces.Dict(
        parcels=spaces.Sequence(spaces.Dict(size=spaces.Box(0, 1, (1,)), kind=spaces.Discrete(2))),
        roads=spaces.Graph(spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,))),
        backlog=spaces.Box(0, 20, (2,)),
    )
    action_space = spaces.Discrete(4)
    _seed = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seed, self._count = self._seed if seed is None else seed, 0
        return self._seen(), {}

    def step(self, action):
        reward = 0.3 if action == 3 else float(self._draws[action])
        self._count += 1
        return self._seen(), reward, self._count == 5, False, {"waits": float(action == 3)}

    def _seen(self):
        self._draws = np.random.RandomState([self._seed, self._count]).random_sample(6)
        return _roads(self._draws, self._count % 4, 2 + self._count % 2)


class Yard:
    """Two pickers choose among offers, and a crane between them pushes at every other step."""

    _offers = spaces.Dict(offers=spaces.Box(0, 1, (3, 2)))
    observation_spaces: ClassVar = {"a": _offers, "the.crane": spaces.Box(5, 6, (2,)), "b": _offers}
    action_spaces: ClassVar = {
        "a": spaces.Discrete(3),
        "the.crane": spaces.Box(-1, 1, (1,)),
        "b": spaces.Discrete(3),
    }
    max_episode_steps = 5

    def reset(self, key):
        draws = jax.random.uniform(key, (3, 3, 2))
        return (0, draws), self._seen(0, draws)

    def step(self, key, state, action):
        (count, old), draws = state, jax.random.uniform(key, (3, 3, 2))
        reward = {"a": old[0, action["a"], 0], "the.crane": 0.0, "b": old[2, action["b"], 1]}
        return (count + 1, draws), self._seen(count + 1, draws).replace(
            reward=reward, group_reward=action["the.crane"][0], duration=0.5 + draws[1, 1, 0]
        )

    def _seen(self, count, draws):
        return TimeStep(
            observation=_yard_views(draws),
            action_mask={"a": jnp.arange(3) != count % 3},
            deciding=(True, count % 2 == 0, True),
        )


def _yard_views(draws):
    return {"a": {"offers": draws[0]}, "the.crane": 5 + draws[1, 0], "b": {"offers": draws[2]}}


def _in_shop(step):
    """Five jobs of which one is through, where training had three."""
    left = np.arange(5) != step
    jobs = np.float32(_wave(step, 5, 18) * left[:, None])
    return {"jobs": jobs}, left & (np.arange(5) != 4 - step), {}


def _at_depot(step):
    """The last queue and graph are longer than any in training."""
    return _roads(_wave(step, 6), 2 * step, 2 + step), None, {}


def _in_yard(step):
    given = {"deciding": (True, step != 1, True), "previous_duration": 0.5 + step}
    return _yard_views(np.float32(_wave(step, 3, 3, 2))), {"a": np.arange(3) != step}, given


@dataclasses.dataclass(frozen=True)
class Case:
    """`show` gives a step's observation, its mask and any other arguments of `act`."""

    show: Any
    arguments: dict = dataclasses.field(default_factory=dict)
    steps = 3


CASES = {
    "job_shop": Case(_in_shop),
    "padded": Case(_at_depot, {"env": Depot}),
    "kinds": Case(_in_yard, {"env": Yard()}),
}
