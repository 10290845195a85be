"""PPO's speed on Gymnasium's CartPole beside Stable-Baselines3's, in alternating runs.

    python -m experiments.benchmarks.against_stable_baselines [--envs 4] [--rounds 5]

Both step the environments in one process, and train separate 64x64 tanh actors and critics on
128-step rollouts, with 4 epochs of 4 minibatches.
"""

import time

from experiments.benchmarks.alternating import Figures, main


def total_steps(num_envs: int) -> int:
    return max(2**15, 2**11 * num_envs)


def time_stable_baselines(num_envs: int) -> Figures:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env("CartPole-v1", num_envs, seed=0)
    ppo = PPO("MlpPolicy", envs, 2.5e-4, 128, 32 * num_envs, 4, ent_coef=0.01, seed=0, device="cpu")
    started = time.perf_counter()
    ppo.learn(total_steps(num_envs))
    return {"speed": ppo.num_timesteps / (time.perf_counter() - started), "compile": 0}


def time_jaxgae(num_envs: int) -> Figures:
    import jaxgae

    env = {"id": "gymnasium:CartPole-v1", "num_envs": num_envs}
    config = {"total_steps": total_steps(num_envs), "env": env, "eval": {"episodes": 1}}
    summary = jaxgae.train(config, progress=False).summary
    return {"speed": summary["steps_per_second"], "compile": summary["compile_seconds"]}


if __name__ == "__main__":
    contestants = {"Stable-Baselines3": time_stable_baselines, "jaxgae": time_jaxgae}
    main(__spec__.name, __doc__, contestants, lambda: ["stable-baselines3"])
