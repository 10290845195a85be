"""What the commands print."""

import contextlib
import os
import shlex
import signal
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.evaluation.scores import half_width, mean_and_half_width
from jaxgae.reports import tables
from jaxgae.training.machines import MachineLost

_SCORES, _SIDES = ("return", "reward_rate"), ("at_least", "at_most")


@contextlib.contextmanager
def plain_messages(run_dir: Path | None = None) -> Iterator[None]:
    """Show expected errors and all warnings as a line of text."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            yield
        except (ConfigError, TrainingError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            if isinstance(error, MachineLost):
                os._exit(1)  # All is saved and closed, and at exit JAX would wait for that machine.
            raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None
        except (KeyboardInterrupt, SystemExit) as stop:
            if isinstance(stop, SystemExit) and stop.code != 128 + signal.SIGTERM:
                typer.echo(f"error: the environment called sys.exit({stop.code!r})", err=True)
                raise typer.Exit(1) from None
            place = shlex.quote(str(run_dir and run_dir.absolute()))
            if run_dir and (run_dir / "config.json").exists():
                typer.echo(f"stopped; to go on: jaxgae resume {place}", err=True)
            elif run_dir and (run_dir / "plan.json").exists():
                typer.echo(f"stopped; to go on, repeat the command with --out {place}", err=True)
            raise


def print_summary(summary: dict[str, Any], run_dir: Path) -> None:
    seeds, failures = summary["seeds"], summary["failures"]
    print_scores(seeds, summary["eval"], failures, summary.get("constraints", {}))
    if best := summary.get("best"):
        steps = ", ".join(f"{step:,}" if step else "none" for step in best["step"])
        typer.echo(f"at the best step ({steps}), on fresh episodes:")
        print_scores(seeds, best, failures, best.get("constraints", {}))
    typer.echo(
        f"{summary['steps']:,} steps a seed at {summary['steps_per_second']:,.0f} steps/s, "
        f"after {summary['compile_seconds']:.1f} s of compiling\nrun folder: {run_dir}"
    )


def print_scores(
    seeds: Sequence[int], scores: dict[str, Any], failures: Sequence[Any], limits: dict[str, Any]
) -> None:
    figures = {name.replace("_", " "): (scores[name], scores[f"{name}_se"]) for name in _SCORES}
    figures |= {f"info.{key}": (x, scores["info_se"][key]) for key, x in scores["info"].items()}
    for index, (seed, failure) in enumerate(zip(seeds, failures, strict=True)):
        ended, cut = scores["episodes"][index], scores["cut_episodes"][index]
        if failure or ended is None:
            typer.echo(f"seed {seed} " + (f"failed: {failure}" if failure else "was not evaluated"))
            continue
        parts = _described(
            {k: (x[index], half_width(se[index], ended + cut)) for k, (x, se) in figures.items()}
        )
        if ended and cut:
            parts.append(f"{cut} episodes cut at eval.max_steps")
        typer.echo(f"seed {seed}: {', '.join(parts)} (95% intervals over {ended + cut} episodes)")
        for key, own in limits.items():
            bounds = [f"{side.replace('_', ' ')} {own[side]:g}" for side in _SIDES if side in own]
            found = tables.interval(own["value"][index], own["half_width"][index])
            verdict = "met" if own["met"][index] else "NOT met"
            typer.echo(f"  {key} {' and '.join(bounds)} per {own['per']}: {verdict}, at {found}")
    if (count := sum(ended is not None for ended in scores["episodes"])) > 1:
        parts = _described({name: mean_and_half_width(x) for name, (x, _) in figures.items()})
        typer.echo(f"mean: {', '.join(parts)} (95% intervals over {count} seeds)")


def print_ranking(ranked_by: str, table: list[dict[str, Any]]) -> None:
    lines = [["folder", *table[0]["settings"], ranked_by, ""]]
    for row in table:
        faults = {"failed": row["failed_seeds"], "missed a constraint": row["unmet_seeds"]}
        note = ", ".join(f"{count} seed(s) {fault}" for fault, count in faults.items() if count)
        score = tables.interval(row["mean"], row["half_width"])
        lines.append([row["folder"], *map(str, row["settings"].values()), score, note])
    typer.echo(tables.aligned(lines))


def _described(intervals: dict[str, tuple[float | None, float | None]]) -> list[str]:
    return [
        f"{name} {tables.interval(*own)}" for name, own in intervals.items() if own[0] is not None
    ]
