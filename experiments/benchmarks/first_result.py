"""Seconds from launching a process to an evaluated CartPole policy, cold and then warm.

jaxgae uses configs/cartpole_quick.toml. As the command it also writes a checkpoint and a plot.
Both score the greedy policy on 128 episodes. Each round has an empty compilation cache, which a
first launch fills for a second one with another seed.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from experiments.benchmarks.against_rejax import peer_packages, rejax_ppo
from experiments.benchmarks.alternating import install, last_line, median_and_range, ratios

TARGET = 475
REJAX_TUNED = {"steps": 65_536, "num_envs": 32, "num_steps": 64, "learning_rate": 3e-3}


def rejax_greedy(ppo: Any, state: Any, key: Any) -> Any:
    from rejax.evaluate import evaluate

    def act(observation: Any, _: Any) -> Any:
        normalized = ppo.normalize_obs(state.obs_rms_state, observation)[None]
        return ppo.actor.apply(state.actor_ts.params, normalized, method="_action_dist").mode()[0]

    return evaluate(act, key, ppo.env, ppo.env_params, 128, 500)


def rejax_return(seed: int) -> float:
    import jax

    ppo = rejax_ppo(**REJAX_TUNED).replace(eval_callback=rejax_greedy)
    _, (_, returns) = jax.jit(ppo.train)(jax.random.PRNGKey(seed))
    return float(returns.mean())


def jaxgae_return(seed: int) -> float:
    import jaxgae

    config = jaxgae.Config.load("cartpole_quick", f"seed={seed}")
    return jaxgae.train(config, progress=False).summary["eval"]["return"][0]


def launch(name: str, python: str, seed: int, scratch: str) -> tuple[float, float]:
    """Return the seconds and the return."""
    variables = {
        **os.environ,
        "JAX_COMPILATION_CACHE_DIR": str(Path(scratch, name)),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    out, started = Path(tempfile.mkdtemp(dir=scratch)), time.perf_counter()
    if name in SCRIPTS:
        score = float(
            last_line(python, "-m", __spec__.name, "--script", name, str(seed), env=variables)
        )
    else:
        command = "-m", "jaxgae", "train", "cartpole_quick", f"seed={seed}", "--out", str(out)
        last_line(python, *command, env=variables, stderr=subprocess.DEVNULL)
        score = json.loads((out / "summary.json").read_text())["eval"]["return"][0]
    return time.perf_counter() - started, score


SCRIPTS = {"rejax": rejax_return, "library": jaxgae_return}


def main(peer_python: str, rounds: int) -> None:
    pythons = {"rejax": peer_python, "library": sys.executable, "command": sys.executable}
    launches: dict[str, list[tuple[float, float]]] = {name: [] for name in pythons}
    for first in range(0, 2 * rounds, 2):
        with tempfile.TemporaryDirectory() as scratch:
            for seed, (name, python) in itertools.product((first, first + 1), pythons.items()):
                launches[name].append(launch(name, python, seed, scratch))
                print(name, launches[name][-1], file=sys.stderr)
    print(f"| | cold, s | of rejax's | warm, s | of rejax's | seeds that reach {TARGET} |")
    print("|---" * 6 + "|")
    peer = [seconds for seconds, _ in launches["rejax"]]
    for name, own in launches.items():
        seconds, scores = zip(*own, strict=True)
        cells = [name]
        for turns in (slice(0, None, 2), slice(1, None, 2)):
            share = median_and_range(ratios(seconds[turns], peer[turns]))
            cells += f"{statistics.median(seconds[turns]):.1f}", share
        print("|", " | ".join(cells), f"| {sum(x >= TARGET for x in scores)} of {len(scores)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer-python", help="a Python that already has rejax installed")
    parser.add_argument("--script", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.script is None:
        main(options.peer_python or install("rejax", peer_packages()), options.rounds)
    else:
        print(SCRIPTS[options.script[0]](int(options.script[1])))
