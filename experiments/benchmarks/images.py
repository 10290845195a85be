"""PPO's speed on MinAtar Breakout with convolutions beside rejax's, in processes that take turns.

The actor and the critic each have three 3x3 convolutions and two layers of 64, and the other
settings are those of `against_rejax`. rejax runs with Flax's convolution, and again with jaxgae's,
which shows how much of the gap that layer makes. A turn is one iteration. It needs gymnax.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

from experiments.benchmarks.against_rejax import peer_packages, rejax_ppo
from experiments.benchmarks.alternating import USUAL_PPO, Options, install, median_and_range, ratios
from experiments.benchmarks.turns import in_turn, timed_turns

GAME = "Breakout-MinAtar"


def run_jaxgae(options: Options) -> None:
    import jaxgae

    rows = options.envs * options.steps
    config = {
        **USUAL_PPO,
        "total_steps": (2 + options.rounds) * rows,
        "log_every": rows,
        "env": {"id": f"gymnax:{GAME}", "num_envs": options.envs},
        "learner": {**USUAL_PPO["learner"], "rollout_steps": options.steps},
        "network": {
            **USUAL_PPO["network"],
            "images": "channels_last",
            "channels": options.channels,
        },
        "eval": {"episodes": 0},
        "max_devices": 1,
    }
    jaxgae.train(config, callbacks=[timed_turns()], progress=False)


def run_rejax(options: Options, with_our_layer: bool) -> None:
    import flax.linen as nn
    import jax
    from rejax import networks

    def flax_convolution(channels: int, stride: int, name: str) -> nn.Module:
        return nn.Conv(channels, (3, 3), stride, name=name)

    convolution: Callable[..., nn.Module] = flax_convolution
    if with_our_layer:
        from jaxgae.models.layers import convolution

    class Torso(networks.MLP):
        @nn.compact
        def __call__(self, x: jax.Array) -> Any:
            for depth, channels in enumerate(options.channels):
                stride = 2 if min(x.shape[1:3]) > 8 else 1
                x = nn.relu(convolution(channels, stride, f"conv_{depth}")(x))
            return super().__call__(x)

    # rejax builds its actor and its critic on whatever has this name.
    networks.MLP = Torso
    sizes = {"num_envs": options.envs, "num_steps": options.steps}
    ppo = rejax_ppo(options.envs * options.steps, env=GAME, **sizes)
    state, iterate = ppo.init_state(jax.random.PRNGKey(0)), jax.jit(ppo.train_iteration)
    # A first state has weakly typed numbers, which would make the second call compile again.
    later = jax.eval_shape(iterate, state)
    state = jax.tree.map(lambda x, like: jax.numpy.asarray(x, like.dtype), state, later)
    end_turn = timed_turns()
    while True:
        end_turn(state := jax.block_until_ready(iterate(state)))


CONTESTANTS = {
    "rejax": functools.partial(run_rejax, with_our_layer=False),
    "rejax with jaxgae's convolution": functools.partial(run_rejax, with_our_layer=True),
    "jaxgae": run_jaxgae,
}


def main(options: Options) -> None:
    peer = options.peer_python or install("rejax", peer_packages())
    pythons = dict.fromkeys(CONTESTANTS, peer) | {"jaxgae": sys.executable}
    arguments = "-m", __spec__.name, *sys.argv[1:], "--contestant"
    seconds = in_turn({name: (x, *arguments, name) for name, x in pythons.items()}, options.rounds)
    print("| | steps a second | times rejax (range) |\n|---|---|---|")
    for name, (_, *own) in seconds.items():
        speed = options.envs * options.steps / statistics.median(own)
        print(f"| {name} | {speed:,.0f} | {median_and_range(ratios(seconds['rejax'][1:], own))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--steps", type=int, default=128, help="in a rollout")
    parser.add_argument("--channels", type=int, nargs="+", default=[16, 32, 32])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peer-python", help="a Python that already has rejax installed")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    given = parser.parse_args()
    (CONTESTANTS[given.contestant] if given.contestant else main)(given)
