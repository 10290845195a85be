"""What the experiments share: running configs side by side, intervals, tables and figures."""

import dataclasses
import hashlib
import json
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

import jaxgae

RUNS = Path("runs/experiments")
SEEDS = "num_seeds=5"
PER_STEP = "time.use_durations=false"
# For a run that the experiment scores itself.
UNSCORED = "eval.episodes=0"

Key = TypeVar("Key")


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run folder."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.path / "summary.json").read_text())

    def scores(self, name: str) -> np.ndarray:
        return np.array(self.summary["eval"][name], float)

    def policies(self) -> list[Any]:
        seeds = range(len(self.summary["seeds"]))
        return [jaxgae.load_policy(self.path, seed_index=index) for index in seeds]

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return steps [rows] and a logged metric [seeds, rows]."""
        rows = map(json.loads, (self.path / "metrics.jsonl").read_text().splitlines())
        table = np.array([(row["step"], row[name]) for row in rows], float)
        steps, values = table.reshape(-1, len(self.summary["seeds"]), 2).T
        return steps[0], values

    def exact_rates(self, env: Any) -> np.ndarray:
        """Score each seed's greedy policy with the solver, so without simulation noise."""
        tables, observations = env.tables(), env.table_observations()
        actions = [policy.act(observations)[0] for policy in self.policies()]
        scored = [jaxgae.exact.evaluate(tables, own, objective="average") for own in actions]
        return np.array([solution.reward_rate for solution in scored])


def run_all(configs: Mapping[Key, jaxgae.Config]) -> dict[Key, Run]:
    """Train each config in a process of its own core. Finished runs are read back from RUNS."""
    runs = {key: Run(_folder(config)) for key, config in configs.items()}
    todo = [configs[key] for key, run in runs.items() if not (run.path / "summary.json").exists()]
    workers = int(os.environ.get("WORKERS", os.cpu_count() or 1))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker, (context.Value("i"),)) as pool:
        list(pool.map(_train, {_folder(config): config for config in todo}.values()))
    return runs


def _start_worker(taken: Any) -> None:
    # Runs that differ only in scalar settings then share a compiled program.
    jax.config.update("jax_compilation_cache_dir", str(RUNS / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # On one core, the seconds that a run reports are CPU seconds.
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        with taken.get_lock():
            os.sched_setaffinity(0, {cores[taken.value % len(cores)]})
            taken.value += 1


def _folder(config: jaxgae.Config) -> Path:
    digest = hashlib.sha256(config.model_dump_json(exclude_unset=True).encode()).hexdigest()
    return RUNS / f"{str(config.env.id).rpartition(':')[2]}-{digest[:12]}"


def _train(config: jaxgae.Config) -> None:
    folder, started = _folder(config), time.perf_counter()
    shutil.rmtree(folder, ignore_errors=True)
    jaxgae.train(config, out=folder, progress=False)
    print(f"{folder} took {time.perf_counter() - started:.0f} s", file=sys.stderr)


def interval(samples: ArrayLike) -> tuple[Any, Any]:
    """Return the mean over axis 0, and the half-width of its 95% Student interval."""
    samples = np.asarray(samples, float)
    error = samples.std(0, ddof=1) / np.sqrt(len(samples))
    return samples.mean(0), stats.t.ppf(0.975, len(samples) - 1) * error


def with_interval(samples: ArrayLike, digits: int) -> str:
    mean, half_width = interval(samples)
    return f"{mean:.{digits}f} ± {half_width:.{digits}f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def draw_band(axes: Axes, steps: np.ndarray, samples: np.ndarray, **style: Any) -> None:
    mean, half_width = interval(samples)
    (line,) = axes.plot(steps, mean, **style)
    axes.fill_between(
        steps, mean - half_width, mean + half_width, color=line.get_color(), alpha=0.2
    )
    axes.ticklabel_format(axis="x", scilimits=(0, 4))


def save(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    path = Path("docs/figures", f"{name}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"figure: {path}")
