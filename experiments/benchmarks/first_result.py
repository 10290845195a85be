"""Seconds from launching a process to an evaluated CartPole policy, with a warm compilation cache.

jaxgae uses configs/cartpole_quick.toml. As the command it also writes a checkpoint and a plot.
Both score the greedy policy on 128 episodes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from experiments.benchmarks.against_rejax import peer_packages, rejax_ppo
from experiments.benchmarks.alternating import install, last_line, median_and_range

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


SCRIPTS = {"rejax": rejax_return, "jaxgae as a library": jaxgae_return}


def main(peer_python: str, seeds: int) -> None:
    pythons = {"rejax": peer_python}
    pythons |= dict.fromkeys(("jaxgae as a library", "jaxgae as the command"), sys.executable)
    with tempfile.TemporaryDirectory() as scratch:
        rounds = [
            {name: launch(name, python, seed, scratch) for name, python in pythons.items()}
            for seed in (0, *range(seeds))
        ]
    print(f"| | cold, s | warm, s (range) | seeds that reach {TARGET} |\n|---|---|---|---|")
    for name in pythons:
        seconds, scores = zip(*(each[name] for each in rounds[1:]), strict=True)
        reached = f"{sum(score >= TARGET for score in scores)} of {seeds}"
        print(f"| {name} | {rounds[0][name][0]:.1f} | {median_and_range(seconds, 1)} | {reached} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-python", help="a Python that already has rejax installed")
    parser.add_argument("--script", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.script is None:
        main(options.peer_python or install("rejax", peer_packages()), options.seeds)
    else:
        print(SCRIPTS[options.script[0]](int(options.script[1])))
