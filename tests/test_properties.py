"""What must hold for any nested spaces, bounds, dtypes and units. Each seed draws one case."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import jaxgae
from jaxgae import TimeStep
from jaxgae.core import masks, spaces
from jaxgae.models.actions import Actions
from jaxgae.models.architecture import Architecture
from jaxgae.storage import checkpoints
from jaxgae.storage.folder import RunFolder
from tests.toys import settings

ROWS = 16
DTYPES = np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32, np.uint32, np.int64


def random_box(random):
    dtype, shape = np.dtype(random.choice(DTYPES)), tuple(random.integers(1, 3, random.integers(3)))
    if dtype.kind != "f":
        limits = np.iinfo(np.int32 if dtype == np.int64 else dtype)
        low = random.integers(limits.min, limits.max, shape)
        high = np.minimum(low + 10 ** random.integers(0, 10, shape), limits.max)
        return Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)
    unit = 10.0 ** random.integers(*((-2, 3) if dtype == np.float16 else (-9, 10)))
    low = unit * random.normal(size=shape)
    high = low + unit * random.choice([0.1, 3, np.inf], shape)
    low = np.where(random.random(shape) < 0.2, -np.inf, low)
    return Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)


def random_space(random, depth=2):
    kind = random.integers(4) if depth == 0 else random.integers(4 * (depth == 2), 6)
    if kind >= 4:
        parts = [random_space(random, depth - 1) for _ in range(2)]
        return Tuple(parts) if kind == 4 else Dict(dict(zip(("b.c", "b"), parts, strict=True)))
    sizes, starts = random.integers(1, 6, 3), random.integers(-3, 100, 3)
    return [
        Discrete(sizes[0], start=starts[0]),
        MultiDiscrete(sizes, start=starts) if sizes[0] % 2 else MultiBinary(sizes[1:].tolist()),
        random_box(random),
        random_box(random),
    ][kind]


def random_masks(random, space):
    """[ROWS, choices], with at least one choice in each branch."""
    scores = [random.random((ROWS, size)) for size in masks.branch_sizes(space)]
    allowed = [(own > 0.5) | (own == own.max(1, keepdims=True)) for own in scores]
    return np.hstack([np.zeros((ROWS, 0), bool), *allowed])


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.slow] * (x > 3)) for x in range(12)]
)
def test_every_action_is_inside_its_space_and_its_mask(seed):
    random = np.random.default_rng(seed)
    space = random_space(random)
    actions, mask = Actions(space, Architecture(squash=seed % 2)), random_masks(random, space)
    outputs = jax.tree.map(
        lambda x: np.float32(random.normal(0, 2, x.shape)), actions.shapes((ROWS,))
    )

    @jax.jit
    def act(outputs, key):
        policy, noise = actions.masked(outputs, mask), actions.noise(key, (ROWS,))
        ways = "sample", "greedy", "random"
        return [actions.to_action(actions.select(policy, mask, way, noise)[0]) for way in ways]

    for batch in jax.device_get(act(outputs, jax.random.key(seed))):
        for action, allowed in zip(spaces.unstack(space, batch), mask, strict=True):
            chosen = []
            for leaf, part in spaces.leaves(space, action):
                assert leaf.contains(np.asarray(part)), (leaf, part)
                if not isinstance(leaf, Box):
                    chosen += (np.ravel(part) - np.ravel(getattr(leaf, "start", 0))).tolist()
            firsts = np.cumsum([0, *masks.branch_sizes(space)])[:-1]
            assert allowed[firsts + np.array(chosen, int)].all()


@struct.dataclass
class Signs:
    """Pays for the sign of a hidden number, shown in any units beside noise and a constant."""

    unit: jax.Array
    zero: jax.Array
    observation_space = Dict(a=Box(-np.inf, np.inf, (2,)), b=Tuple([Box(-np.inf, np.inf, ())]))
    action_space = Discrete(2)

    def reset(self, key):
        hidden = jax.random.normal(key, (3,)).at[1].set(0)
        shown = self.unit * (hidden + self.zero)
        return hidden[0], TimeStep(observation={"a": shown[:2], "b": (shown[2],)})

    def step(self, key, hidden, action):
        state, timestep = self.reset(key)
        return state, timestep.replace(reward=action == (hidden > 0))


@pytest.mark.slow
def test_rescaling_or_shifting_an_observation_does_not_change_what_is_learned():
    env = Signs(jnp.ones(3), jnp.zeros(3))
    algorithm = jaxgae.make_algorithm(settings("learner.epochs=2", "time.gamma=0"), env=env)

    @jax.jit
    def learn(unit, zero):
        start = algorithm.starts[0].replace(env_parameters={"unit": unit, "zero": zero})
        state = algorithm.init(jax.random.key(0), start)
        state, metrics = jax.lax.scan(lambda state, _: algorithm.step(state), state, length=12)
        return state.params, metrics["reward"]

    plain, random = learn(np.ones(3), np.zeros(3)), np.random.default_rng(0)
    assert plain[1][-1] > 0.8
    for _ in range(10):
        changed = learn(10 ** random.uniform(-12, 12, 3), random.uniform(-30, 30, 3))
        chex.assert_trees_all_close(changed, plain, atol=2e-3)


class Sampling:
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)
        self.seen = [observation_space.sample() for _ in range(ROWS)]

    def batch(self):
        def stack(leaf, *rows):
            return np.array(rows).astype(spaces.observed_dtype(leaf))

        return spaces.map_leaves(stack, self.observation_space, *self.seen)

    def reset(self, key):
        row = jax.random.randint(key, (), 0, ROWS)
        return (), TimeStep(observation=jax.tree.map(lambda x: jnp.asarray(x)[row], self.batch()))

    def step(self, key, state, action):
        return self.reset(key)


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2))])
def test_a_policy_acts_the_same_live_stored_and_exported(seed, tmp_path):
    random = np.random.default_rng(100 + seed)
    env = Sampling(random_space(random), random_space(random))
    algorithm = jaxgae.make_algorithm(settings("network.hidden=[4]"), env=env)
    state = jax.jit(algorithm.init)(jax.random.key(seed))
    state = state.replace(
        params=jax.tree.map(lambda x: np.float32(random.normal(size=x.shape)), state.params)
    )
    folder, states = (
        RunFolder(tmp_path),
        jax.jit(lambda x: jax.tree.map(lambda y: y[None], x))(state),
    )
    checkpoints.save(folder, checkpoints.taken(1, algorithm.agent, states, range(1), [None]))

    stored, seen, mask = (
        jaxgae.load_policy(tmp_path),
        env.batch(),
        random_masks(random, env.action_space),
    )
    live = algorithm.policy(state).act(seen, action_mask=mask)[0]
    chex.assert_trees_all_equal(stored.act(seen, action_mask=mask)[0], live, strict=True)
    exported = stored.export(masked=True).call(seen, action_mask=mask)
    for _, found, expected in spaces.leaves(env.action_space, exported, live):
        np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=1e-3)
