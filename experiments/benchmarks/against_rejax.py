"""PPO's speed on CartPole beside rejax's, in alternating runs.

    python -m experiments.benchmarks.against_rejax [--envs 64] [--rounds 5] [--peer-python PATH]

Both train separate 64x64 tanh actors and critics in float32 on 128-step rollouts, with 4 epochs of
4 minibatches. Each run is a new process without a compilation cache. rejax needs an older gymnax,
so it gets its own virtual environment, which is made on first use.
"""

import functools
import time

from experiments.benchmarks.alternating import Figures, main

STEPS = 2**19


def time_jaxgae(num_envs: int, devices: int) -> Figures:
    import jax

    import jaxgae

    jax.config.update("jax_num_cpu_devices", devices)
    overrides = f"env.num_envs={num_envs}", f"total_steps={STEPS}", "eval.episodes=1"
    summary = jaxgae.train(jaxgae.Config.load("cartpole", *overrides), progress=False).summary
    return {"speed": summary["steps_per_second"], "compile": summary["compile_seconds"]}


def time_rejax(num_envs: int) -> Figures:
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
    jax.block_until_ready(program(key))
    return {"speed": STEPS / (time.perf_counter() - compiled), "compile": compiled - started}


def peer_packages() -> list[str]:
    import jax

    accelerator = {"gpu": "[cuda13]", "tpu": "[tpu]"}.get(jax.default_backend(), "")
    return ["rejax==0.1.3", "gymnax<1", f"jax{accelerator}=={jax.__version__}"]


if __name__ == "__main__":
    contestants = {
        "rejax": time_rejax,
        "jaxgae, 1 CPU device": functools.partial(time_jaxgae, devices=1),
        "jaxgae, 2 CPU devices": functools.partial(time_jaxgae, devices=2),
    }
    main(__spec__.name, __doc__, contestants, peer_packages)
