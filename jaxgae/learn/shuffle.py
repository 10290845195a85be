"""Dealing rows into minibatches without a sort, which on a CPU costs a third of an update."""

import jax
import jax.numpy as jnp

_ROUNDS = 4


def deal(key: jax.Array, minibatches: int, size: int) -> jax.Array:
    """Return the numbers below `minibatches * size`, each once, as random rows [minibatches, size].

    This is a Feistel network on the pair (row, column): each half is shifted in turn by a keyed
    hash of the other. Every shift can be undone, so the whole is a bijection for any shape.
    """
    row, column = jnp.indices((minibatches, size), jnp.uint32)
    for row_key, column_key in jax.random.bits(key, (_ROUNDS, 2), jnp.uint32):
        row = (row + _hash(column ^ row_key) % minibatches) % minibatches
        column = (column + _hash(row ^ column_key) % size) % size
    return (column * minibatches + row).astype(jnp.int32)


def _hash(bits: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
