"""A group of Gymnasium environments shared among worker processes.

Workers are new interpreters, because a fork can hang once JAX has threads. They talk over their
standard streams: so a script needs no `__main__` guard, and either side sees the other die.
Nothing that a worker imports may import JAX, which would take most of its start.
"""

import contextlib
import copy
import operator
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
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import psutil

from jaxgae.adapters.simulators.groups import Group
from jaxgae.adapters.simulators.steps import Kept, Step
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.types import Action, Numbers

# Windows cannot wait for the first of several pipes.
CAN_STAGGER = hasattr(select, "poll")
_SECONDS_TO_ABANDON_A_CALL = 2
_SECONDS_TO_CLOSE_AN_ENVIRONMENT = 10
_SECONDS_FOR_AN_ORPHAN_TO_CLOSE = 60
_BOOT = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
)


class WorkerGroup:
    """Each worker calls `make` with the indices of its share of the environments."""

    def __init__(self, make: Callable[[Sequence[int]], Group], num_envs: int, workers: int) -> None:
        shares = np.array_split(np.arange(num_envs), min(workers, num_envs))
        self._indices = [share.tolist() for share in shares]
        self.shares = [slice(share[0], share[-1] + 1) for share in self._indices]
        try:
            self._recipe = _registrations(), cloudpickle.dumps(make)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(f"the environment cannot be sent to env.workers: {error}") from error
        self._kept: tuple[Kept, Sequence[str]] | None = None
        self._start()

    def another(self) -> "WorkerGroup":
        """Return more environments in the same processes.

        One that has a process to itself may need that, as SUMO does, and so gets a new one.
        """
        other = copy.copy(self)
        if len(self._indices[0]) == 1:
            other._start()
        else:
            other._join()
        return other

    def has_lost_episodes(self) -> bool:
        """Whether a worker died, perhaps in another group's step. A reset replaces it."""
        self._drain()
        return self._homes != self._workers or any(x.poll() is not None for x in self._workers)

    def describe(self, masked: bool) -> dict[str, Any]:
        return self._call("describe", [(masked,)])[0]

    def reset(self, seeds: Sequence[int]) -> list[Step]:
        if self.has_lost_episodes():
            self._build()
        return self._scatter("reset", seeds)

    def step(self, actions: Sequence[Action]) -> list[Step]:
        return self._scatter("step", actions)

    def exchange(self, actions: Mapping[int, Sequence[Action]]) -> dict[int, list[Step]]:
        """Start a step in workers that get actions, and return those of the first to be done."""
        for index, own in actions.items():
            self._request(index, "step", (own,))
        pipes, poll = {self._workers[i].stdout.fileno(): i for i in self._busy}, select.poll()
        for pipe in pipes:
            poll.register(pipe, select.POLLIN)
        self._awaited = min(self._busy)
        return {pipes[pipe]: self._reply(pipes[pipe]) for pipe, _ in poll.poll()}

    def keep_info(self, kept: Kept, keys: Sequence[str]) -> None:
        self._kept = kept, keys
        self._call("keep_info", [self._kept] * len(self._workers))

    def awaited(self) -> str:
        names = ", ".join(map(str, self._indices[self._awaited]))
        when = f"at its step {step}" if (step := self._steps[self._awaited]) else "on reset"
        process = self._workers[self._awaited].pid
        return f"the worker of environment {names} {when} (process {process})"

    def render(self) -> Numbers:
        return self._call("render", [()])[0]

    def close(self) -> None:
        """The processes end with the group that started them."""
        if self._number:
            with contextlib.suppress(TrainingError):
                self._call("close", [() for worker in self._workers if not worker.stdin.closed])
            return
        for worker in self._workers:
            _hang_up(worker)
        allowed = _SECONDS_TO_CLOSE_AN_ENVIRONMENT * len(self._indices[0]) * len(self._numbers)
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
            self._busy.clear()

    def _start(self) -> None:
        # Groups in the same processes have these three in common.
        self._workers: list[Any] = [_spawn() for _ in self.shares]
        self._busy: set[int] = set()
        self._numbers: list[int] = []
        try:
            self._join()
        except BaseException:
            self.close()
            raise

    def _join(self) -> None:
        self._number, self._steps, self._awaited = len(self._numbers), [0] * len(self.shares), 0
        self._numbers.append(self._number)
        self._build()

    def _build(self) -> None:
        for index, worker in enumerate(self._workers):
            if worker.poll() is not None and not worker.stdin.closed:
                _hang_up(worker)
                self._workers[index] = _spawn()
                self._busy.discard(index)
        self._call("build", [(*self._recipe, share) for share in self._indices])
        self._homes = list(self._workers)
        if self._kept:
            self.keep_info(*self._kept)

    def _drain(self) -> None:
        """Read the replies that an error left unread."""
        for index in sorted(self._busy):
            with contextlib.suppress(TrainingError):
                self._reply(index)

    def _scatter(self, method: str, items: Sequence[Any]) -> list[Any]:
        replies = self._call(method, [(items[share],) for share in self.shares])
        return [item for reply in replies for item in reply]

    def _call(self, method: str, arguments: Sequence[tuple]) -> list[Any]:
        """Call the first `len(arguments)` workers at once."""
        self._drain()
        for index, given in enumerate(arguments):
            self._request(index, method, given)
        return [self._reply(index) for index in range(len(arguments))]

    def _request(self, index: int, method: str, arguments: tuple) -> None:
        self._busy.add(index)
        if method == "step":
            self._steps[index] += 1
            arguments = (_Column(*arguments),)
        # A dead worker is reported when its reply fails to come. On Windows this gives EINVAL.
        with contextlib.suppress(OSError):
            _send(self._workers[index].stdin, (self._number, method, arguments))

    def _reply(self, index: int) -> Any:
        worker, self._awaited = self._workers[index], index
        try:
            error, reply = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            names = ", ".join(map(str, self._indices[index]))
            raise TrainingError(
                f"the worker of environment {names} died at its step {self._steps[index]}, "
                f"with exit code {worker.wait()}"
            ) from None
        self._busy.discard(index)
        if error:
            raise error
        return reply


class _Column:
    """Is unpickled as the list of its items. Arrays that are alike travel as one string of bytes.

    Pickling a small array takes about as long as a quick simulator's step does.
    """

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __reduce__(self) -> tuple:
        items, first = self._items, self._items[0]
        kind = type(first)
        # Rows of a stack are arrays with an axis, or else NumPy's scalars.
        is_row = first.ndim if kind is np.ndarray else isinstance(first, np.generic)
        if is_row and first.dtype.kind in "biuf":
            dtype, shape = first.dtype, first.shape
            if all(type(x) is kind and x.shape == shape and x.dtype == dtype for x in items):
                data = bytearray(np.array(items, dtype).tobytes())
                return _rows, (dtype.str, (len(items), *shape), data)
        return list, (items,)


def _rows(dtype: str, shape: tuple[int, ...], data: bytearray) -> list[Numbers]:
    return list(np.ndarray(shape, dtype, data))


class _Steps:
    """Is unpickled as the list of its steps, which travel by column."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps

    def __reduce__(self) -> tuple:
        columns: Any = Step._make(zip(*self._steps, strict=True))
        seen = following = _Column(columns.observation)
        if any(map(operator.is_not, columns.observation, columns.next_observation)):
            following = _Column(columns.next_observation)
        return _steps, tuple(columns._replace(observation=seen, next_observation=following))


def _steps(*columns: Sequence[Any]) -> list[Step]:
    return list(map(Step, *columns))


def _spawn() -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, str(os.getpid()), *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
    )


def _hang_up(worker: subprocess.Popen) -> None:
    for stream in filter(None, (worker.stdin, worker.stdout)):
        with contextlib.suppress(OSError):
            stream.close()


def _registrations() -> list[bytes]:
    """A new interpreter knows nothing of the ids that this one has registered."""
    found = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):  # If it is needed, the worker says that it is unknown.
            found.append(cloudpickle.dumps(spec))
    return found


def serve(parent: int) -> None:
    """Be a worker, until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not land among the replies.
    if hasattr(os, "register_at_fork"):
        # An environment's own child would hold the pipe open, and so hide this worker's death.
        os.register_at_fork(after_in_child=replies.close)
    groups: dict[int, Group] = {}
    closing = threading.Event()
    threading.Thread(target=_end_with, args=(parent, closing), daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            number, method, arguments = pickle.load(requests)
            try:
                reply = None
                if method not in ("build", "close"):
                    reply = getattr(groups[number], method)(*arguments)
                    reply = _Steps(reply) if method == "step" else reply
                elif number in groups:
                    groups.pop(number).close()
                if method == "build":
                    groups[number] = _built(*arguments)
            except Exception as error:
                _send(replies, (_portable(error), None))
            else:
                _send(replies, (None, reply))
    closing.set()
    for group in groups.values():
        group.close()


def _built(registrations: list[bytes], make: bytes, indices: Sequence[int]) -> Group:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # An import may register again.
    for pickled in registrations:
        with contextlib.suppress(Exception):
            spec = pickle.loads(pickled)
            gymnasium.registry[spec.id] = spec
    return pickle.loads(make)(indices)


def _end_with(parent: int, closing: threading.Event) -> None:
    """A worker that is busy does not read its pipe, and so would not see the parent die."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    if closing.wait(_SECONDS_TO_ABANDON_A_CALL):
        time.sleep(_SECONDS_FOR_AN_ORPHAN_TO_CLOSE)
    os._exit(1)


def _portable(error: Exception) -> Exception:
    if not isinstance(error, ConfigError | TrainingError):
        error = TrainingError(f"a worker could not make its environments: {error!r}")
    error.add_note(f"In the worker:\n{traceback.format_exc()}")
    return error


def _send(stream: Any, message: Any) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()
