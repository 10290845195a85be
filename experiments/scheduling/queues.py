"""Queueing networks beside per-step PPO, the standard rules, published figures and exact optima.

Arguments choose among the configs. Those with "=" override their settings.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxgae
from experiments.common import PER_STEP, UNSCORED, print_table, run_all, with_interval
from experiments.scheduling.reentrant import best_priority, costs
from jaxgae import exact
from jaxgae.envs import QueueingNetwork

SEEDS = range(3)
LINES = [f"reentrant_{stations}" for stations in range(2, 8)]
SIMULATION = {"runs": 128, "warmup": 20_000, "steps": 80_000}
# The most jobs that the solver tabulates. It turns further arrivals away.
SOLVED = {"criss_cross_heavy": 153, "n_model": 315}
# The solver scores a policy for these in seconds, but is slow to find the best one.
PUBLISHED_OPTIMA = {"criss_cross_heavy": 15.228}
# One stands for all: in an open network, no action changes how often decisions come.
ALSO_PER_STEP = ("reentrant_2",)

Rule = Callable[[jax.Array, jax.Array], jax.Array]


def as_rule(policy: Any) -> Rule:
    return lambda queues, mask: policy.act(queues, action_mask=mask)[0]


def simulated(env: QueueingNetwork, learned: dict[str, list]) -> list[tuple]:
    """A learner's interval is over its seeds, and any other over the runs."""
    cost, order = functools.partial(costs, env, **SIMULATION), best_priority(env)
    rows = []
    for label, policies in learned.items():
        each = [cost(as_rule(policy)) for policy in policies]
        seeds = ", ".join(with_interval(own, 2) for own in each)
        rows.append((label, with_interval(np.mean(each, 1), 2), seeds))
    rules = {name: env.rules()[name] for name in ("c_mu", "max_pressure")}
    rules[f"priority {order}"] = env.priority(order)
    return rows + [(label, with_interval(cost(rule), 2), "") for label, rule in rules.items()]


def solved(name: str, env: QueueingNetwork, learned: dict[str, list]) -> list[tuple]:
    env = env.replace(max_tabulated_jobs=SOLVED[name])
    tables, queues, sizes = env.tables(), env.table_observations(), env.action_space.nvec
    pairs = zip(sizes, env.table_actions().T, strict=True)
    masks = tables.allowed.T @ np.hstack([np.eye(n, dtype=bool)[own] for n, own in pairs])

    def cost(actions: jax.Array) -> float:
        indices = np.ravel_multi_index(tuple(np.asarray(actions).T), sizes)
        return -exact.evaluate(tables, indices, objective="average").reward_rate

    optimum = PUBLISHED_OPTIMA.get(name) or -exact.solve(tables, objective="average").reward_rate
    rows = [("optimum", f"{optimum:.3f}", "")]
    for label, policies in learned.items():
        each = [cost(as_rule(policy)(queues, masks)) for policy in policies]
        rows.append((label, with_interval(each, 3), ", ".join(f"{x:.3f}" for x in each)))
    for label, rule in env.rules().items():
        rows.append((label, f"{cost(jax.vmap(rule)(queues, masks)):.3f}", ""))
    return rows


def main(arguments: list[str]) -> None:
    overrides = [text for text in arguments if "=" in text]
    for name in [text for text in arguments if "=" not in text] or [*LINES, *SOLVED]:
        learners = {"jaxgae": ()} | ({"per-step": (PER_STEP,)} if name in ALSO_PER_STEP else {})
        configs = {
            (label, seed): jaxgae.Config.load(name, *own, *overrides, UNSCORED, f"seed={seed}")
            for label, own in learners.items()
            for seed in SEEDS
        }
        runs, env = run_all(configs), QueueingNetwork(**configs["jaxgae", 0].env.kwargs)
        learned = {label: [runs[label, seed].policies()[0] for seed in SEEDS] for label in learners}
        rows = solved(name, env, learned) if name in SOLVED else simulated(env, learned)
        print_table((name, "cost", "each seed"), rows)


if __name__ == "__main__":
    main(sys.argv[1:])
