"""Check known answers on the device that JAX finds, and then measure GAE and PPO on it.

It needs no network, and no package but jaxgae's own. The peer is `plain_ppo`.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxgae
from experiments.benchmarks import estimator, plain_ppo
from experiments.benchmarks.alternating import USUAL_PPO, median_and_range, ratios, seconds_in_turn

METHODS, ROUNDS = ("scan", "associative"), 7
# Environments and seeds, and then the steps of all seeds in a round.
CPU_SIZES = ((64, 1), (4, 1), (4, 16)), 2**17
ACCELERATOR_SIZES = ((4096, 1), (65_536, 1), (4096, 16), (64, 1024)), 2**24
SMALL_SIZES = ((4, 2),), 2**12


def check_known_answers() -> None:
    # With no values and lam = 1, each advantage is a geometric series in 0.9 ** 2.
    ones, left = jnp.ones((300, 4)), np.arange(300, 0, -1)
    for method in METHODS:
        found = jaxgae.gae(
            ones, 0 * ones, 0 * ones, durations=2 * ones, gamma=0.9, lam=1.0, method=method
        )
        np.testing.assert_allclose(found.advantages[:, 0], (1 - 0.81**left) / 0.19, rtol=1e-5)
    print("GAE sums a geometric series, by each method.")

    brief = "total_steps=524_288", "num_seeds=2", "eval.episodes=0", "max_devices=1"
    config = jaxgae.Config.load("job_selection", *brief)
    whole = jaxgae.train(config, progress=False)
    with tempfile.TemporaryDirectory() as out:
        jaxgae.train(config, out=out, callbacks=[lambda report: True], progress=False)
        resumed = jaxgae.resume(out, progress=False)
    env = jaxgae.envs.JobSelection()
    for policy in (result.policy(seed) for result in (whole, resumed) for seed in range(2)):
        actions = policy.act(env.table_observations())[0]
        rate = jaxgae.exact.evaluate(env.tables(), actions, objective="average").reward_rate
        np.testing.assert_allclose(rate, 4 / 3, rtol=1e-5)
    # Only the first rows after the stop, since a GPU's sums need not repeat exactly.
    losses = ([row["value_loss"] for row in own.metrics[:6]] for own in (resumed, whole))
    np.testing.assert_allclose(*losses, rtol=0.01)
    print("PPO finds JobSelection's optimum, and a resumed run goes on as an unbroken one does.\n")


@jax.jit
def plain_gae(arrays: estimator.Arrays) -> jax.Array:
    discounts = jnp.where(arrays["terminated"], 0, estimator.GAMMA ** arrays["durations"])
    deltas = arrays["rewards"] + discounts * arrays["next_values"] - arrays["values"]
    return plain_ppo.advantages(deltas, discounts * estimator.LAM ** arrays["durations"])


def measure_gae(shapes: Sequence[tuple[int, int]]) -> None:
    print("| T x B, in µs | one pass | plain scan | scan | associative |\n" + "|---" * 5 + "|")
    for shape in shapes:
        arrays = estimator.inputs(shape)
        calls = {
            "one pass": functools.partial(estimator.one_pass, arrays),
            "plain": functools.partial(plain_gae, arrays),
            **{method: functools.partial(estimator.ours, arrays, method) for method in METHODS},
        }
        seconds = seconds_in_turn(calls, ROUNDS).values()
        times = " | ".join(f"{1e6 * statistics.median(own):,.0f}" for own in seconds)
        print(f"| {shape[0]:,} x {shape[1]:,} | {times} |", flush=True)
    print()


def measure_ppo(envs: int, seeds: int, round_steps: int) -> str:
    """Run a round of the peer after each chunk of jaxgae, so that both compile only once."""
    iterations = max(round_steps // (seeds * envs * plain_ppo.ROLLOUT_STEPS), 1)
    steps = iterations * envs * plain_ppo.ROLLOUT_STEPS

    @jax.jit
    @jax.vmap
    def peer_round(state: plain_ppo.State) -> tuple[plain_ppo.State, jax.Array]:
        return jax.lax.scan(plain_ppo.iterate, state, length=iterations)

    keys = jax.random.split(jax.random.key(0), seeds)
    peer = jax.jit(jax.vmap(functools.partial(plain_ppo.init, num_envs=envs)))(keys)
    marks = []

    def take_turn(report: object) -> None:
        nonlocal peer
        marks.append(time.perf_counter())
        peer, _ = jax.block_until_ready(peer_round(peer))
        marks.append(time.perf_counter())

    config = {
        "total_steps": (ROUNDS + 1) * steps,
        "log_every": steps,
        "num_seeds": seeds,
        "max_devices": 1,
        "env": {"id": "CartPole", "num_envs": envs},
        **USUAL_PPO,
        "eval": {"episodes": 0},
    }
    result = jaxgae.train(config, callbacks=[take_turn], progress=False)
    ours, theirs = np.diff(marks[1:]).reshape(ROUNDS, 2).T
    speeds = " | ".join(f"{seeds * steps / np.median(own):,.0f}" for own in (ours, theirs))
    gain, compiling = median_and_range(ratios(theirs, ours)), result.summary["compile_seconds"]
    return f"| {envs:,} | {seeds:,} | {speeds} | {gain} | {compiling:.1f} |"


def main(small: bool) -> None:
    started, device = time.perf_counter(), jax.devices()[0]
    print(f"{device.device_kind}, JAX {jax.__version__}\n")
    check_known_answers()
    # A sequential scan of a million rows would take an accelerator many seconds a call.
    measure_gae([(128, 64)] if small else [*estimator.SHAPES[:-1], (32_768, 1)])
    usual = CPU_SIZES if device.platform == "cpu" else ACCELERATOR_SIZES
    sizes, round_steps = SMALL_SIZES if small else usual
    print("| environments | seeds | steps a second | plain PPO | ratio (range) | compile, s |")
    print("|---" * 6 + "|")
    for envs, seeds in sizes:
        print(measure_ppo(envs, seeds, round_steps), flush=True)
    print(f"\nThat took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="measure one small size of each")
    main(parser.parse_args().small)
