"""Sharing out one device's seeds: among threads, and within a thread into vmapped groups."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

from jaxgae.core.types import PyTree, Tree

_MOST_SHARES_A_THREAD = 4


@dataclasses.dataclass(frozen=True)
class Shares:
    """Threads call one compiled program, each on `count` equal shares of the seeds in turn."""

    count: int
    threads: int

    @classmethod
    def choose(cls, seeds: int, threads: int) -> "Shares":
        """Take the fewest shares with which the busiest thread has the least to do."""
        counts = (n for n in range(1, _MOST_SHARES_A_THREAD * threads + 1) if seeds % n == 0)
        count = min(counts, key=lambda n: -(-n // threads) * (seeds // n))
        return cls(count, min(count, threads))

    def one_of(self, shapes: Tree) -> Tree:
        return jax.tree.map(
            lambda x: x.update(shape=(x.shape[0] // self.count, *x.shape[1:])), shapes
        )

    def run(self, program: Callable[[Tree], PyTree], states: Tree) -> PyTree:
        if self.count == 1:
            return program(states)
        with ThreadPoolExecutor(self.threads) as pool:
            results = pool.map(
                lambda own: jax.block_until_ready(program(own)), _split(states, self.count)
            )
            return _joined(list(results))


def largest_divisor(number: int, at_most: int) -> int:
    return max((n for n in range(1, min(at_most, number) + 1) if number % n == 0), default=1)


def map_in_groups(function: Callable[[Tree], PyTree], seeds: Tree, together: int) -> PyTree:
    """Map over the leading axis, with `together` entries vmapped at a time."""
    if together == 1:
        return jax.lax.map(function, seeds)
    # The batch_size of lax.map fails on empty arrays, which MuJoCo's states hold.
    count = len(jax.tree.leaves(seeds)[0])
    groups = jax.tree.map(lambda x: x.reshape(count // together, together, *x.shape[1:]), seeds)
    results = jax.lax.map(jax.vmap(function), groups)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)


@functools.partial(jax.jit, static_argnums=1)
def _split(states: Tree, count: int) -> list[Tree]:
    size = len(jax.tree.leaves(states)[0]) // count
    return [jax.tree.map(lambda x, at=i * size: x[at : at + size], states) for i in range(count)]


@jax.jit
def _joined(shares: list[Tree]) -> Tree:
    return jax.tree.map(lambda *own: jnp.concatenate(own), *shares)
