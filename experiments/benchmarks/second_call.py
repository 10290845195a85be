"""Seconds for a second `train` in one process, with another seed and learning rate.

Each contestant trains CartPole and scores the result, once to compile and then in turns. rejax and
the first of ours have the tuned settings of first_result.py, and the others run for 2,048 steps.
"""

import argparse
import functools
import itertools
import statistics
import sys

from experiments.benchmarks.against_rejax import peer_packages, rejax_ppo
from experiments.benchmarks.alternating import install, median_and_range, ratios
from experiments.benchmarks.first_result import REJAX_TUNED, rejax_greedy
from experiments.benchmarks.turns import in_turn, timed_turns

SHORT = {"total_steps": 2048, "env.id": "CartPole"}


def run_rejax() -> None:
    import jax

    ppo = rejax_ppo(**REJAX_TUNED).replace(eval_callback=rejax_greedy)
    train, end_turn = jax.jit(type(ppo).train), timed_turns()
    for seed in itertools.count():
        changed = ppo.replace(learning_rate=3e-3 + 1e-5 * seed)
        end_turn(jax.block_until_ready(train(changed, jax.random.PRNGKey(seed))))


def run_jaxgae(*sources: object) -> None:
    from jaxgae import Config, train

    end_turn = timed_turns()
    for seed in itertools.count():
        numbers = {"seed": seed, "learner.learning_rate": 5e-3 + 1e-5 * seed}
        end_turn(train(Config.load(*sources, numbers), progress=False))


CONTESTANTS = {
    "rejax": run_rejax,
    "jaxgae": functools.partial(run_jaxgae, "cartpole_quick"),
    "a short run": functools.partial(run_jaxgae, SHORT),
    "on Gymnasium": functools.partial(
        run_jaxgae, SHORT, {"env.id": "gymnasium:CartPole-v1", "eval.episodes": 4}
    ),
    "with a loss of one's own": functools.partial(
        run_jaxgae, SHORT, {"learner.loss": "python:experiments.recipes.surrogate:quadratic_loss"}
    ),
}


def main(options: argparse.Namespace) -> None:
    pythons = dict.fromkeys(options.only or CONTESTANTS, sys.executable)
    if "rejax" in pythons:
        pythons["rejax"] = options.peer_python or install("rejax", peer_packages())
    commands = {name: (x, "-m", __spec__.name, "--contestant", name) for name, x in pythons.items()}
    seconds = in_turn(commands, options.rounds)
    print("| | first call, s | a later one, s | of the first (range) |\n" + "|---" * 4 + "|")
    for name, (first, *later) in seconds.items():
        share = median_and_range([each / first for each in later], 3)
        print(f"| {name} | {first:.2f} | {statistics.median(later):.2f} | {share} |")
    if {"rejax", "jaxgae"} <= seconds.keys():
        later = (seconds[name][1:] for name in ("jaxgae", "rejax"))
        print("\na later call, of rejax's:", median_and_range(ratios(*later)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--peer-python", help="a Python that already has rejax installed")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    given = parser.parse_args()
    CONTESTANTS[given.contestant]() if given.contestant else main(given)
