"""`gae` with durations and all its guards, beside vmapped rlax and one pass over the inputs.

rlax gets the same discounts, and has no truncations or guards. It needs `pip install rlax`.
"""

import argparse
import functools
import statistics
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from experiments.benchmarks.alternating import ratios, seconds_in_turn
from jaxgae import gae

SHAPES = ((128, 64), (96, 3000), (128, 4096), (2048, 64), (1024, 4096), (1_000_000, 1))
GAMMA, LAM = 0.99, 0.95

Arrays = dict[str, jax.Array]


def inputs(shape: tuple[int, int]) -> Arrays:
    rewards, values, next_values, durations, *endings = jax.random.uniform(
        jax.random.key(0), (6, *shape)
    )
    return {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "durations": 2 * durations,
        "terminated": endings[0] < 0.01,
        "truncated": endings[1] < 0.002,
    }


@functools.partial(jax.jit, static_argnames="method")
def ours(arrays: Arrays, method: str) -> jax.Array:
    return gae(**arrays, gamma=GAMMA, lam=LAM, method=method).advantages


@jax.jit
def peer(arrays: Arrays, all_values: jax.Array) -> jax.Array:
    import rlax

    discounts = jnp.where(arrays["terminated"], 0, GAMMA ** arrays["durations"])
    estimate = jax.vmap(rlax.truncated_generalized_advantage_estimation, 1, 1)
    return estimate(arrays["rewards"], discounts, LAM ** arrays["durations"], all_values)


@jax.jit
def one_pass(arrays: Arrays) -> jax.Array:
    return sum(arrays.values())


def main(shapes: Sequence[tuple[int, int]], rounds: int) -> None:
    print(
        "| T x B | one pass | rlax | auto | associative | times rlax | passes |\n"
        + "|---" * 7
        + "|"
    )
    speedups = []
    for shape in shapes:
        arrays = inputs(shape)
        all_values = jnp.concatenate([arrays["values"], arrays["next_values"][-1:]])
        calls = {
            "one pass": functools.partial(one_pass, arrays),
            "rlax": functools.partial(peer, arrays, all_values),
            "auto": functools.partial(ours, arrays, "auto"),
            "associative": functools.partial(ours, arrays, "associative"),
        }
        seconds = seconds_in_turn(calls, rounds)
        speedups.append(statistics.median(ratios(seconds["rlax"], seconds["auto"])))
        passes = statistics.median(ratios(seconds["auto"], seconds["one pass"]))
        times = " | ".join(f"{1e6 * statistics.median(each):,.0f}" for each in seconds.values())
        print(f"| {shape[0]:,} x {shape[1]:,} | {times} | {speedups[-1]:.1f} | {passes:.1f} |")
    print(f"\nmicroseconds; {statistics.geometric_mean(speedups):.1f} times rlax in geometric mean")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("T", "B"))
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    main([*map(tuple, given.shape or SHAPES)], given.rounds)
