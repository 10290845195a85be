"""PPO's speed on CartPole beside rejax's, in alternating runs.

Both train separate 64x64 tanh actors and critics in float32 on 128-step rollouts, with 4 epochs of
4 minibatches and a constant learning rate. Each run is a new process without a compilation cache.
The return is that of sampled actions, after the timing. rejax needs an older gymnax, so it gets its
own virtual environment, which is made on first use.
"""

import functools
import math
import os
import sys
import time
from typing import Any

from experiments.benchmarks.alternating import (
    USUAL_PPO,
    Figures,
    Options,
    last_line,
    main,
    train_timed,
)

# As the command counts them.
CORES = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 8)


def steps_per_seed(options: Options) -> int:
    return max(2**19 if options.seeds == 1 else 2**17, 2**13 * options.envs)


def time_jaxgae(options: Options, as_command: bool) -> Figures:
    import jaxgae

    config = {
        "total_steps": steps_per_seed(options),
        "num_seeds": options.seeds,
        "env": {"id": "CartPole", "num_envs": options.envs},
        **USUAL_PPO,
        # Like the peer, one seed gets one accelerator.
        "max_devices": 1 if options.seeds == 1 and not as_command else None,
    }
    result, figures = train_timed(config, as_command)
    score = jaxgae.evaluate(result.policy(), "cartpole", explore=True)
    return {**figures, "return": score.mean_return}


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


def time_rejax(options: Options) -> Figures:
    import jax

    several = options.seeds > 1
    jax.config.update("jax_num_cpu_devices", CORES if several else 1)
    ppo = rejax_ppo(steps_per_seed(options), num_envs=options.envs)
    train, keys = ppo.replace(eval_callback=lambda *_: 0).train, jax.random.PRNGKey(0)
    if several:
        devices = math.gcd(options.seeds, jax.local_device_count())
        keys = jax.random.split(keys, options.seeds).reshape(devices, -1, 2)
    started = time.perf_counter()
    program = (jax.pmap(jax.vmap(train)) if several else jax.jit(train)).lower(keys).compile()
    compiled = time.perf_counter()
    state, _ = jax.block_until_ready(program(keys))
    speed = options.seeds * steps_per_seed(options) / (time.perf_counter() - compiled)
    state = jax.tree.map(lambda x: jax.device_get(x)[0, 0], state) if several else state
    _, returns = jax.jit(lambda state: ppo.eval_callback(ppo, state, state.rng))(state)
    return {
        "speed": speed,
        "compile": compiled - started,
        "return": float(returns.mean()),
        "accelerated": jax.default_backend() != "cpu",
    }


def peer_packages() -> list[str]:
    # In a child, as a process that has looked for its accelerator holds most of its memory.
    backend, version = last_line(
        sys.executable, "-c", "import jax; print(jax.default_backend(), jax.__version__)"
    ).split()
    accelerator = {"gpu": "[cuda13]", "tpu": "[tpu]"}.get(backend, "")
    return ["rejax==0.1.3", "gymnax<1", f"jax{accelerator}=={version}"]


if __name__ == "__main__":
    contestants = {
        "rejax": time_rejax,
        "jaxgae as a library": functools.partial(time_jaxgae, as_command=False),
        "jaxgae as the command": functools.partial(time_jaxgae, as_command=True),
    }
    main(__spec__.name, __doc__, contestants, peer_packages, takes_seeds=True)
