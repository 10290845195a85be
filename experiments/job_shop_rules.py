"""Tune the constants of the job shop's ATCS rules, one at a time, on episodes 100 and above."""

import functools
from unittest import mock

import numpy as np

from experiments import job_shop

GRID = {
    "LEAD": (1.0, 2.0, 3.0, 4.0),
    "SLACK_SCALE": (6.0, 8.0, 11.0),
    "SET_UP_SCALE": (0.35, 0.5, 0.7, 1.0),
    "SPARE_SLACK": (4.0, 6.0, 8.0, 10.0),
    "FULL_BATCH": (2, 3, 4),
}


@functools.cache
def cost(rule: str, episodes: int, **constants: float) -> float:
    env, total = job_shop.make_env(), 0.0
    with mock.patch.multiple(job_shop, **constants):
        for seed in range(100, 100 + episodes):
            (observation, info), done = env.reset(seed=seed), [False]
            while not any(done):
                action = job_shop.RULES[rule](observation, info["action_mask"])
                observation, reward, *done, info = env.step(action)
                total -= reward
    return total / episodes


def tune(rule: str = "patient atcs", episodes: int = 48) -> dict[str, float]:
    """Start from the constants in use, and keep each change that lowers the cost."""
    best = {name: getattr(job_shop, name) for name in GRID}
    for name, values in GRID.items():
        costs = [cost(rule, episodes, **best | {name: value}) for value in values]
        best[name] = values[np.argmin(costs)]
        print(name, dict(zip(values, np.round(costs).tolist(), strict=True)), flush=True)
    return best


if __name__ == "__main__":
    print(tune())
