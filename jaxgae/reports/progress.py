"""Showing how a run is getting on."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from jaxgae.core.errors import require
from jaxgae.core.numbers import number
from jaxgae.storage.folder import Row

Show = Callable[[int, str], None]

_SECONDS_UNANNOUNCED, _STEPS_OF_A_WAIT = 5, 200


@contextlib.contextmanager
def progress_display(
    first_step: int, total_steps: int, wanted: bool | None
) -> Iterator[Callable[[list[Row]], None]]:
    """Yield a function that shows the latest rows."""
    with _bar(first_step, total_steps, wanted) as show:
        yield lambda rows: show(rows[0]["step"], _describe(rows)) if rows else None


@contextlib.contextmanager
def wait_display(text: str, wanted: bool | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that shows what share of some work is done, once that proves long."""
    due, shown = time.monotonic() + _SECONDS_UNANNOUNCED, -1
    bars: list[Show] = []
    with contextlib.ExitStack() as stack:

        def show(share: float) -> None:
            nonlocal shown
            if (step := int(share * _STEPS_OF_A_WAIT)) > shown and time.monotonic() > due:
                if not bars:
                    bars.append(stack.enter_context(_bar(0, _STEPS_OF_A_WAIT, wanted)))
                bars[0](shown := step, text)

        yield show
        if bars:
            show(1)


@contextlib.contextmanager
def work_display(wanted: bool | None) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that shows what share of some long work is done, and a line about it."""
    with _bar(0, _STEPS_OF_A_WAIT, wanted) as show:
        yield lambda share, text: show(int(share * _STEPS_OF_A_WAIT), text)


def show_devices(devices: Sequence[jax.Device]) -> None:
    """JAX falls back to the CPU if an accelerator's package is missing, so say what is used."""
    count = f"{len(devices)} devices" if len(devices) > 1 else "1 device"
    print(f"training on {count}: {devices[0].device_kind}", file=sys.stderr)


def show_trends(summary: dict[str, Any], wanted: bool | None) -> None:
    """Say how each seed's training ended, wherever its progress was shown."""
    console = Console(stderr=True)
    if wanted or (wanted is None and (console.is_jupyter or console.is_terminal)):
        for seed, trend in zip(summary["seeds"], summary["trend"], strict=True):
            print(f"seed {seed}: {trend}", file=sys.stdout if console.is_jupyter else sys.stderr)


@contextlib.contextmanager
def _bar(first_step: int, total_steps: int, wanted: bool | None) -> Iterator[Show]:
    """A terminal or notebook gets a bar. A log file gets ten lines, only where `wanted` is True."""
    console = Console(stderr=True)
    if wanted is not False and console.is_jupyter:
        yield _in_notebook(first_step, total_steps)
    elif wanted is not False and console.is_terminal:
        with _in_terminal(console, first_step, total_steps) as show:
            yield show
    else:
        console.quiet = not wanted
        yield _in_log(console, first_step, total_steps)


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
            parts.append(f"{label} {number(fmean(values))}")
    return "  ".join([*parts, f"{rows[0]['steps_per_second']:,.0f} steps/s"])
