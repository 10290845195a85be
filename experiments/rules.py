"""Tune the rules that the results compare with. Arguments choose among the problems."""

import itertools
import sys
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

import jaxgae
from experiments import ambulance, inventory, job_shop
from experiments.common import print_table
from experiments.panel import five_queues
from experiments.panel.production import Production, maintain_after
from jaxgae import envs, exact

ATCS = {"slack_scale": (1.0, 100.0, "log"), "set_up_scale": (0.02, 2.0, "log")}
PATIENCE = {"spare_slack": (0.0, 16.0), "full_batch": (2, 6)}
SERVICE = {"importance": (0.0, 1.0), "distance": (0.0, 10.0), "cover": (0.0, 300.0)}
INDEX = {"power": (0.0, 2.0), "delay": (0.1, 100.0, "log"), "patience": (0.0, 6.0)}
LEAVING = {"batch": (0.0, 6.0), "loyalty": (0.0, 15.0), "crowding": (0.0, 1.5)}
# The model, the rule, its ranges and the number of trials.
MODELS = {
    "patient_atcs": (job_shop, job_shop.patient_atcs, PATIENCE | ATCS, 60),
    "atcs": (job_shop, job_shop.plain_atcs, ATCS, 20),
    "inventory": (inventory, inventory.reorder_rule, {"level": (2, 14), "action": (1, 4)}, 52),
    "ambulances": (ambulance, ambulance.rule, SERVICE, 40),
}
# Not the seed of any episodes on which a rule meets a policy.
SEARCH_SEED = 100


def replace_at(observation: np.ndarray, action_mask: np.ndarray, age: int) -> int:
    return age // 100 - 1


EXACT = {
    "replacement": (envs.Replacement, replace_at, {"age": range(100, 1501, 100)}),
    "production": (Production, maintain_after, {"parts": range(1, 21)}),
}


def against_the_solver(
    name: str, seeds: Sequence[int] = range(5), config: dict | None = None
) -> None:
    """The solver scores every setting, and so knows the best."""
    make, rule, ranges = EXACT[name]
    env, rows = make(), []
    tables, observations = env.tables(), env.table_observations()

    def rate(values: Sequence[int]) -> float:
        actions = np.array([rule(each, None, *values) for each in observations])
        return exact.evaluate(tables, actions, objective="average").reward_rate

    best = max(itertools.product(*ranges.values()), key=rate)
    for seed in seeds:
        started = time.process_time()
        tuned = jaxgae.tune_rule(rule, ranges, config, env=env, seed=seed)
        found, seconds = tuple(tuned.settings.values()), time.process_time() - started
        loss = 100 * abs(rate(found) / rate(best) - 1)
        rows.append((name, seed, best, found, f"{loss:.2f}", len(tuned.table), round(seconds)))
    print_table(("problem", "seed", "best", "found", "% lost", "trials", "CPU seconds"), rows)


def timed(trials: int = 100) -> None:
    """Most of these ages give the same action, but each is a trial of its own."""
    started = time.process_time()
    best = jaxgae.tune_rule(replace_at, {"age": (100, 1500)}, "replacement", trials=trials)
    print(f"{best}\n{time.process_time() - started:.0f} CPU seconds")


def model(name: str, config: dict | None = None, trials: int | None = None) -> None:
    module, rule, ranges, usual = MODELS[name]
    # The counted time of the shop's episodes differs a little between rules.
    measure = "reward_rate" if module is job_shop else None
    options = {"trials": trials or usual, "seed": SEARCH_SEED, "measure": measure}
    print(jaxgae.tune_rule(rule, ranges, config, env=module.make_env, **options))


def polling(steps: int = 2000, trials: int = 200) -> None:
    env, rule = five_queues.FiveQueues(), five_queues.index_rule
    config = {"eval": {"warmup_steps": steps // 4, "max_steps": steps}}
    options = {"trials": trials, "seed": SEARCH_SEED}
    print(jaxgae.tune_rule(rule, INDEX | LEAVING, config, env=env, **options))


if __name__ == "__main__":
    jobs = {name: partial(against_the_solver, name) for name in EXACT} | {"timed": timed}
    jobs |= {name: partial(model, name) for name in MODELS} | {"polling": polling}
    for name in sys.argv[1:] or jobs:
        jobs[name]()
