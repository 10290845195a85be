"""Pendulum with fixed, random and chosen durations, on the same 1,000 start states."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxgae
from experiments.common import SEEDS, Run, interval, print_table, run_all, save, with_interval

BASE = jaxgae.Config.load("held_pendulum", SEEDS)
TICK, TICKS, COST = BASE.env.kwargs["tick"], BASE.env.hold.ticks, BASE.env.hold.decision_cost
# The per-step settings are the same as those in seconds at this interval.
REFERENCE_SECONDS = 4 * TICK
SETTINGS = {
    "in seconds": (),
    "per step": (
        "time.use_durations=false",
        f"time.half_life={BASE.time.half_life / REFERENCE_SECONDS}",
        f"time.lam={BASE.time.lam**REFERENCE_SECONDS}",
    ),
}


def by_chance(ticks: tuple[int, ...], settings: str) -> jaxgae.Config:
    """Where the agent has no say in the durations, the cost cannot change its policy."""
    hold = f"env.hold={{ticks={list(ticks)}, chosen_by='chance'}}"
    return jaxgae.Config.load(BASE, hold, *SETTINGS[settings])


def score(run: Run, config: jaxgae.Config) -> tuple[np.ndarray, np.ndarray]:
    """Return each seed's mean return before decision costs, and its decisions an episode."""
    free = jaxgae.Config.load(config, "env.hold.decision_cost=0")
    scores = [jaxgae.evaluate(policy, free) for policy in run.policies()]
    return np.array([(own.mean_return, own.steps.mean()) for own in scores]).T


def draw_transfer(axes: Axes, scores: dict) -> None:
    for shift, settings in zip((-0.08, 0.08), SETTINGS, strict=True):
        returns = np.array([scores[name, settings][0] for name in (*TICKS, "random")]).T
        positions = np.arange(len(TICKS) + 1) + shift
        axes.errorbar(
            positions, *interval(returns), fmt="o", capsize=4, label=f"settings {settings}"
        )
    axes.set_xticks(range(len(TICKS) + 1), [*map(str, TICKS), "random"])
    axes.set(title="One set of settings at every interval", xlabel="ticks a hold", ylabel="return")
    axes.legend()


def draw_choice(axes: Axes, scores: dict) -> None:
    for name in (*TICKS, "chosen"):
        returns, decisions = scores[name, "in seconds"]
        (x, x_error), (y, y_error) = interval(decisions), interval(returns - COST * decisions)
        color = "C3" if name == "chosen" else "C0"
        axes.errorbar(x, y, y_error, x_error, fmt="o", capsize=4, color=color)
        label = name if name == "chosen" else f"every {name}"
        offset = (6, -12) if name == TICKS[-1] else (6, 4)
        axes.annotate(label, (x, y), offset, textcoords="offset points", color=color)
    axes.set_xscale("log")
    axes.set_xticks([50, 100, 200, 400, 800], ["50", "100", "200", "400", "800"], minor=False)
    axes.minorticks_off()
    axes.margins(x=0.15)
    axes.set(title="Chosen against fixed durations", xlabel="decisions an episode")
    axes.set_ylabel(f"return after a cost of {COST} a decision")


def main() -> None:
    configs = {("chosen", "in seconds"): BASE}
    for settings in SETTINGS:
        configs |= {(ticks, settings): by_chance((ticks,), settings) for ticks in TICKS}
        configs["random", settings] = by_chance(TICKS, settings)
    scores = {case: score(run, configs[case]) for case, run in run_all(configs).items()}

    rows = []
    for name in (*TICKS, "random", "chosen"):
        returns, decisions = scores[name, "in seconds"]
        per_step = with_interval(scores[name, "per step"][0], 1) if name != "chosen" else ""
        net = with_interval(returns - COST * decisions, 1)
        rows.append((name, f"{decisions.mean():.0f}", per_step, with_interval(returns, 1), net))
    print_table(("ticks", "decisions", "per step", "in seconds", "after the cost"), rows)

    figure = Figure(figsize=(11, 4), layout="constrained")
    transfer, choice = figure.subplots(1, 2)
    draw_transfer(transfer, scores)
    draw_choice(choice, scores)
    figure.suptitle("Pendulum: 5 seeds, 95% intervals")
    save(figure, "held_pendulum")


if __name__ == "__main__":
    main()
