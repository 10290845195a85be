"""What the defaults achieve, with no learning setting. Arguments choose among the four tables.

The recipe was chosen on the problems in TUNED_ON, with other seeds. The rest are the evidence.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxgae
from experiments import inventory, job_shop
from experiments.common import SEEDS, Run, print_table, run_all, with_interval
from experiments.panel.batch_server import BatchServer
from experiments.panel.lost_sales import LostSales
from experiments.panel.polling import Polling
from experiments.panel.production import Production
from experiments.panel.scores import share_of_optimum
from experiments.panel.units import InUnits
from jaxgae import envs

TUNED_ON = {
    *("JobSelection", "Replacement", "Admission", "polling", "lost sales, no cap"),
    *("job shop", "Acrobot", "Pendulum", "LunarLander", "Sacrifice"),
}
EXACT = {
    "JobSelection": envs.JobSelection,
    "Replacement": envs.Replacement,
    "Admission": envs.Admission,
    "polling": Polling,
    "lost sales, no cap": lambda: LostSales(cap=None),
    "TwoState": envs.TwoState,
    "Maintenance": envs.Maintenance,
    "criss-cross BM": lambda: envs.CrissCross(regime="BM"),
    "production": Production,
    "batch server": BatchServer,
    "lost sales": LostSales,
}
# time_matters.py has the average objective on the five small problems.
AVERAGED = "polling", "lost sales, no cap", "criss-cross BM", "production"
CLOCKS = {"x 3,600": 3600.0, "/ 365": 1 / 365}
CONTROL = {
    "LunarLander": ("gymnasium:LunarLander-v3", "num_seeds=3"),
    **{name: (name, SEEDS) for name in ("CartPole", "Acrobot", "Pendulum")},
}
HOUR, DAY = 3600.0, 86_400.0
MODELS = {
    "job shop": (job_shop, {"unit": HOUR}, job_shop.in_unit(job_shop.patient_atcs, HOUR)),
    "inventory": (inventory, {"unit": DAY}, inventory.BEST_RULE),
}
GAMES = {"Sacrifice": ("return", 1), "JobCrew": ("reward_rate", 16 / 3)}
# The solver does the scoring, so a token simulation is enough.
BRIEF_EVALUATION = "eval.episodes=2", "eval.max_steps=100"


def exact_problem(name: str, time: float | None = None) -> Any:
    return EXACT[name]() if time is None else InUnits(EXACT[name](), time, money=1000.0)


def config(env_id: str, *overrides: str, **kwargs: Any) -> jaxgae.Config:
    return jaxgae.Config.load({"env": {"id": env_id, "kwargs": kwargs}}, *overrides)


def role(name: str) -> str:
    return "chosen on" if name in TUNED_ON else "evidence"


def seconds_a_seed(run: Run) -> str:
    return f"{run.summary['steps'] / run.summary['steps_per_second']:.0f}"


def exact(*overrides: str, names: Sequence[str] = tuple(EXACT)) -> None:
    """Each problem as it is, in other units, and under the average objective."""
    factory, common = (
        f"python:{__spec__.name}:exact_problem",
        (SEEDS, *BRIEF_EVALUATION, *overrides),
    )
    clocks = {name: list(CLOCKS)[index % 2] for index, name in enumerate(EXACT)}
    configs = {}
    for name in names:
        configs[name, 0] = config(factory, *common, name=name)
        configs[name, 1] = config(factory, *common, name=name, time=CLOCKS[clocks[name]])
        if name in AVERAGED:
            configs[name, 2] = config(factory, *common, "time.objective=average", name=name)
    runs, rows = run_all(dict(sorted(configs.items(), key=lambda item: item[0][1]))), []
    for name in names:
        env, cells = EXACT[name](), []
        for variant in range(3):
            run = runs.get((name, variant))
            shares = [share_of_optimum(env, own) for own in run.policies()] if run else []
            cells.append(f"{np.mean(shares):.1f} ({min(shares):.1f})" if shares else "")
        cells[1] += f", times {clocks[name]}"
        rows.append((name, role(name), *cells, seconds_a_seed(runs[name, 0])))
    header = "defaults", "in other units", "average objective", "seconds a seed"
    print_table(("% of the optimum (worst seed)", "", *header), rows)


def simpy(
    *overrides: str,
    names: Sequence[str] = tuple(MODELS),
    seeds: Sequence[int] = (0, 1, 2),
    episodes: int = 200,
) -> None:
    """Every clock is in seconds."""
    models = {name: MODELS[name] for name in names}
    configs = {
        (name, seed): config(
            f"python:{module.__name__}:make_env", f"seed={seed}", *overrides, **kwargs
        )
        for name, (module, kwargs, _) in models.items()
        for seed in seeds
    }
    runs, rows = run_all(configs), []
    for name, (_, _, rule) in models.items():
        players = {"rule": rule, **{str(seed): runs[name, seed].policies()[0] for seed in seeds}}
        scoring = jaxgae.Config.load(
            configs[name, seeds[0]], f"eval.episodes={episodes}", "env.num_envs=20"
        )
        first, *others = jaxgae.compare(players, scoring, seed=2000).table
        percent = 100 / abs(first["mean"])
        gains = [
            f"{row['gain'] * percent:.1f} ± {row['gain_half_width'] * percent:.1f}"
            for row in others
        ]
        seconds = ", ".join(seconds_a_seed(runs[name, seed]) for seed in seeds)
        rows.append((name, role(name), f"{first['mean']:,.0f}", ", ".join(gains), seconds))
    print_table(("model", "", "the rule's return", "gain of each seed, %", "seconds"), rows)


def control(*overrides: str, names: Sequence[str] = tuple(CONTROL)) -> None:
    configs = {name: config(*CONTROL[name], *overrides) for name in names}
    rows = [
        (name, role(name), ", ".join(f"{x:.0f}" for x in run.scores("return")), seconds_a_seed(run))
        for name, run in run_all(configs).items()
    ]
    print_table(("task", "", "return of each seed", "seconds a seed"), rows)


def teams(
    *overrides: str,
    names: Sequence[str] = tuple(GAMES),
    algorithms: Sequence[str] = ("poca", "mappo"),
) -> None:
    configs = {
        (name, algorithm): config(name, SEEDS, f"algorithm={algorithm}", *overrides)
        for name in names
        for algorithm in algorithms
    }
    rows = []
    for (name, algorithm), run in run_all(configs).items():
        metric, best = GAMES[name]
        shares = with_interval(100 * run.scores(metric) / best, 1)
        rows.append((name, role(name), algorithm, shares, seconds_a_seed(run)))
    print_table(("game", "", "algorithm", "% of the best", "seconds a seed"), rows)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (exact, simpy, control, teams)}
    for name in sys.argv[1:] or tables:
        tables[name]()
