"""Time-aware PPO against per-step PPO against the exact optimum, with default settings."""

import itertools

import numpy as np
from matplotlib.figure import Figure

import jaxgae
from experiments.common import (
    PER_STEP,
    SEEDS,
    Run,
    draw_band,
    print_table,
    run_all,
    save,
    with_interval,
)
from jaxgae import envs, exact

PROBLEMS = {
    "two_state": envs.TwoState,
    "replacement": envs.Replacement,
    "job_selection": envs.JobSelection,
    "admission": envs.Admission,
    "maintenance": envs.Maintenance,
}
LEARNERS = {
    "discounted": "time.objective=discounted",
    "average": "time.objective=average",
    "per-step": PER_STEP,
}
BUDGET = "total_steps=524_288"
# The solver does the scoring, so a token simulation is enough.
BRIEF_EVALUATION = "eval.max_steps=100"


def config(problem: str, learner: str) -> jaxgae.Config:
    return jaxgae.Config.load(problem, LEARNERS[learner], SEEDS, BUDGET, BRIEF_EVALUATION)


def percent_of_optimum(rates: np.ndarray, optimum: float) -> np.ndarray:
    """For a cost, the optimal cost as a share of the cost paid."""
    return 100 * (rates / optimum if optimum > 0 else optimum / rates)


def optimal_rate(env: envs.Env) -> float:
    return exact.solve(env.tables(), objective="average").reward_rate


def draw(runs: dict[tuple[str, str], Run]) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    *panels, spare = figure.subplots(2, 3).flat
    for axes, (problem, make_env) in zip(panels, PROBLEMS.items(), strict=True):
        for learner in LEARNERS:
            label = "per-step PPO" if learner == "per-step" else f"time-aware PPO, {learner}"
            draw_band(axes, *runs[problem, learner].curve("reward_rate"), label=label)
        axes.axhline(optimal_rate(make_env()), color="black", linestyle="--", label="exact optimum")
        title = make_env.__name__ + " (a control)" * (problem == "maintenance")
        axes.set(title=title, xlabel="decisions", ylabel="reward per unit of time")
    spare.set_axis_off()
    handles = panels[0].get_legend_handles_labels()
    spare.legend(*handles, loc="center", title="During training: 5 seeds, 95% intervals")
    save(figure, "time_matters")


def main() -> None:
    cases = list(itertools.product(PROBLEMS, LEARNERS))
    runs = run_all({case: config(*case) for case in cases})

    rows = []
    for (problem, learner), run in runs.items():
        env, summary = PROBLEMS[problem](), run.summary
        rates = run.exact_rates(env)
        shares = percent_of_optimum(rates, optimal_rate(env))
        seconds = summary["steps"] / summary["steps_per_second"]
        names = type(env).__name__, learner
        figures = f"{rates.mean():.5g}", with_interval(shares, 1), f"{shares.min():.1f}"
        rows.append((*names, *figures, f"{seconds:.0f}"))
    header = "problem", "learner", "rate", "% of optimum", "worst seed", "s a seed"
    print_table(header, rows)
    draw(runs)


if __name__ == "__main__":
    main()
