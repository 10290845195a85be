"""Saying which environment a run is waiting for, when one seems to be stuck."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from jaxgae.adapters.simulators.reading import warn

PATIENCE_SECONDS = 120.0
Result = TypeVar("Result")


class Watchdog:
    """A thread looks in now and then, so that a call pays for no timer. It never interrupts one."""

    def __init__(self) -> None:
        self._calls = 0
        self._awaited: Callable[[], str] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(PATIENCE_SECONDS,), daemon=True).start()

    def call(
        self, awaited: Callable[[], str], function: Callable[..., Result], *arguments: object
    ) -> Result:
        """Call `function`. Meanwhile `awaited` must say what it is waiting for."""
        self._calls += 1
        self._awaited = awaited
        try:
            return function(*arguments)
        finally:
            self._awaited = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self, patience: float) -> None:
        last, since, due = None, 0.0, patience
        while not self._closed.wait(patience / 8):
            now = self._calls, self._subject()
            if now != last:
                last, since, due = now, time.monotonic(), patience
            elif now[1] and (waited := time.monotonic() - since) >= due:
                warn(f"still waiting for {now[1]}, after {waited:.0f} s")
                due *= 4

    def _subject(self) -> str | None:
        awaited = self._awaited
        return awaited() if awaited else None
