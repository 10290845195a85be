"""The three team algorithms on Sacrifice and JobCrew. With `spread`, PettingZoo's simple_spread."""

import sys

from matplotlib.figure import Figure

import jaxgae
from experiments.common import SEEDS, draw_band, print_table, run_all, save, with_interval

ALGORITHMS = ("poca", "mappo", "ppo")
BUDGET = "total_steps=131_072"
CREW_OPTIMUM = 16 / 3
SPREAD_AGENTS = 3


def built_in() -> None:
    cases = {name: [f"algorithm={name}"] for name in ALGORITHMS}
    crew_cases = {**cases, "poca, per step": ["time.use_durations=false"]}
    runs = run_all(
        {
            (game, name): jaxgae.Config.load(game, SEEDS, BUDGET, *overrides)
            for game, own in (("job_crew", crew_cases), ("sacrifice", cases))
            for name, overrides in own.items()
        }
    )
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = dict(zip(("sacrifice", "job_crew"), figure.subplots(1, 2), strict=True))
    rows = []
    for (game, name), run in runs.items():
        metric, best = ("return", 1) if game == "sacrifice" else ("reward_rate", CREW_OPTIMUM)
        steps, curves = run.curve(metric)
        draw_band(panels[game], steps, 100 * curves / best, label=name)
        percent = 100 * run.scores(metric) / best
        rows.append((game, name, with_interval(percent, 1), f"{percent.min():.1f}"))
    print_table(("config", "algorithm", "percent", "worst seed"), rows)
    panels["sacrifice"].set(title="Sacrifice", xlabel="steps", ylabel="games won, %")
    panels["job_crew"].set(title="JobCrew", xlabel="steps", ylabel="% of the optimal rate")
    for axes in panels.values():
        axes.set_ylim(-5, 110)
        axes.legend(loc="center right")
    save(figure, "teams")


def spread() -> None:
    (run,) = run_all({0: jaxgae.Config.load("experiments/configs/simple_spread.toml")}).values()
    mean, error = (run.scores(name)[0] / SPREAD_AGENTS for name in ("return", "return_se"))
    print(f"{mean:.1f} ± {1.96 * error:.1f} an agent after {run.summary['steps']:,} steps")


if __name__ == "__main__":
    spread() if sys.argv[1:] == ["spread"] else built_in()
