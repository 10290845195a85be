"""PPO's speed on brax's inverted pendulum beside brax's own PPO.

Both train separate 256x256 SiLU actors and critics in float32 on 32-step rollouts, with 4 epochs of
4 minibatches. Compiling and evaluation are left out. As compiling takes a minute, each contestant
is one process, and a round is a turn of each at 32,768 steps. brax's PPO needs an older JAX and
MuJoCo, so it gets its own virtual environment, which is made on first use.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time

from experiments.benchmarks.alternating import USUAL_PPO, Options, install, median_and_range, ratios
from experiments.benchmarks.turns import hand_over, started, turn

TASK, BACKEND, HIDDEN = "inverted_pendulum", "positional", (256, 256)
ROLLOUT_STEPS, EPOCHS, MINIBATCHES, STEPS = 32, 4, 4, 2**15
PEER = ["brax==0.14.2", "jax<0.10", "mujoco==3.6.*", "mujoco-mjx==3.6.*"]
# brax may compile again in its second turn.
_UNTIMED = 2


def run_jaxgae(options: Options, as_command: bool) -> float:
    import jaxgae
    from jaxgae.cli import process

    if as_command:
        process.tune_cpu_backend()
    marks = [0.0]

    def take_turns(report: object) -> None:
        hand_over(STEPS / (time.perf_counter() - marks[-1]))
        marks.append(time.perf_counter())

    config = {
        "total_steps": (_UNTIMED + options.rounds) * STEPS,
        "log_every": STEPS,
        "env": {"id": f"brax:{TASK}", "num_envs": options.envs, "kwargs": {"backend": BACKEND}},
        "time": USUAL_PPO["time"],
        "learner": {
            **USUAL_PPO["learner"],
            "rollout_steps": ROLLOUT_STEPS,
            "epochs": EPOCHS,
            "minibatches": MINIBATCHES,
        },
        "network": {"hidden": HIDDEN, "activation": "silu", "compress": False},
        "eval": {"episodes": 1},
    }
    return jaxgae.train(config, callbacks=[take_turns], progress=False).summary["eval"]["return"][0]


def run_brax(options: Options) -> float:
    from brax import envs
    from brax.training.agents.ppo import networks, train

    returns = []

    def take_turns(steps: int, metrics: dict[str, float]) -> None:
        returns.append(metrics["eval/episode_reward"])
        if steps:
            hand_over(metrics["training/sps"])

    train.train(
        envs.get_environment(TASK, backend=BACKEND),
        num_timesteps=(_UNTIMED + options.rounds) * STEPS,
        episode_length=1000,
        num_envs=options.envs,
        unroll_length=ROLLOUT_STEPS,
        batch_size=options.envs // MINIBATCHES,
        num_minibatches=MINIBATCHES,
        num_updates_per_batch=EPOCHS,
        learning_rate=2.5e-4,
        discounting=0.99,
        normalize_observations=True,
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=HIDDEN,
            value_hidden_layer_sizes=HIDDEN,
        ),
        # One before training, and one after each turn.
        num_evals=1 + _UNTIMED + options.rounds,
        num_eval_envs=1,
        deterministic_eval=True,
        progress_fn=take_turns,
    )
    return returns[-1]


CONTESTANTS = {
    "brax": run_brax,
    "jaxgae as a library": functools.partial(run_jaxgae, as_command=False),
    "jaxgae as the command": functools.partial(run_jaxgae, as_command=True),
}


def main(peer_python: str, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        processes = {}
        for name in CONTESTANTS:
            python = peer_python if name == "brax" else sys.executable
            command = python, "-m", __spec__.name, *sys.argv[1:], "--contestant", name
            processes[name] = stack.enter_context(started(*command))
        turns = [list(map(turn, processes.values())) for _ in range(_UNTIMED - 1 + rounds)]
        speeds = list(zip(*turns[-rounds:], strict=True))
        print("| | steps a second | times brax (range) | return |\n|---|---|---|---|")
        for (name, process), own in zip(processes.items(), speeds, strict=True):
            speedups = median_and_range(ratios(own, speeds[0]))
            print(f"| {name} | {statistics.median(own):,.0f} | {speedups} | {turn(process):.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--peer-python", help="a Python that already has the peer installed")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        print("figure", CONTESTANTS[options.contestant](options))
    else:
        main(options.peer_python or install("brax", PEER), options.rounds)
