"""The code that the runs in tests/fixtures/format_1 need, and a measure of how a policy behaves.

The runs were made by release 0.1.0 (commit 6115742), on one CPU device. Each is `jaxgae.train` with
the settings in its config.json and the arguments in `CASES`, stopped by a callback after six of its
eight iterations. The sweep was interrupted at the same point of its first combination, before its
second began. curves.png and .lock were then removed, and Orbax's commit_success.txt, which names
the path that it was written to, was emptied.

format_1.json holds what that release gave for each. Only what owes nothing to a random stream is
compared: the `behaviour` of every seed, and the steps and learning rates of a resumed copy.

The stored numbers depend on the environments and inputs here, and some runs name this module.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax.flatten_util import ravel_pytree

from jaxgae import TimeStep


class Leavers:
    """A member leaves by choosing 2, and may join again. The first never leaves."""

    num_members = 3
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(3)
    max_episode_steps = 7

    def reset(self, key):
        present = jnp.array([True, True, False])
        views = jax.random.uniform(key, (3, 2))
        return (present, views), TimeStep(observation=views, present=present)

    def step(self, key, state, action):
        present, views = state
        draws = jax.random.uniform(key, (3, 4))
        reward = jnp.where(present, views[:, 0] * action - 0.5, 0)
        present = jnp.where(present, action != 2, draws[:, 2] < 0.3).at[0].set(True)
        return (present, draws[:, :2]), TimeStep(
            observation=draws[:, :2],
            reward=reward,
            group_reward=1 - 0.4 * present.sum(),
            duration=0.5 + draws[0, 3],
            terminated=draws[1, 3] < 0.1,
            present=present,
        )


class Shifts:
    """Members on their own clocks, whose masked choices have unequal widths."""

    num_members = 3
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Dict(
        {
            "branches": spaces.MultiDiscrete([2, 3]),
            "force": spaces.Box(-1, 2, (2,)),
            "gear": spaces.Discrete(4, start=-1),
            "switches": spaces.MultiBinary(2),
        }
    )
    max_episode_steps = 11

    def reset(self, key):
        wait = jnp.zeros(3)
        return wait, self._seen(jax.random.uniform(key, (3, 5)), wait)

    def step(self, key, wait, action):
        draws, deciding = jax.random.uniform(key, (3, 5)), wait == 0
        # Halves are exact, so rounding never decides who is due.
        wait = jnp.where(deciding, 1 + action["gear"] / 2, wait)
        pay = action["branches"] @ jnp.array([1, -0.5]) + action["force"] @ jnp.array([0.5, -1])
        return wait - wait.min(), self._seen(draws, wait - wait.min()).replace(
            reward=jnp.where(deciding, pay + action["switches"][:, 0], 0),
            group_reward=draws[0, 4],
            duration=wait.min(),
            terminated=draws[1, 4] < 0.05,
        )

    def _seen(self, draws, wait):
        # Flat, with the parts in sorted order: 2 + 3 branches, 4 gears and 2 x 2 for the switches.
        mask = jnp.ones((3, 13), bool).at[:, jnp.array([3, 8])].set(draws[:, 2:4] < 0.6)
        return TimeStep(observation=draws[:, :2], action_mask=mask, deciding=wait == 0)


class Workshop(gymnasium.Env):
    """Every episode replays the draws of the last seed, so one more reset changes nothing."""

    observation_space = spaces.Dict(
        {"gauges": spaces.Box(0, 10, (2,)), "photo": spaces.Box(0, 255, (4, 4, 1), np.uint8)}
    )
    action_space = spaces.Discrete(3)
    _seed = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._seed = self._seed if seed is None else seed
        self._count = 0
        return self._seen()

    def step(self, action):
        self._count += 1
        observation, info = self._seen()
        reward = float(observation["gauges"][0]) / 5 - (action - 1) ** 2
        info["hours"] = 0.5 + action
        return observation, reward, self._count > 3 and action == 0, self._count == 6, info

    def _seen(self):
        draws = np.random.RandomState([self._seed, self._count]).random_sample(19)
        observation = {
            "gauges": (10 * draws[:2]).astype(np.float32),
            "photo": (255 * draws[3:]).astype(np.uint8).reshape(4, 4, 1),
        }
        return observation, {"action_mask": np.array([True, draws[2] < 0.6, True])}


class Dials:
    """Every kind of interval, and features that are hard to normalise."""

    observation_space = spaces.Dict(
        {"arm.joints": spaces.Box(-np.inf, np.inf, (3,)), "mode": spaces.Discrete(2)}
    )
    action_space = spaces.Dict(
        {
            # Bounded, bounded below, bounded above, unbounded and of zero width.
            "arm.torque": spaces.Box(
                np.float32([-2, 1, -np.inf, -np.inf, 0.5]),
                np.float32([4, np.inf, 3, np.inf, 0.5]),
            ),
            "count": spaces.Box(-2, 5, (2,), np.int32),
        }
    )
    max_episode_steps = 5
    reward_at = "spread"

    def reset(self, key):
        draws = jax.random.uniform(key, (4,))
        return draws[2], TimeStep(observation=self._seen(draws))

    def step(self, key, target, action):
        draws = jax.random.uniform(key, (4,))
        miss = jnp.abs(action["arm.torque"] - 3 * target).mean()
        return draws[2], TimeStep(
            observation=self._seen(draws),
            reward=0.2 * (action["count"][0] - action["count"][1]) - miss,
            duration=2 * draws[3],
        )

    def _seen(self, draws):
        # The constant is a power of two, so that its mean is exact in any order of summation.
        joints = jnp.array([2.0, 1e-4 * draws[1], 50 + 10 * draws[2]])
        return {"arm.joints": joints, "mode": (draws[0] < 0.5).astype(int)}


class Residual(nn.Module):
    @nn.compact
    def __call__(self, observation):
        hidden = nn.Dense(4, name="widen")(observation)
        gain = self.param("gain", nn.initializers.ones, (4,))
        return hidden + gain * nn.tanh(nn.Dense(4)(nn.LayerNorm()(hidden)))


def charge_for_time(trajectory):
    return trajectory.replace(reward=trajectory.reward - 0.3 * trajectory.duration)


def _wave(step, *shape):
    """Numbers in [0, 1] that owe nothing to any library's random stream."""
    return (1 + np.sin(1.7 * step + 2.3 * np.arange(np.prod(shape)))).reshape(shape) / 2


def _vectors(size):
    return lambda step: _wave(step, 3, size).astype(np.float32)


def _offers(step):
    return (np.arange(3, dtype=np.int32) + step) % 3


def _workshop_views(step):
    photo = np.round(255 * _wave(step, 3, 4, 4, 1)).astype(np.uint8)
    return {"gauges": 10 * _vectors(2)(step), "photo": photo}


def _dials_views(step):
    joints = _wave(step, 3, 3) * [0, 1e-4, 10] + [2, 0, 50]
    # The constant feature moves too: a little, and then far enough to be clipped.
    joints[:, 0] += [0, 2**-13, step / 4]
    return {"arm.joints": joints.astype(np.float32), "mode": _offers(step) % 2}


@dataclasses.dataclass(frozen=True)
class Case:
    """What a run must be given again, and what its policy is shown: three rows at each step."""

    observe: Any
    arguments: dict = dataclasses.field(default_factory=dict)
    choices: int = 0
    present: tuple | None = None
    deciding: tuple | None = None
    previous: tuple = ()
    has_memory: bool = False
    steps = 4

    def show(self, step):
        """Return a step's observation, its mask and any other arguments of `act`."""
        return self.observe(step), _mask(self, step), _inputs(self, step)


_ATTENDANCE = ((1, 1, 0), (1, 1, 1), (1, 0, 1), (1, 1, 1))
_TURNS = ((1, 1, 1), (1, 0, 0), (0, 1, 0), (1, 1, 1))
_SHIFTS = Case(
    _vectors(2), choices=13, deciding=_TURNS, previous=("reward", "duration"), has_memory=True
)

SWEEP = "sweep/0"
SWEEP_GRID = {"algorithm": ["mappo", "ppo"]}
SWEEP_CONFIG = {
    "total_steps": 256,
    "log_every": 32,
    "max_devices": 1,
    "env": {"id": "JobCrew", "num_envs": 4, "kwargs": {"num_members": 3}},
    "time": {"objective": "average", "lam_per": "decision"},
    "learner": {"rollout_steps": 8, "epochs": 2, "minibatches": 2, "learning_rate": 0.04},
    "network": {"hidden": [4], "attention_size": 4, "attention_heads": 2},
    "eval": {"episodes": 2, "max_steps": 5},
}

CASES = {
    "poca_leavers": Case(_vectors(2), present=_ATTENDANCE, has_memory=True),
    "clocks_ppo": _SHIFTS,
    "clocks_poca": _SHIFTS,
    "simulator": Case(_workshop_views, {"env": Workshop}, choices=3),
    "own_network": Case(_offers, {"network": Residual(), "transform": charge_for_time}),
    "intervals": Case(_dials_views, {"env": Dials()}, has_memory=True),
    "random_hold": Case(_vectors(3)),
    SWEEP: Case(_offers, deciding=_TURNS, has_memory=True),
}


def behaviour(policy, case):
    """Return, by name, a policy's values and greedy actions over a few steps."""
    found, memory = {}, None
    for step in range(case.steps):
        observation, mask, given = case.show(step)
        _note(found, "value", policy.value(observation, memory, **given))
        action, memory = policy.act(observation, memory, action_mask=mask, explore=False, **given)
        # Nothing is promised of an absent member's action.
        _note(found, "greedy action", action, given.get("present", ...))
    return found


def draws(policy, case, count):
    """Return [count, n] what a policy samples at its second step, the squares and the log_prob."""
    observation, mask, given = case.show(0)
    _, memory = policy.act(observation, action_mask=mask, explore=False, **given)
    observation, mask, given = case.show(1)

    def draw(key):
        choice = policy.choose(
            observation, memory, action_mask=mask, explore=True, key=key, **given
        )
        action, _ = ravel_pytree(jax.tree.map(jnp.float32, choice.action))
        # Nothing is promised of a busy member's probability.
        deciding = jnp.array(given.get("deciding", True))
        log_prob = jnp.where(deciding, ravel_pytree(choice.log_prob)[0], 0)
        return jnp.hstack([action, action**2, log_prob])

    return np.array(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), count)), float)


def exported_behaviour(policy, case):
    """Return the greedy actions of an exported program over the same steps."""
    program = jax.export.deserialize(policy.export(masked=bool(case.choices)).serialize())
    found, carried = {}, {}
    if case.has_memory:
        _, keywords = program.in_tree.unflatten(program.in_avals)
        carried["memory"] = np.zeros((3, keywords["memory"].shape[1]), np.float32)
    call = jax.jit(program.call)
    for step in range(case.steps):
        given = {f"previous_{name}": _previous(name, step) for name in case.previous}
        if case.choices:
            given["action_mask"] = _mask(case, step)
        if case.deciding:
            given["deciding"] = np.array(case.deciding[step], bool)
        action = call(case.observe(step), **given, **carried)
        if case.has_memory:
            action, carried["memory"] = action
        _note(found, "action", action)
    return found


def _previous(name, step):
    wave = _wave(step + len(name), 3).astype(np.float32)
    return 0.5 + wave if name == "duration" else 2 * wave - 1


def _inputs(case, step):
    names = {*case.previous, *(["duration"] if case.deciding else [])}
    given = {f"previous_{name}": _previous(name, step) for name in names}
    for name in ("present", "deciding"):
        if script := getattr(case, name):
            given[name] = np.array(script[step], bool)
    return given


def _mask(case, step):
    """Forbid every third choice, which leaves something in each branch."""
    if not case.choices:
        return None
    return (np.arange(case.choices) + np.arange(3)[:, None] + step) % 3 != 0


def _note(found, name, value, rows=...):
    if isinstance(value, dict):
        for part in sorted(value):
            _note(found, f"{name} {part}", value[part], rows)
    else:
        found.setdefault(name, []).extend(np.asarray(value)[rows].ravel().tolist())
