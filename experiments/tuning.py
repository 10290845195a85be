"""`tune` beside training each of its trials in full: python -m experiments.tuning [TASK ...]

The full runs are one sweep, so they are compiled once, and it reuses the programs of the survey
and the evaluation that `tune` has paid for. Both sides are timed in CPU seconds on one core.
"""

import os
import sys
import time

import numpy as np
from scipy import stats

import jaxgae
from experiments.common import print_table, with_interval

# Each has its default length and settings. On both, poor settings lose a fifth or more.
TASKS = "pendulum", "admission"
RANGES = {
    "learner.learning_rate": (1e-4, 3e-2, "log"),
    "learner.entropy_weight": (1e-3, 0.3, "log"),
    "learner.clip": (0.05, 0.5),
    "time.lam": (0.3, 1.0),
    "time.horizon_decisions": (3.0, 3000.0, "log"),
}
FRESH_SEED = 100


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def measure(config, ranges=RANGES, trials=40, seeds=6):
    best, tuning_seconds = timed(jaxgae.tune, config, ranges, trials=trials)
    print(f"{best}\nafter {tuning_seconds:.1f} CPU seconds", file=sys.stderr)
    points = [row["settings"] for row in best.table]
    full, full_seconds = timed(jaxgae.sweep, config, points, rank_by=best.ranked_by)
    ranked = [row["settings"] for row in full.table]
    means = [full.table[ranked.index(point)]["mean"] for point in points]
    for row, mean in zip(best.table, means, strict=True):
        print(row["trial"], row["history"], "in full:", mean, file=sys.stderr)
    first, means = np.array([[row["history"][0][1] for row in best.table], means], float)

    # Neither side has seen these seeds. Where both name the same winner, it is trained once.
    winners = [best.settings] + [ranked[0]] * (ranked[0] != best.settings)
    fresh = jaxgae.Config.load(config, {"seed": FRESH_SEED, "num_seeds": seeds})
    table = jaxgae.sweep(fresh, winners, rank_by=best.ranked_by).table
    ours, theirs = (
        np.array(next(row["scores"] for row in table if row["settings"] == winner), float)
        for winner in (winners[0], winners[-1])
    )
    digits = 1 if abs(ours.mean()) > 10 else 4
    quartiles = np.nanquantile(means, [0, 0.25, 0.5, 1])
    return {
        "CPU seconds of `tune`": f"{tuning_seconds:.1f}",
        f"CPU seconds of {len(points)} full runs": f"{full_seconds:.1f}",
        "ratio": f"{tuning_seconds / full_seconds:.2f}",
        "the winner of `tune`, on fresh seeds": with_interval(ours, digits),
        "the winner of the full runs, on the same seeds": with_interval(theirs, digits),
        "difference, seed by seed": with_interval(ours - theirs, digits),
        "the place of `tune`'s winner among the full runs": 1 + ranked.index(best.settings),
        "full runs: worst, lower quartile, median, best": ", ".join(
            f"{x:.{digits}f}" for x in quartiles
        ),
        "rank correlation of the shortest and the full runs": (
            f"{stats.spearmanr(first, means, nan_policy='omit').statistic:.2f}"
        ),
    }


def main(configs, **options):
    columns = {name: measure(config, **options) for name, config in configs.items()}
    labels = next(iter(columns.values()))
    print_table(["", *columns], [[x, *(own[x] for own in columns.values())] for x in labels])


if __name__ == "__main__":
    if sys.platform == "linux":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    main({name: jaxgae.Config.load(name) for name in sys.argv[1:] or TASKS})
