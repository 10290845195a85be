"""PPO's speed on CartPole beside rejax's, in processes that take turns.

Both train separate 64x64 tanh actors and critics in float32 on 128-step rollouts, with 4 epochs of
4 minibatches and a constant learning rate. rejax needs an older gymnax, so it gets its own virtual
environment, which is made on first use.
"""

import argparse
import functools
import math
import os
import statistics
import sys
from typing import Any

from experiments.benchmarks.alternating import (
    USUAL_PPO,
    Options,
    install,
    last_line,
    median_and_range,
    ratios,
)
from experiments.benchmarks.turns import in_turn, timed_turns

# As the command counts them.
CORES = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 8)


def steps_a_turn(options: Options) -> int:
    """Of each seed."""
    batch = 128 * options.envs
    return batch * max(2**17 // (batch * options.seeds), 16)


def run_jaxgae(options: Options, as_command: bool) -> None:
    import jaxgae
    from jaxgae.cli import process

    if as_command:
        process.tune_cpu_backend()
    config = {
        "total_steps": (2 + options.rounds) * steps_a_turn(options),
        "log_every": steps_a_turn(options),
        "num_seeds": options.seeds,
        "env": {"id": "CartPole", "num_envs": options.envs},
        "eval": {"episodes": 0},
        **USUAL_PPO,
        # Like the peer, one seed gets one accelerator.
        "max_devices": 1 if options.seeds == 1 and not as_command else None,
    }
    jaxgae.train(config, callbacks=[timed_turns()], progress=False)


def rejax_ppo(steps: int, **settings: Any) -> Any:
    import rejax

    shared = {
        "env": "CartPole-v1",
        "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        "total_timesteps": steps,
        "eval_freq": steps,
        "skip_initial_evaluation": True,
        "num_steps": 128,
        "num_epochs": 4,
        "num_minibatches": 4,
        "learning_rate": 2.5e-4,
        "max_grad_norm": 0.5,
        "normalize_observations": True,
        "normalize_rewards": True,
    }
    return rejax.PPO.create(**(shared | settings))


def run_rejax(options: Options) -> None:
    """Several seeds run under pmap and vmap, with spare ones where the devices need those."""
    import jax

    several = options.seeds > 1
    jax.config.update("jax_num_cpu_devices", CORES if several else 1)
    ppo = rejax_ppo(steps_a_turn(options), num_envs=options.envs)
    train, keys = ppo.replace(eval_callback=lambda *_: 0).train, jax.random.PRNGKey(0)
    if several:
        devices = min(options.seeds, jax.local_device_count())
        keys = jax.random.split(keys, (devices, math.ceil(options.seeds / devices)))
    program, end_turn = jax.pmap(jax.vmap(train)) if several else jax.jit(train), timed_turns()
    while True:
        end_turn(jax.block_until_ready(program(keys)))


def peer_packages() -> list[str]:
    # In a child, as a process that has looked for its accelerator holds most of its memory.
    backend, version = last_line(
        sys.executable, "-c", "import jax; print(jax.default_backend(), jax.__version__)"
    ).split()
    accelerator = {"gpu": "[cuda13]", "tpu": "[tpu]"}.get(backend, "")
    # The same ml-dtypes as ours, since the one that we pass over would slow the peer's launch.
    return ["rejax==0.1.3", "gymnax<1", f"jax{accelerator}=={version}", "ml-dtypes!=0.7.0"]


CONTESTANTS = {
    "rejax": run_rejax,
    "library": functools.partial(run_jaxgae, as_command=False),
    "command": functools.partial(run_jaxgae, as_command=True),
}


def main(options: Options) -> None:
    pythons = dict.fromkeys(CONTESTANTS, sys.executable)
    pythons["rejax"] = options.peer_python or install("rejax", peer_packages())
    arguments = "-m", __spec__.name, *sys.argv[1:], "--contestant"
    seconds = in_turn({name: (x, *arguments, name) for name, x in pythons.items()}, options.rounds)
    print("| | steps a second | times rejax (range) |\n|---|---|---|")
    for name, (_, *own) in seconds.items():
        speed = options.seeds * steps_a_turn(options) / statistics.median(own)
        print(f"| {name} | {speed:,.0f} | {median_and_range(ratios(seconds['rejax'][1:], own))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--peer-python", help="a Python that already has rejax installed")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    given = parser.parse_args()
    (CONTESTANTS[given.contestant] if given.contestant else main)(given)
