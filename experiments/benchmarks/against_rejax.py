"""PPO's speed on CartPole beside rejax's, in alternating runs.

    python -m experiments.benchmarks.against_rejax [--envs 64] [--rounds 5] [--peer-python PATH]

Both train separate 64x64 tanh actors and critics in float32 on 128-step rollouts, with 4 epochs of
4 minibatches. Each run is a new process without a compilation cache. rejax needs an older gymnax,
so it gets its own virtual environment, which is made on first use.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

STEPS = 2**19
PEER_VENV = Path(".venv-peers")


def time_jaxgae(num_envs: int, devices: int) -> dict[str, float]:
    import jax

    import jaxgae

    jax.config.update("jax_num_cpu_devices", devices)
    overrides = f"env.num_envs={num_envs}", f"total_steps={STEPS}", "log_every=65536"
    summary = jaxgae.train(jaxgae.Config.load("cartpole", *overrides), progress=False).summary
    return {
        "speed": summary["steps_per_second"],
        "compile": summary["compile_seconds"],
        "return": summary["eval"]["return"][0],
    }


def time_rejax(num_envs: int) -> dict[str, float]:
    import jax
    import rejax

    ppo = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=STEPS,
        eval_freq=STEPS,
        skip_initial_evaluation=True,
        num_envs=num_envs,
        num_steps=128,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=2.5e-4,
        max_grad_norm=0.5,
        normalize_observations=True,
        normalize_rewards=True,
    )
    # Evaluation is outside the timing on both sides.
    train = jax.jit(ppo.replace(eval_callback=lambda *_: 0).train)
    key, started = jax.random.PRNGKey(0), time.perf_counter()
    program = train.lower(key).compile()
    compiled = time.perf_counter()
    state, _ = jax.block_until_ready(program(key))
    speed = STEPS / (time.perf_counter() - compiled)
    _, returns = ppo.eval_callback(ppo, state, key)
    return {"speed": speed, "compile": compiled - started, "return": float(returns.mean())}


def peer_python() -> str:
    import jax

    python = PEER_VENV / "bin" / "python"
    if not python.exists():
        venv.create(PEER_VENV, with_pip=True)
    accelerator = {"gpu": "[cuda13]", "tpu": "[tpu]"}.get(jax.default_backend(), "")
    packages = "rejax==0.1.3", "gymnax<1", f"jax{accelerator}=={jax.__version__}"
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return str(python)


def compare(num_envs: int, rounds: int, peer: str) -> None:
    workers = {
        "rejax": (peer, "0"),
        "jaxgae, 1 device": (sys.executable, "1"),
        "jaxgae, 2 CPU devices": (sys.executable, "2"),
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in workers}
    for _ in range(rounds):
        for name, (python, devices) in workers.items():
            command = [python, __file__, "--envs", str(num_envs), "--worker", devices]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            runs[name].append(json.loads(output.splitlines()[-1]))
            print(name, runs[name][-1], file=sys.stderr)
    print("| | steps/s | times rejax (range) | compile, s | return |\n|---|---|---|---|---|")
    for name, own in runs.items():
        ratios = [
            run["speed"] / peer["speed"] for run, peer in zip(own, runs["rejax"], strict=True)
        ]
        median = {key: statistics.median(run[key] for run in own) for key in own[0]}
        print(
            f"| {name} | {median['speed']:,.0f} | {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) | {median['compile']:.1f} "
            f"| {median['return']:.0f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-python", help="a Python that already has rejax")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker is None:
        compare(options.envs, options.rounds, options.peer_python or peer_python())
    elif options.worker:
        print(json.dumps(time_jaxgae(options.envs, options.worker)))
    else:
        print(json.dumps(time_rejax(options.envs)))
