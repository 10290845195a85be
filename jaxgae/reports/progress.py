"""Showing how a run is getting on."""

import contextlib
from collections.abc import Callable, Iterator
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from jaxgae.core.errors import require
from jaxgae.storage.folder import Row

Show = Callable[[int, str], None]


@contextlib.contextmanager
def progress_display(
    first_step: int, total_steps: int, wanted: bool | None
) -> Iterator[Callable[[list[Row]], None]]:
    """Yield a function that shows the latest rows.

    A terminal or notebook gets a bar. A log file gets ten lines, but only where `wanted` is True.
    """
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        if wanted is not False and console.is_jupyter:
            show = _in_notebook(first_step, total_steps)
        elif wanted is not False and console.is_terminal:
            show = stack.enter_context(_in_terminal(console, first_step, total_steps))
        else:
            console.quiet = not wanted
            show = _in_log(console, first_step, total_steps)
        yield lambda rows: show(rows[0]["step"], _describe(rows)) if rows else None


def _in_notebook(first_step: int, total_steps: int) -> Show:
    """One output that is updated in place. Unlike a widget, it is still there in a saved file."""

    def forms(step: int, text: str) -> dict[str, str]:
        bar = f'<progress value="{step}" max="{total_steps}"></progress>'
        return {"text/html": f"{bar} {text}", "text/plain": text}

    display = require("IPython.display", "notebook").display
    handle = display(forms(first_step, "starting"), raw=True, display_id=True)
    return lambda step, text: handle.update(forms(step, text), raw=True)


@contextlib.contextmanager
def _in_terminal(console: Console, first_step: int, total_steps: int) -> Iterator[Show]:
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    bar = Progress(*columns, TextColumn("{task.description}"), console=console, auto_refresh=False)
    task = bar.add_task("starting", total=total_steps, completed=first_step)
    with bar:
        yield lambda step, text: bar.update(task, completed=step, description=text, refresh=True)


def _in_log(console: Console, first_step: int, total_steps: int) -> Show:
    tenths = 10 * first_step // total_steps

    def show(step: int, text: str) -> None:
        nonlocal tenths
        if 10 * step // total_steps > tenths:
            tenths = 10 * step // total_steps
            console.print(f"{step / total_steps:4.0%}  {text}", soft_wrap=True)

    return show


def _describe(rows: list[Row]) -> str:
    parts = [f"step {rows[0]['step']:,}"]
    for name, label in (("return", "return"), ("reward_rate", "rate")):
        if values := [row[name] for row in rows if row.get(name) is not None]:
            parts.append(f"{label} {fmean(values):.4g}")
    return "  ".join([*parts, f"{rows[0]['steps_per_second']:,.0f} steps/s"])
