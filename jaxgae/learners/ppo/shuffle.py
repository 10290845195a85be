"""Dealing sequences into minibatches without a sort, which on a CPU costs a third of an update."""

import math

import jax
import jax.numpy as jnp

from jaxgae.core import collectives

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
