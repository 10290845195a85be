"""Showing how a run is getting on."""

import contextlib
from collections.abc import Callable, Iterator
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from jaxgae.run.logs import Row


@contextlib.contextmanager
def progress_display(
    total_steps: int, wanted: bool | None
) -> Iterator[Callable[[list[Row]], None]]:
    """Yield a function that shows the latest rows.

    A terminal or notebook gets a bar. A log file gets ten lines, but only where `wanted` is True.
    """
    console = Console(stderr=True)
    live = (console.is_terminal or console.is_jupyter) and wanted is not False
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    bar = Progress(*columns, TextColumn("{task.description}"), console=console, auto_refresh=False)
    task = bar.add_task("compiling", total=total_steps, visible=live)
    tenths = 0

    def show(rows: list[Row]) -> None:
        nonlocal tenths
        step = rows[0]["step"]
        if live:
            bar.update(task, completed=step, description=_describe(rows), refresh=True)
        elif wanted and 10 * step // total_steps > tenths:
            tenths = 10 * step // total_steps
            console.print(f"{step / total_steps:4.0%}  {_describe(rows)}", soft_wrap=True)

    with bar if live else contextlib.nullcontext():
        yield show


def _describe(rows: list[Row]) -> str:
    parts = [f"step {rows[0]['step']:,}"]
    for name, label in (("return", "return"), ("reward_rate", "rate")):
        if values := [row[name] for row in rows if row[name] is not None]:
            parts.append(f"{label} {fmean(values):.4g}")
    return "  ".join([*parts, f"{rows[0]['steps_per_second']:,.0f} steps/s"])
