"""PPO's speed on Gymnasium environments beside Stable-Baselines3's and sb3-contrib's.

    python -m experiments.benchmarks.against_stable_baselines [--envs 16] [--cases masks lstm]

Both step the same version of Gymnasium in one process, and train separate 64x64 tanh actors and
critics on the CPU, on 128-step rollouts with 4 epochs of 4 minibatches. The cases are `PPO` on
CartPole, `MaskablePPO` on Taxi with its masks, and `RecurrentPPO` on CartPole with an LSTM of 64
for each of actor and critic. Each contestant starts once and has an untimed first turn at each
case, and then they take turns. The peer gets its own virtual environment, made on first use.
"""

import argparse
import functools
import statistics
import sys
from importlib.metadata import version
from typing import Any

import gymnasium

from experiments.benchmarks import turns
from experiments.benchmarks.alternating import USUAL_PPO, Options, install, median_and_range, ratios

TAXI, MEMORY = max(name for name in gymnasium.registry if name.startswith("Taxi")), 64
# The environment and the peer's algorithm.
CASES = {
    "plain": ("CartPole-v1", "PPO"),
    "masks": (TAXI, "MaskablePPO"),
    "lstm": ("CartPole-v1", "RecurrentPPO"),
}


class MaskByMethod(gymnasium.Wrapper):
    """The peer asks for the mask that Taxi has already put into `info`."""

    def reset(self, **keywords: Any) -> tuple:
        *outcome, self.info = self.env.reset(**keywords)
        return *outcome, self.info

    def step(self, action: int) -> tuple:
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info

    def action_masks(self) -> Any:
        return self.info["action_mask"]


def steps_a_turn(options: Options) -> int:
    batch = 128 * options.envs
    return batch * max(options.steps // batch, 1)


def run_peer(options: Options, case: str) -> None:
    from sb3_contrib import MaskablePPO, RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    recurrent = functools.partial(
        RecurrentPPO, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": MEMORY}
    )
    make = {
        "plain": functools.partial(PPO, "MlpPolicy"),
        "masks": functools.partial(MaskablePPO, "MlpPolicy"),
        "lstm": recurrent,
    }[case]
    wrapper = MaskByMethod if case == "masks" else None
    make_env = functools.partial(gymnasium.make, CASES[case][0], disable_env_checker=True)
    envs = make_vec_env(make_env, options.envs, seed=0, wrapper_class=wrapper)
    ppo = make(envs, 2.5e-4, 128, 32 * options.envs, 4, ent_coef=0.01, seed=0, device="cpu")
    end_turn = turns.timed_turns()
    for _ in range(1 + options.rounds):
        end_turn(ppo.learn(steps_a_turn(options), reset_num_timesteps=False))


def run_jaxgae(options: Options, case: str) -> None:
    import jax

    import jaxgae

    jax.config.update("jax_platforms", "cpu")
    memory = {"memory": "lstm", "memory_size": MEMORY} if case == "lstm" else {}
    config = {
        "total_steps": (1 + options.rounds) * steps_a_turn(options),
        "log_every": steps_a_turn(options),
        "env": {"id": f"gymnasium:{CASES[case][0]}", "num_envs": options.envs},
        "eval": {"episodes": 0},
        **USUAL_PPO,
        "network": USUAL_PPO["network"] | memory,
    }
    jaxgae.train(config, callbacks=[turns.timed_turns()], progress=False)


CONTESTANTS = {"peer": run_peer, "jaxgae": run_jaxgae}


def main(options: Options) -> None:
    packages = ["sb3-contrib", f"gymnasium=={version('gymnasium')}"]
    pythons = {"peer": options.peer_python or install("sb3", packages), "jaxgae": sys.executable}
    arguments, each = ("-m", __spec__.name, *sys.argv[1:], "--contestant"), 1 + options.rounds
    commands = {name: (python, *arguments, name) for name, python in pythons.items()}
    seconds = turns.in_turn(commands, each * len(options.cases) - 1)
    print("| environment | peer | its steps a second | jaxgae's | times the peer (range) |")
    print("|---" * 5 + "|")
    for index, case in enumerate(options.cases):
        both = [own[index * each + 1 :][: options.rounds] for own in seconds.values()]
        speeds = (f"{steps_a_turn(options) / statistics.median(own):,.0f}" for own in both)
        print(f"| {' | '.join((*CASES[case], *speeds, median_and_range(ratios(*both))))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--envs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=4096, help="in a turn, or else one rollout")
    parser.add_argument("--peer-python", help="a Python that already has sb3-contrib installed")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contestant:
        for chosen in given.cases:
            CONTESTANTS[given.contestant](given, chosen)
    else:
        main(given)
