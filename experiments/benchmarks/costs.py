"""What durations cost, what limits the speed, and how peak memory grows."""

import argparse
import functools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp

import jaxgae
from experiments.benchmarks.alternating import USUAL_PPO, peak_megabytes, ratios, seconds_in_turn

# The matrix products of 64x64 actors and critics: one forward pass, then 4 epochs of three each.
FLOP_A_STEP = 233_000


def durations(num_envs: int) -> None:
    """JobSelection's durations vary, so the compiler cannot fold them away as CartPole's."""
    calls = {}
    for flag in ("true", "false"):
        overrides = f"env.num_envs={num_envs}", f"time.use_durations={flag}"
        algorithm = jaxgae.make_algorithm(
            jaxgae.Config.load({**USUAL_PPO, "env": {"id": "JobSelection"}}, *overrides)
        )
        state = jax.jit(algorithm.init)(jax.random.key(0))
        calls[flag] = functools.partial(jax.jit(algorithm.step), state)
    seconds = seconds_in_turn(calls, 200)
    quartiles = statistics.quantiles(ratios(seconds["true"], seconds["false"]))
    print("durations on / off, quartiles of the time:", *(f"{x:.3f}" for x in quartiles))


def ceiling() -> None:
    size = 2048
    call = functools.partial(jax.jit(jnp.matmul), *[jnp.ones((size, size))] * 2)
    flops = 2 * size**3 / statistics.median(seconds_in_turn({"product": call}, 15)["product"])
    print(
        f"large products: {flops / 1e9:,.0f} GFLOP/s, or {flops / FLOP_A_STEP:,.0f} steps a second"
    )


def peak(num_envs: int, rollout_steps: int, total_steps: int) -> None:
    config = {
        "total_steps": total_steps,
        "env": {"id": "CartPole", "num_envs": num_envs},
        **USUAL_PPO,
        "learner": {**USUAL_PPO["learner"], "rollout_steps": rollout_steps},
    }
    jaxgae.train(config, progress=False)
    print(
        f"| {num_envs:,} x {rollout_steps} | {total_steps:,} | {peak_megabytes():,.0f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=64)
    envs = parser.parse_args().envs
    # A new process for each, as a peak never falls.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        pool.submit(durations, envs).result()
        pool.submit(ceiling).result()
        print("\n| rollout | steps | peak, MB |\n|---|---|---|", flush=True)
        cases = [(64, 128, 2**19), (64, 128, 10 * 2**19)]
        cases += [(*shape, 2**22) for shape in ((8192, 128), (8192, 256), (16384, 256))]
        list(pool.map(peak, *zip(*cases, strict=True)))
