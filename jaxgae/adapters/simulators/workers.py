"""A group of Gymnasium environments shared among worker processes.

Workers are new interpreters, because a fork can hang once JAX has threads. They talk over their
standard streams: so a script needs no `__main__` guard, and either side sees the other die.
"""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from jaxgae.adapters.simulators.groups import Group
from jaxgae.adapters.simulators.steps import Kept, SimulatorWarning, Step, warn
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.spec import Spec
from jaxgae.core.types import Action, Numbers

# Windows cannot wait for the first of several pipes.
CAN_STAGGER = hasattr(select, "poll")
_SECONDS_TO_ABANDON_A_CALL = 2
_SECONDS_TO_CLOSE_AN_ENVIRONMENT = 10
_SECONDS_FOR_AN_ORPHAN_TO_CLOSE = 60
# The parent is noted first, since it may die during the imports.
_BOOT = (
    "import os, sys; parent = os.getppid(); sys.path[:] = sys.argv[1:]; "
    f"from {__name__} import serve; serve(parent)"
)


class WorkerGroup:
    """Each worker calls `make` with the indices of its share of the environments."""

    def __init__(self, make: Callable[[Sequence[int]], Group], num_envs: int, workers: int) -> None:
        shares = np.array_split(np.arange(num_envs), min(workers, num_envs))
        self._indices = [share.tolist() for share in shares]
        self.shares = [slice(share[0], share[-1] + 1) for share in self._indices]
        self._steps, self._awaited = [0] * len(shares), 0
        self._busy: set[int] = set()
        try:
            recipe = cloudpickle.dumps(make)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(f"the environment cannot be sent to env.workers: {error}") from error
        self._workers: list[Any] = [
            subprocess.Popen(
                [sys.executable, "-c", _BOOT, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "JAX_PLATFORMS": "cpu"},
            )
            for _ in shares
        ]
        try:
            self._call("build", [(recipe, share) for share in self._indices])
        except BaseException:
            self.close()
            raise

    def describe(self, masked: bool) -> Spec:
        return self._call("describe", [(masked,)])[0]

    def reset(self, seeds: Sequence[int]) -> list[Step]:
        return self._scatter("reset", seeds)

    def step(self, actions: Sequence[Action]) -> list[Step]:
        return self._scatter("step", actions)

    def exchange(self, actions: Sequence[Action], due: Sequence[int]) -> dict[int, list[Step]]:
        """Start a step in the workers that are `due`, and return those of the first to be done."""
        for index in due:
            self._request(index, "step", (actions[self.shares[index]],))
        pipes, poll = {self._workers[i].stdout.fileno(): i for i in self._busy}, select.poll()
        for pipe in pipes:
            poll.register(pipe, select.POLLIN)
        self._awaited = min(self._busy)
        return {pipes[pipe]: self._reply(pipes[pipe]) for pipe, _ in poll.poll()}

    def keep_info(self, kept: Kept, keys: Sequence[str]) -> None:
        self._call("keep_info", [(kept, keys)] * len(self._workers))

    def awaited(self) -> str:
        names = ", ".join(map(str, self._indices[self._awaited]))
        when = f"at its step {step}" if (step := self._steps[self._awaited]) else "on reset"
        process = self._workers[self._awaited].pid
        return f"the worker of environment {names} {when} (process {process})"

    def render(self) -> Numbers:
        return self._call("render", [()])[0]

    def close(self) -> None:
        for worker in self._workers:
            for stream in filter(None, (worker.stdin, worker.stdout)):
                with contextlib.suppress(OSError):
                    stream.close()
        allowed = _SECONDS_TO_CLOSE_AN_ENVIRONMENT * len(self._indices[0])
        try:
            for worker in self._workers:
                worker.wait(_SECONDS_TO_ABANDON_A_CALL if self._busy else allowed)
        except subprocess.TimeoutExpired:
            if not self._busy:
                warnings.warn(f"killed a worker that took over {allowed} s to close", stacklevel=2)
        finally:
            for worker in self._workers:
                worker.kill()
                worker.wait()

    def _scatter(self, method: str, items: Sequence[Any]) -> list[Any]:
        replies = self._call(method, [(items[share],) for share in self.shares])
        return [item for reply in replies for item in reply]

    def _call(self, method: str, arguments: Sequence[tuple]) -> list[Any]:
        """Call the first `len(arguments)` workers at once."""
        for index in sorted(self._busy):  # Another's error left these replies unread.
            with contextlib.suppress(TrainingError):
                self._reply(index)
        for index, given in enumerate(arguments):
            self._request(index, method, given)
        return [self._reply(index) for index in range(len(arguments))]

    def _request(self, index: int, method: str, arguments: tuple) -> None:
        self._busy.add(index)
        self._steps[index] += method == "step"
        # A dead worker is reported when its reply fails to come.
        with contextlib.suppress(BrokenPipeError):
            _send(self._workers[index].stdin, (method, arguments))

    def _reply(self, index: int) -> Any:
        worker, self._awaited = self._workers[index], index
        try:
            error, reply, notes = pickle.load(worker.stdout)
        except (EOFError, pickle.UnpicklingError):
            names = ", ".join(map(str, self._indices[index]))
            raise TrainingError(
                f"the worker of environment {names} died at its step {self._steps[index]}, "
                f"with exit code {worker.wait()}"
            ) from None
        self._busy.discard(index)
        for note in notes:
            warn(note)
        if error:
            raise error
        return reply


def serve(parent: int) -> None:
    """Be a worker, until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not land among the replies.
    if hasattr(os, "register_at_fork"):
        # An environment's own child would hold the pipe open, and so hide this worker's death.
        os.register_at_fork(after_in_child=replies.close)
    group, notes, closing = None, _keep_our_warnings(), threading.Event()
    threading.Thread(target=_end_with, args=(parent, closing), daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(requests)
            try:
                if method == "build":
                    group, reply = pickle.loads(arguments[0])(arguments[1]), None
                else:
                    reply = getattr(group, method)(*arguments)
            except Exception as error:
                _send(replies, (_portable(error), None, notes))
            else:
                _send(replies, (None, reply, notes))
            notes.clear()
    closing.set()
    if group:
        group.close()


def _end_with(parent: int, closing: threading.Event) -> None:
    """A worker that is busy does not read its pipe, and so would not see the parent die."""
    while os.getppid() == parent:
        time.sleep(1)
    if closing.wait(_SECONDS_TO_ABANDON_A_CALL):
        time.sleep(_SECONDS_FOR_AN_ORPHAN_TO_CLOSE)
    os._exit(1)


def _keep_our_warnings() -> list[str]:
    """Return a list that collects them from now on. Those of the environments show as usual."""
    notes: list[str] = []
    show = warnings.showwarning

    def keep(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is SimulatorWarning:
            notes.append(str(message))
        else:
            show(message, category, *place, **more)

    warnings.showwarning = keep
    return notes


def _portable(error: Exception) -> Exception:
    if not isinstance(error, ConfigError | TrainingError):
        error = TrainingError(f"a worker could not make its environments: {error!r}")
    error.add_note(f"In the worker:\n{traceback.format_exc()}")
    return error


def _send(stream: Any, message: Any) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()
