"""One scripted environment, written for JAX and for Gymnasium.

Step n of an episode observes n, pays n + action, and lasts 1 after action 0 and 2.7 after action 1.
Action 2 is allowed only at the start, and terminates. The time limit is three steps.

`Counting` is a plainer one, for tests that step a driver without a policy.
"""

import contextlib
import os
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae import Config, TimeStep
from jaxgae.api.environments import make_driver
from jaxgae.core import masks

UNIX_TIME = 1_800_000_000.0


class ScriptedJax:
    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(3, start=-1)
    max_episode_steps = 3

    def reset(self, key):
        return 0, TimeStep(observation=jnp.zeros(1), action_mask=jnp.ones(3, bool))

    def step(self, key, count, action):
        count, choice = count + 1, action + 1
        return count, TimeStep(
            observation=jnp.full(1, count),
            reward=count + choice,
            duration=jnp.where(choice == 0, 1, 2.7),
            terminated=choice == 2,
            action_mask=jnp.array([True, True, False]),
        )


class Scripted(gymnasium.Env):
    """It gives whole durations as int, and reuses one observation buffer."""

    observation_space = ScriptedJax.observation_space
    action_space = ScriptedJax.action_space

    def __init__(self, key="d_ts", failure=None):
        self.key, self.failure = key, failure
        self.buffer, self.clock, self.steps = np.zeros(1, np.float32), UNIX_TIME, 0
        self.seeds, self.closed = [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.count = 0
        self.clock += 100
        return self._observe(), self._info()

    def step(self, action):
        choice = action + 1
        assert self._mask()[choice]
        self.count += 1
        self.steps += 1
        duration = 1 if choice == 0 else 2.7
        self.clock += duration
        reward, info = self.count + choice, self._info() | {self.key: duration}
        if self.failure and self.steps == 5:
            reward = self._fail(info)
        return self._observe(), reward, choice == 2, self.count == 3, info

    def close(self):
        self.closed = True

    def _fail(self, info):
        print("what an environment prints is harmless")
        match self.failure:
            case "raises":
                raise KeyError("broken")
            case "dies":
                os._exit(7)
            case "exits":
                sys.exit(0)
            case "missing":
                del info[self.key]
            case "negative" | "infinite" | "text":
                info[self.key] = {"negative": -1, "infinite": np.inf, "text": "soon"}[self.failure]
            case "observation":
                self._observe = lambda: np.full(1, np.nan)
            case "shape":
                self._observe = lambda: np.zeros(2)
            case "mask" | "additive mask":
                self._mask = lambda: np.array([0, 0, 0 if self.failure == "mask" else -np.inf])
                info["action_mask"] = self._mask()
        return np.nan if self.failure == "reward" else 0

    def _observe(self):
        self.buffer[0] = self.count
        return self.buffer

    def _mask(self):
        return np.array([1, 1, self.count == 0], np.int8)

    def _info(self):
        return {"action_mask": self._mask(), "wall_time": self.clock}


class MaskByMethod(Scripted):
    def action_masks(self):
        return self._mask().tolist()

    def _info(self):
        return {}


class MaskByProperty(MaskByMethod):
    @property
    def action_masks(self):
        return self._mask()


class MaskByAttribute(Scripted):
    def _info(self):
        self.action_masks = self._mask()
        return {}


class DurationInArray(Scripted):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {self.key: np.array(info[self.key])}


class MaskInObservation(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Scripted())
        self.env._info = dict
        parts = {"count": self.env.observation_space, "action_mask": spaces.MultiBinary(3)}
        self.observation_space = spaces.Dict(parts)

    def observation(self, observation):
        return {"count": observation, "action_mask": self.env._mask()}


class Counting(gymnasium.Env):
    """Observes its count of steps, and pays 1 for each. `report` makes `info` of the count."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def __init__(self, report=lambda count: {}, length=5):
        self.report, self.length, self.steps, self.episodes = report, length, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.episodes = 0, self.episodes + 1
        return self.observe(), self.report(0)

    def step(self, action):
        self.count, self.steps = self.count + 1, self.steps + 1
        return self.observe(), 1.0, self.count >= self.length, False, self.report(self.count)

    def observe(self):
        return np.float32([self.count])


class CountingTeam:
    """Two members who see and earn the same as one environment, in PettingZoo's parallel form."""

    possible_agents = agents = ("a", "b")
    unwrapped = property(lambda self: self)

    def __init__(self, make=Counting):
        self.inner = make()

    def observation_space(self, name):
        return self.inner.observation_space

    def action_space(self, name):
        return self.inner.action_space

    def reset(self, seed=None, options=None):
        return [dict.fromkeys(self.agents, x) for x in self.inner.reset(seed=seed)]

    def step(self, actions):
        return [dict.fromkeys(self.agents, x) for x in self.inner.step(actions["a"])]

    def close(self):
        pass


def driven(env, *overrides):
    return contextlib.closing(make_driver(Config.load({}, "env.num_envs=2", *overrides).env, env))


def play(driver, steps, actions=None):
    """Return each step with what follows it. The actions are by default the first allowed."""
    seen, rows = driver.reset(jax.random.key(1))[1], []
    shape = driver.num_envs, *driver.spec.member_shape
    for _ in range(steps):
        allowed = masks.first_allowed(driver.spec.action_space, seen.action_mask, shape)
        _, step, seen = driver.receive(driver.send(None, np.array(actions or allowed), None))
        rows.append((step, seen))
    return rows
