"""Cutting a rollout into sequences, and dealing those into minibatches."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.records import select, spread
from jaxgae.core.types import Memory, PyTree
from jaxgae.learners.learner import Setup
from jaxgae.learners.ppo.advantages import Targets
from jaxgae.learners.ppo.loss import Minibatch, Surrogate
from jaxgae.learners.state import State
from jaxgae.learners.transition import Rollout

# Sequences [L, N], and the memory [N] that each started from.
Sequences = tuple[tuple[Rollout, Targets], Memory]
# Takes a gradient step on the minibatch that a function makes from a state's parameters.
Descend = Callable[[Callable[[State], Minibatch]], PyTree]


@dataclasses.dataclass(frozen=True)
class Replay:
    setup: Setup
    surrogate: Surrogate

    def __call__(self, descend: Descend, sequences: Sequences) -> PyTree:
        return descend(lambda state: self.minibatch(state, sequences))

    def minibatch(self, state: State, sequences: Sequences) -> Minibatch:
        (rows, targets), memory = sequences
        context, timestep, like = rows.context, rows.timestep, rows.log_prob
        outputs = self.setup.agent.unroll(
            state.weights, context.replace(memory=memory), rows.sample
        )
        valued = targets.valued
        if self.setup.spec.members and valued is None:
            valued = jnp.ones(like.shape, bool)
        return Minibatch(
            log_ratio=select(context.decided, outputs.log_prob - rows.log_prob),
            advantage=targets.advantage,
            entropy=outputs.entropy,
            value=spread(outputs.value, like),
            value_target=spread(targets.value_target, like),
            old_value=spread(targets.value, like),
            baseline=outputs.baseline,
            old_baseline=targets.baseline,
            policy=outputs.policy,
            extras=outputs.extras,
            observation=context.observation,
            action=rows.action,
            reward=timestep.reward,
            duration=spread(timestep.duration, like),
            next_observation=timestep.observation,
            info=timestep.info,
            params=state.params,
            hyperparameters=state.hyperparameters,
            decided=context.decided,
            valued=valued,
            surrogate=self.surrogate,
        )


_ROUNDS = 6


def envs_per_group(sequences_per_env: int, minibatches: int) -> int:
    """Return the fewest environments whose sequences divide evenly among the minibatches."""
    return minibatches // math.gcd(sequences_per_env, minibatches)


def minibatch_indices(
    key: jax.Array, sequences_per_env: int, num_envs: int, epochs: int, minibatches: int
) -> jax.Array:
    """Return indices [epochs * minibatches, size] into sequences laid out as [time, environment].

    Each group of environments, usually one, is dealt on its own and gives every minibatch an equal
    share. So no row crosses between devices, and their number does not change the minibatches.
    """
    group_size = envs_per_group(sequences_per_env, minibatches)
    groups = num_envs // group_size
    secrets = jax.random.bits(key, (2 * _ROUNDS, epochs, 1, 1, 1), jnp.uint32)
    secrets = _hash(secrets ^ _hash(collectives.numbering(groups).astype(jnp.uint32)))
    dealt = _deal(secrets, minibatches, group_size * sequences_per_env // minibatches)
    envs = jnp.arange(groups, dtype=jnp.int32) * group_size + dealt % group_size
    return (dealt // group_size * num_envs + envs).reshape(epochs * minibatches, -1)


def _deal(secrets: jax.Array, rows: int, columns: int) -> jax.Array:
    """Permute the numbers below `rows * columns`, for each epoch and group: [E, rows, columns, G].

    This is a Feistel network on the pair (row, column): each half is shifted in turn by a keyed
    hash of the other. Every shift can be undone, so the whole is a bijection for any shape.
    """

    def mix(pair: tuple[jax.Array, jax.Array], keys: jax.Array) -> tuple[tuple, None]:
        row, column = pair
        row = (row + _hash(column ^ keys[0]) % rows) % rows
        return (row, (column + _hash(row ^ keys[1]) % columns) % columns), None

    _, epochs, _, _, groups = secrets.shape
    _, row, column, _ = jnp.indices((epochs, rows, columns, groups), jnp.uint32)
    (row, column), _ = jax.lax.scan(mix, (row, column), secrets.reshape(-1, 2, *secrets.shape[1:]))
    return (column * rows + row).astype(jnp.int32)


def _hash(bits: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
