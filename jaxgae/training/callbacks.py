"""Calling a user's callbacks, and noticing if they change what training would not see."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from jaxgae.core.errors import TrainingError
from jaxgae.envs.driver import Driver
from jaxgae.training.results import Callback, Report

# An environment is traced again once training has taken this many times as long as that does.
_PATIENCE = 200


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], driver: Driver) -> None:
        self._callbacks, self._driver, self._next_trace = callbacks, driver, time.monotonic()

    def __call__(self, reports: Callable[[], list[Report]], is_last: bool) -> bool:
        """Return whether one of them stops the run."""
        if not self._callbacks:
            return False
        before = self._driver.snapshot()
        answers = [callback(report) for callback in self._callbacks for report in reports()]
        if before != self._driver.snapshot():
            raise TrainingError(
                "a callback changed the simulator that was given as env=, but the run's other "
                "environments are copies of it: pass a factory, and change all that it makes"
            )
        stops, now = any(map(_is_true, answers)), time.monotonic()
        if stops or is_last or now >= self._next_trace:
            if self._driver.has_changed():
                raise TrainingError(
                    "the environment was changed during the run, but training is compiled and "
                    "would not see that. For a curriculum, change state.env_parameters on the "
                    "functional core, or start a run on the new environment with start_from="
                )
            self._next_trace = now + _PATIENCE * (time.monotonic() - now)
        return stops


def _is_true(result: object) -> bool:
    """Only a boolean stops a run: `lambda report: file.write(...)` returns a count."""
    is_boolean = isinstance(result, bool) or getattr(result, "dtype", None) == np.bool_
    return is_boolean and bool(np.asarray(result).all())
