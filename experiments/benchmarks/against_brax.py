"""PPO's speed on brax's inverted pendulum beside brax's own PPO, in alternating runs.

Both train separate 256x256 SiLU actors and critics in float32 on 32-step rollouts, with 4 epochs of
4 minibatches. Compiling and evaluation are left out. brax's PPO needs an older JAX and MuJoCo, so
it gets its own virtual environment, which is made on first use.
"""

import functools

from experiments.benchmarks.alternating import Figures, Options, main, train_timed

TASK, BACKEND, HIDDEN = "inverted_pendulum", "positional", (256, 256)
ROLLOUT_STEPS, EPOCHS, MINIBATCHES, STEPS = 32, 4, 4, 2**17
PEER = ["brax==0.14.2", "jax<0.10", "mujoco==3.6.*", "mujoco-mjx==3.6.*"]


def time_jaxgae(options: Options, as_command: bool) -> Figures:
    config = {
        "total_steps": STEPS,
        "log_every": STEPS // 4,
        "env": {"id": f"brax:{TASK}", "num_envs": options.envs, "kwargs": {"backend": BACKEND}},
        "learner": {
            "rollout_steps": ROLLOUT_STEPS,
            "epochs": EPOCHS,
            "minibatches": MINIBATCHES,
            "learning_rate_schedule": "constant",
        },
        "network": {"hidden": HIDDEN, "activation": "silu"},
    }
    result, figures = train_timed(config, as_command)
    return {**figures, "return": result.summary["eval"]["return"][0]}


def time_brax(options: Options) -> Figures:
    import jax
    from brax import envs
    from brax.training.agents.ppo import networks, train

    reports = []
    train.train(
        envs.get_environment(TASK, backend=BACKEND),
        num_timesteps=STEPS,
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
        # One before training, and one after each quarter of it.
        num_evals=5,
        num_eval_envs=1,
        deterministic_eval=True,
        progress_fn=lambda steps, metrics: reports.append(metrics),
    )
    # Like ours, the first quarter is not timed. brax may compile again in the second.
    first, _, *later = (STEPS / 4 / report["training/sps"] for report in reports[1:])
    return {
        "speed": STEPS / 2 / sum(later),
        "compile": first - later[-1],
        "return": float(reports[-1]["eval/episode_reward"]),
        "accelerated": jax.default_backend() != "cpu",
    }


if __name__ == "__main__":
    contestants = {
        "brax": time_brax,
        "jaxgae as a library": functools.partial(time_jaxgae, as_command=False),
        "jaxgae as the command": functools.partial(time_jaxgae, as_command=True),
    }
    main(__spec__.name, __doc__, contestants, lambda: PEER)
