"""Ctrl-C and SIGTERM as exceptions that cannot arrive halfway through a write."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from jaxgae.training import machines

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Interrupts:
    """Raises KeyboardInterrupt or SystemExit at once, or if held only in `raise_pending`.

    One process of several always holds them, since the others would wait for it if it left alone.
    A signal for which the caller has a handler of their own is left alone.
    """

    def __init__(self) -> None:
        self.pending, self._held = 0, machines.several()
        self._taken: list[signal.Signals] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._taken = [kind for kind, own in _DEFAULTS.items() if signal.getsignal(kind) == own]
        for kind in self._taken:
            signal.signal(kind, self._handle)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for kind in self._taken:
            signal.signal(kind, _DEFAULTS[kind])  # type: ignore[arg-type]
        if failure is None:
            self.raise_pending()

    @contextlib.contextmanager
    def held(self, wanted: bool = True) -> Iterator[None]:
        before, self._held = self._held, self._held or wanted
        try:
            yield
        finally:
            self._held = before if wanted else self._held

    def raise_pending(self) -> None:
        if self.pending:
            self._held = True  # A second Ctrl-C must not cut the saving short.
            if self.pending == signal.SIGINT:
                raise KeyboardInterrupt
            raise SystemExit(128 + self.pending)

    def raise_any(self) -> None:
        """Raise in all processes, each of which must call this, if any has had a signal."""
        if kind := machines.agree(self.pending)[0]:
            self.pending = kind
            self.raise_pending()

    def forget(self) -> None:
        """Go on after a Ctrl-C that was raised and dealt with."""
        self.pending, self._held = 0, False

    def _handle(self, kind: int, _: Any) -> None:
        self.pending = kind
        if not self._held:
            self.raise_pending()
