"""PPO's speed on Gymnasium's CartPole beside Stable-Baselines3's, in alternating runs.

    python -m experiments.benchmarks.against_stable_baselines [--envs 4] [--rounds 15]

Both run on the CPU in one process, and train separate 64x64 tanh actors and critics on 128-step
rollouts, with 4 epochs of 4 minibatches, on the same version of Gymnasium. Each is timed from the
end of its first iteration. The return is of the last 100 episodes of training.
"""

import functools
import time
from importlib.metadata import version

from experiments.benchmarks.alternating import USUAL_PPO, Figures, Options, main, train_timed


def total_steps(num_envs: int) -> int:
    return max(2**15, 2**11 * num_envs)


def time_stable_baselines(options: Options) -> Figures:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    num_envs = options.envs
    envs = make_vec_env("CartPole-v1", num_envs, seed=0)
    ppo = PPO("MlpPolicy", envs, 2.5e-4, 128, 32 * num_envs, 4, ent_coef=0.01, seed=0, device="cpu")
    ppo.learn(1)
    first, started = ppo.num_timesteps, time.perf_counter()
    ppo.learn(total_steps(num_envs) - first, reset_num_timesteps=False)
    speed = (ppo.num_timesteps - first) / (time.perf_counter() - started)
    returns = [episode["r"] for episode in ppo.ep_info_buffer]
    return {
        "speed": speed,
        "compile": 0,
        "accelerated": False,
        "return": float(sum(returns) / len(returns)),
    }


def time_jaxgae(options: Options, as_command: bool) -> Figures:
    import jax

    jax.config.update("jax_platforms", "cpu")
    config = {
        "total_steps": total_steps(options.envs),
        "env": {"id": "gymnasium:CartPole-v1", "num_envs": options.envs},
        **USUAL_PPO,
    }
    result, figures = train_timed(config, as_command)
    returns = [row["return"] for row in result.metrics for _ in range(row["episodes"])][-100:]
    return {**figures, "return": sum(returns) / len(returns)}


if __name__ == "__main__":
    contestants = {
        "Stable-Baselines3": time_stable_baselines,
        "jaxgae as a library": functools.partial(time_jaxgae, as_command=False),
        "jaxgae as the command": functools.partial(time_jaxgae, as_command=True),
    }
    packages = ["stable-baselines3", f"gymnasium=={version('gymnasium')}"]
    main(__spec__.name, __doc__, contestants, lambda: packages)
