"""Stock, resources, switch-overs and ambulances, beside the optimum and the best rules.

Arguments choose among the tables. A run sets its length and nothing else.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jaxgae
from experiments import ambulance
from experiments.common import PER_STEP, UNSCORED, print_table, run_all, with_interval
from experiments.panel import five_queues, production, scores
from experiments.panel.base_stock import LEAD_TIMES, PENALTIES, best_capped_base_stock
from experiments.panel.lost_sales import LostSales
from experiments.panel.resources import SCENARIOS, VALUE_ITERATION, Resources

SEEDS = range(3)
SETTINGS = {
    LostSales: {"total_steps": 2**23},
    Resources: {"total_steps": 2**23},
    five_queues.FiveQueues: {"total_steps": 2**25},
    ambulance.make_env: {"total_steps": 11 * 2**19},
}
# Long queues come seldom, and at this load they decide the cost.
LONGER = {"high utilisation": [f"total_steps={3 * 2**23}"]}
LEARNERS = {"jaxgae": (), "per-step": (PER_STEP,)}


def trained(problem: Callable, *overrides: str, **kwargs: Any) -> list:
    """Return a policy for each seed."""
    settings = {"env.id": f"python:{problem.__module__}:{problem.__name__}", "env.kwargs": kwargs}
    settings |= SETTINGS.get(problem, {})
    configs = {
        seed: jaxgae.Config.load(settings, UNSCORED, *overrides, f"seed={seed}") for seed in SEEDS
    }
    return [run.policies()[0] for run in run_all(configs).values()]


def lost_sales(
    *overrides: str, cases: Sequence[tuple] = tuple(itertools.product(PENALTIES, LEAD_TIMES))
) -> None:
    rows, gaps = [], []
    for penalty, lead_time in cases:
        env = LostSales(penalty, lead_time)
        policies = trained(LostSales, *overrides, penalty=penalty, lead_time=lead_time)
        rates = [best_capped_base_stock(env)[1], *(scores.reward_rate(env, x) for x in policies)]
        gaps.append(100 * (np.array(rates) / scores.optimal_rate(env) - 1))
        rows.append((penalty, lead_time, f"{-scores.optimal_rate(env):.3f}"))
    rows.append(("mean", "", ""))
    cells = [(with_interval(ours, 2), f"{rule:.2f}") for rule, *ours in [*gaps, np.mean(gaps, 0)]]
    header = "penalty", "lead time", "optimum", "jaxgae, % above", "capped base-stock, % above"
    print_table(header, [(*row, *own) for row, own in zip(rows, cells, strict=True)])


def resources(*overrides: str, names: Sequence[str] = tuple(SCENARIOS), **drained: int) -> None:
    """Each figure is a mean cycle time: in the long run, or of cases that arrive and drain."""
    rows = []
    for name in names:
        env = Resources(name)
        ours, per_step = (
            trained(Resources, *own, *LONGER.get(name, []), *overrides, scenario=name)
            for own in LEARNERS.values()
        )
        exact = [[scores.cycle_time(env, policy) for policy in own] for own in (ours, per_step)]
        rule = min(scores.cycle_time(env, rule) for rule in env.rules().values())
        published = [scores.drained_cycle_time(env, policy, **drained)[0] for policy in ours]
        rows.append(
            (
                *(name, f"{scores.cycle_time(env):.2f}", *(with_interval(x, 2) for x in exact)),
                f"{rule:.2f}",
                with_interval(published, 2),
                "{:.2f} ± {:.2f}".format(*VALUE_ITERATION[name]),
            )
        )
    drained_header = "jaxgae, drained", "their value iteration, drained"
    print_table(("scenario", "optimum", *LEARNERS, "best rule", *drained_header), rows)


def polling(*overrides: str, scoring: dict = five_queues.SCORING) -> None:
    players = {name: five_queues.RULES[name] for name in ("tuned index", "cyclic exhaustive")}
    for label, own in LEARNERS.items():
        policies = trained(five_queues.FiveQueues, *own, *overrides)
        players |= {f"{label}, seed {seed}": x for seed, x in zip(SEEDS, policies, strict=True)}
    print(jaxgae.compare(players, scoring, env=five_queues.FiveQueues(), seed=2000), end="\n\n")


def maintenance(*overrides: str) -> None:
    env, rows = production.Production(), []
    for label, own in LEARNERS.items():
        policies = trained(production.Production, *own, *overrides)
        rows.append((label, with_interval([scores.share_of_optimum(env, x) for x in policies], 1)))
    rows.append(("tuned rule", f"{scores.share_of_optimum(env, production.BEST_RULE):.1f}"))
    print_table(("production and maintenance", "% of the optimum"), rows)


def ambulances(*overrides: str, episodes: int = 600) -> None:
    """Each interval is over the episodes, which are the same for all."""
    rules = {"nearest vehicle": ambulance.rule, "tuned rule": ambulance.BEST_RULE}
    policies = trained(ambulance.make_env, *overrides)
    players = rules | {f"seed {seed}": x for seed, x in zip(SEEDS, policies, strict=True)}
    scoring = {"eval.episodes": episodes, "env.num_envs": min(episodes, 40)}
    scored = jaxgae.compare(players, scoring, env=ambulance.make_env, seed=2000).evaluations
    costs, rows = -np.array([own.returns for own in scored.values()]), []
    for name, theirs in zip(rules, costs, strict=False):
        saved = 100 * (theirs - costs[len(rules) :]) / theirs.mean()
        cells = (with_interval(own, 1) for own in (saved.mean(0), *saved))
        rows.append((name, f"{theirs.mean():,.0f}", *cells))
    print_table(("rule", "its cost", "% saved", *list(players)[len(rules) :]), rows)


TABLES = {x.__name__: x for x in (lost_sales, resources, polling, maintenance, ambulances)}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
