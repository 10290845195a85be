"""What the commands print."""

import contextlib
import shlex
import signal
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.evaluation.confidence import half_width, mean_and_half_width

_SCORES = ("return", "reward_rate")


@contextlib.contextmanager
def plain_messages(run_dir: Path | None = None) -> Iterator[None]:
    """Show expected errors and all warnings as a line of text."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            yield
        except (ConfigError, TrainingError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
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
    print_scores(summary["seeds"], summary["eval"], summary["failures"])
    typer.echo(
        f"{summary['steps']:,} steps a seed at {summary['steps_per_second']:,.0f} steps/s, "
        f"after {summary['compile_seconds']:.1f} s of compiling\nrun folder: {run_dir}"
    )


def print_scores(seeds: Sequence[int], scores: dict[str, list], failures: Sequence[Any]) -> None:
    for index, (seed, failure) in enumerate(zip(seeds, failures, strict=True)):
        if failure:
            typer.echo(f"seed {seed} failed: {failure}")
            continue
        ended, cut = scores["episodes"][index], scores["cut_episodes"][index]
        parts = _described(
            {
                name: (scores[name][index], half_width(scores[f"{name}_se"][index], ended + cut))
                for name in _SCORES
            }
        )
        if ended and cut:
            parts.append(f"{cut} episodes cut at eval.max_steps")
        typer.echo(f"seed {seed}: {', '.join(parts)} (95% intervals over {ended + cut} episodes)")
    if (count := len(seeds) - sum(map(bool, failures))) > 1:
        parts = _described({name: mean_and_half_width(scores[name]) for name in _SCORES})
        typer.echo(f"mean: {', '.join(parts)} (95% intervals over {count} seeds)")


def print_ranking(ranked_by: str, table: list[dict[str, Any]]) -> None:
    lines = [["folder", *table[0]["settings"], ranked_by, ""]]
    for row in table:
        score = "none" if row["mean"] is None else _interval(row["mean"], row["half_width"])
        failed = f"{row['failed_seeds']} seed(s) failed" if row["failed_seeds"] else ""
        lines.append([row["folder"], *map(str, row["settings"].values()), score, failed])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _described(intervals: dict[str, tuple[float | None, float | None]]) -> list[str]:
    return [
        f"{name.replace('_', ' ')} {_interval(mean, spread)}"
        for name, (mean, spread) in intervals.items()
        if mean is not None
    ]


def _interval(mean: float, spread: float | None) -> str:
    return f"{mean:.5g}" + ("" if spread is None else f" +- {float(f'{spread:.2g}'):g}")
