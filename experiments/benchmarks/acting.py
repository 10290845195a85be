"""One `policy.act` on one observation, beside a bare compiled call whose action is fetched.

The bare call is `jax.jit(policy.act)`, which checks no value and holds the weights as constants.
"""

import argparse
import functools
import statistics

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import jaxgae
from experiments.benchmarks.alternating import median_and_range, ratios, seconds_in_turn

ROUNDS = 21
VECTOR = Box(-1, 1, (16,))
PARTS = Dict(jobs=Box(-1, 1, (8, 4)), machine=Discrete(3), setups=MultiDiscrete([4, 4]))
MASK = {"action_mask": np.arange(8) % 3 > 0}
# The observation's space, the action's, the [network] section and the keywords of `act`.
CASES = {
    "a vector": (VECTOR, Discrete(8), {}, {}),
    "with a mask": (VECTOR, Discrete(8), {}, MASK),
    "sampled, with a mask": (VECTOR, Discrete(8), {}, {**MASK, "explore": True}),
    "a continuous action": (VECTOR, Box(-1, 1, (4,)), {}, {}),
    "a Discrete observation": (Discrete(5), Discrete(8), {}, {}),
    "a Dict observation, with a mask": (PARTS, Discrete(8), {}, MASK),
    "an LSTM, with a mask": (VECTOR, Discrete(8), {"memory": "lstm"}, MASK),
}


class Still:
    """It only lends its spaces to a policy."""

    def __init__(self, observation_space, action_space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.observation = observation_space.sample()

    def reset(self, key):
        return (), jaxgae.TimeStep(observation=self.observation)

    def step(self, key, state, action):
        return self.reset(key)


def measure(observation_space, action_space, network: dict, given: dict) -> dict[str, list[float]]:
    env = Still(observation_space, action_space)
    algorithm = jaxgae.make_algorithm({"network": network}, env=env)
    policy = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))
    given = dict(given)
    act = functools.partial(policy.act, explore=given.pop("explore", False))
    if act.keywords["explore"]:
        given["key"] = jax.random.key(0)
    compiled, memory = jax.jit(act), act(env.observation, **given)[1]

    # Neither returns anything, so the timer has nothing to wait for.
    def ours() -> None:
        act(env.observation, memory, **given)

    def bare() -> None:
        np.asarray(compiled(env.observation, memory, **given)[0])

    # The timer has a cost of its own for each call, which would flatter the ratio.
    def hundred(call) -> None:
        for _ in range(100):
            call()

    calls = {call.__name__: functools.partial(hundred, call) for call in (ours, bare)}
    return {name: [x / 100 for x in own] for name, own in seconds_in_turn(calls, ROUNDS).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--synchronous",
        action="store_true",
        help="turn off JAX's asynchronous dispatch, which on a CPU is most of a bare call",
    )
    jax.config.update("jax_cpu_enable_async_dispatch", not parser.parse_args().synchronous)
    print("| policy | `act`, µs | bare call, µs | ratio (range) |\n" + "|---" * 4 + "|")
    for name, case in CASES.items():
        seconds = measure(*case)
        ours, bare = (1e6 * statistics.median(own) for own in seconds.values())
        ratio = median_and_range(ratios(*seconds.values()), 1)
        print(f"| {name} | {ours:.0f} | {bare:.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
