"""The criss-cross network against the optima and the PPO results of Dai and Gluzman."""

import numpy as np
from matplotlib.figure import Figure

import jaxgae
from experiments.common import SEEDS, interval, print_table, run_all, save, with_interval

# The mean number of jobs: the published optimum, and their best PPO policy.
PUBLISHED = {
    "IH": (9.970, 10.014),
    "BH": (15.228, 15.353),
    "IL": (0.671, 0.671),
    "BL": (0.843, 0.844),
    "IM": (2.084, 2.084),
    "BM": (2.829, 2.833),
}
# Heavy traffic has too many states for the solver, so it is simulated: 38M decisions a seed.
HEAVY = "total_steps=8_388_608", "eval.episodes=64", "eval.max_steps=600_000"
LIGHT = ("eval.max_steps=100",)


def is_heavy(regime: str) -> bool:
    return regime.endswith("H")


def config(regime: str) -> jaxgae.Config:
    traffic = HEAVY if is_heavy(regime) else LIGHT
    return jaxgae.Config.load("criss_cross", f"env.kwargs.regime={regime}", SEEDS, *traffic)


def main() -> None:
    runs = run_all({regime: config(regime) for regime in PUBLISHED})
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    regimes, rows = sorted(PUBLISHED, key=PUBLISHED.__getitem__), []
    for position, regime in enumerate(regimes):
        run, (optimum, theirs) = runs[regime], PUBLISHED[regime]
        env = jaxgae.envs.CrissCross(regime=regime)
        jobs = -(run.scores("reward_rate") if is_heavy(regime) else run.exact_rates(env))
        excess = 100 * (jobs / optimum - 1)
        ours = with_interval(jobs, 3), with_interval(excess, 2), f"{excess.max():.2f}"
        rows.append((regime, f"{run.summary['steps']:,}", f"{optimum:.3f}", f"{theirs:.3f}", *ours))
        marks = (
            axes.errorbar(position, *interval(excess), fmt="o", color="C0", capsize=4),
            *axes.plot(np.full(len(excess), position - 0.15), excess, ".", color="C0", alpha=0.5),
            *axes.plot(position + 0.15, 100 * (theirs / optimum - 1), "s", color="C1"),
        )
    print_table(("regime", "steps", "optimum", "their PPO", "ours", "% above", "worst seed"), rows)
    axes.axhline(0, color="black", linestyle="--")
    axes.set_xticks(range(len(regimes)), regimes)
    axes.set(title="CrissCross", xlabel="regime", ylabel="jobs above the published optimum, %")
    axes.legend(marks, ("jaxgae, 95% interval", "each seed", "Dai and Gluzman's PPO"))
    save(figure, "criss_cross")


if __name__ == "__main__":
    main()
