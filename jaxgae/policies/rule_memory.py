"""What a rule remembers between calls, kept apart for each environment and member.

A rule is never copied, so its tables, logs and random generators stay single. Its memory is what a
call changes and the rule's code also reads. That is put back after the call, and swapped in again
before the next call of the same episode.
"""

import collections
import copy
import dis
import functools
import inspect
import io
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.core.records import is_key

_CONTAINERS = list, dict, set, collections.deque, np.ndarray
_APPENDS, _TAKES = {"append", "extend"}, {"pop", "popleft", "popitem", "setdefault"}
_NAMING = {*dis.hasname, *dis.hasfree, *dis.haslocal}
# A larger container is taken for a fixed table, unless the code writes to it by name.
_SMALL = 64
_UNSET = object()


class RuleMemory:
    """Calls a rule for a `lane`: one environment, or one member of its team."""

    def __init__(self, rule: Callable, name: str) -> None:
        self._rule, names, known = rule, _Names(), set[types.CodeType]()
        while True:  # A method is reached once some code names it, and may name others.
            found = list(_reachable(rule, names))
            if not (new := {x.__code__ for _, x in found if inspect.isfunction(x)} - known):
                break
            known |= new
            for code in new:
                names.add(code)
        places = (place for pair in found for place in _places(*pair, names, name))
        self.places = list({place.identity: place for place in places}.values())
        self._lanes: dict[int, dict[_Attribute | _Contents, Any]] = {}

    def __call__(self, lane: int, first: bool, *arguments: Any) -> Any:
        """`first` is true at the lane's first decision of an episode."""
        before = [place.get() for place in self.places]
        for place, value in () if first else self._lanes.get(lane, {}).items():
            place.set(value)
        try:
            answer = self._rule(*arguments)
            # It may be an array that is about to be put back.
            return answer if np.isscalar(answer) else copy.deepcopy(answer)
        finally:
            self._lanes[lane] = kept = {}
            for place, value in zip(self.places, before, strict=True):
                if place.differs(value):
                    kept[place] = place.get()
                    place.set(value)


class _Attribute:
    """An attribute, a global variable or a closure's."""

    def __init__(self, holder: Any, name: str) -> None:
        self._holder, self._name = holder, name
        self._entries = getattr(holder, "__dict__", None)
        self.identity = id(holder if self._entries is None else self._entries), name

    def get(self) -> Any:
        if self._entries is not None:
            return self._entries.get(self._name, _UNSET)
        try:
            return getattr(self._holder, self._name)
        except (AttributeError, ValueError):  # An empty slot or cell.
            return _UNSET

    def set(self, value: Any) -> None:
        if value is _UNSET:
            delattr(self._holder, self._name)
        else:
            setattr(self._holder, self._name, value)

    def differs(self, value: Any) -> bool:
        return (now := self.get()) is not value and not _is_random(now)


class _Globals:
    def __init__(self, function: types.FunctionType) -> None:
        self.__dict__ = function.__globals__


class _Contents:
    """What a list, dict, set, deque or array holds."""

    def __init__(self, container: Any) -> None:
        self._container, self.identity = container, id(container)

    def get(self) -> Any:
        return self._container.copy()

    def set(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._container[...] = value
        else:
            self._container.clear()
            getattr(self._container, "extend" if hasattr(value, "extend") else "update")(value)

    def differs(self, value: Any) -> bool:
        if isinstance(now := self._container, np.ndarray):
            return now.tobytes() != value.tobytes()
        if isinstance(now, dict):
            now, value = [*now, *now.values()], [*value, *value.values()]
        changed = itertools.compress(now, map(operator.is_not, now, value))
        return len(now) != len(value) or not all(map(_is_random, changed))


def _is_random(value: Any) -> bool:
    """A generator or key that began afresh would give every episode the same draws."""
    if isinstance(value, jax.Array):
        return is_key(value) or (value.shape, value.dtype) == ((2,), np.uint32)
    return isinstance(value, np.random.Generator | np.random.RandomState | random.Random)


class _Names:
    """How some code uses names, whether of variables or of attributes.

    `calls += 1`, `seen[key] = x` and `log.append(x)` write to a name without reading it.
    """

    def __init__(self) -> None:
        self.mentioned = {"__call__", "__getitem__", "__setitem__"}
        self.read: set[str] = set()
        self.assigned: set[str] = set()
        self.written: set[str] = set()
        self.writes = False

    def add(self, code: types.CodeType) -> None:
        steps: list[Any] = list(dis.get_instructions(code))
        stores = [step for step in steps if step.opname.startswith("STORE")]
        targets, unread = set(), set[int]()
        temporary = set(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :])
        # Writing to a variable that only ever holds new objects leaves nothing behind.
        fresh = temporary.difference(*(_named(x) for x in stores if not _stores_new(x, steps)))
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            is_statement = step.opname.startswith("CALL") and after.opname == "POP_TOP"
            is_store = step.opname.startswith(("STORE", "DELETE")) and "FAST" not in step.opname
            if step.opname.endswith(("_ATTR", "_DEREF", "_GLOBAL")) and is_store:
                self.assigned.add(step.argval)
            if not (is_store or is_statement or _named(step) & (_APPENDS | _TAKES)):
                continue
            # The parts of a target, such as `self.seen[key]`, all start where the whole does.
            line = [x for x in steps if _start(x)[0] == _start(step)[0]]
            chain = [x for x in line if _start(x) == _start(step)]
            target = set().union(*map(_named, chain))
            # From Python 3.13, one step may load two variables.
            if not (_named(chain[0]) and np.ravel(chain[0].argval)[0] in fresh):
                # A local variable may be another name for what it was assigned from.
                lines = {_start(x)[0] for x in stores if _named(x) & target & temporary}
                sources = (_named(x) for x in steps if _start(x)[0] in lines)
                self.writes = True
                self.written |= target.union(*sources) - temporary
            if before.opname == "COPY" or _named(step) & _TAKES:
                continue  # The value is used as well.
            targets.add(_start(step))
            rest = [x for x in line if _start(x) > _start(step) and x.offset < step.offset]
            if is_statement and target & {"next", "print"}:
                unread.update(x.offset for x in rest)
            elif is_store and sum(x in stores for x in line) == 1:  # As in `calls = calls + 1`.
                unread.update(x.offset for x in rest if _named(x) <= target)
        for step in steps:
            self.mentioned |= _named(step)
            if "LOAD" in step.opname and not (_start(step) in targets or step.offset in unread):
                self.read |= _named(step)
        for inner in filter(inspect.iscode, code.co_consts):
            self.add(inner)


def _start(step: Any) -> tuple[int, int]:
    # Without columns, as under `-X no_debug_ranges`, nothing passes for a part of a target.
    column = step.positions.col_offset
    return step.positions.lineno or 0, step.offset if column is None else column


def _stores_new(store: Any, steps: list[Any]) -> bool:
    """Whether the value is a literal, or comes from arithmetic, `np` or a `copy`."""
    last = steps[steps.index(store) - 1]
    if last.opname.startswith("CALL"):
        return any(_named(x) & {"np", "copy"} for x in steps if _start(x) == _start(last))
    return last.opname.startswith(("BUILD", "BINARY_OP")) and last.argrepr != "[]"


def _named(step: dis.Instruction) -> set[str]:
    if step.opcode not in _NAMING:
        return set()
    return {step.argval} if isinstance(step.argval, str) else {*step.argval}


def _reachable(rule: Callable, names: _Names) -> Iterator[tuple[str | None, Any]]:
    """Yield what the rule holds, under the name that its code knows it by. Libraries stay shut."""
    due: list[tuple[str | None, Any]] = [(None, rule)]
    seen = {}
    while due:
        name, value = due.pop()
        if (name, id(value)) in seen:
            continue
        seen[name, id(value)] = value
        parts: dict[str, Any] = {}
        if isinstance(value, types.MethodType):
            due += [(None, value.__func__), (None, value.__self__)]
        elif isinstance(value, functools.partial):
            due.append((None, value.func))
            if inspect.isroutine(value.func) and not _is_library(value.func, rule):
                parts = {**inspect.signature(value.func).bind_partial(*value.args).arguments}
            parts |= value.keywords
        elif isinstance(value, (tuple, *_CONTAINERS)) and not isinstance(value, np.ndarray):
            due.append((None, type(value)))
            if len(value) > _SMALL and name not in names.written:
                continue
            due += [(name, x) for x in (value.values() if isinstance(value, dict) else value)]
        elif _is_library(value, rule):
            if isinstance(value, Iterator | np.ndarray):
                yield name, value
            continue
        elif isinstance(value, types.FunctionType):
            signature = inspect.signature(value, follow_wrapped=False)
            defaults = {key: x.default for key, x in signature.parameters.items()}
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            due += [*cells, *defaults.items()]
            parts = value.__globals__ | vars(value)
        elif isinstance(value, types.CellType):
            due.append((name, _Attribute(value, "cell_contents").get()))
        elif isinstance(value, property | staticmethod | classmethod):
            due.append((None, getattr(value, "fget", None) or value.__func__))  # type: ignore[union-attr]
        else:
            due += [(None, x) for x in getattr(value, "__mro__", [type(value)])]
            parts = {key: _Attribute(value, key).get() for key in names.mentioned}
        due += [(key, parts[key]) for key in sorted(parts.keys() & names.mentioned)]
        yield name, value


def _is_library(value: Any, rule: Callable) -> bool:
    """Whether it is of Python, jaxgae or an installed package other than the rule's."""
    if isinstance(
        value, types.CellType | types.SimpleNamespace | property | staticmethod | classmethod
    ):
        return False
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "builtins")
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package == "jaxgae":
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    home = getattr(getattr(rule, "func", rule), "__module__", "")
    return "-packages" in file and package != str(home).partition(".")[0]


def _places(name: str | None, value: Any, names: _Names, rule: str) -> Iterator[Any]:
    """Yield where in one object a memory might be."""
    is_read, both = name is None or name in names.read, names.assigned & names.read
    if isinstance(value, Iterator) and is_read and not isinstance(value, io.IOBase):
        raise ConfigError(
            f"{rule} holds the iterator {name}, which all environments would advance together: "
            "keep a list and an index, or draw random numbers from a NumPy generator"
        )
    if isinstance(value, _CONTAINERS):
        size = value.size if isinstance(value, np.ndarray) else len(value)
        if is_read and (name in names.written or (names.writes and size <= _SMALL)):
            yield _Contents(value)
    elif isinstance(value, types.CellType):
        if name in both:
            yield _Attribute(value, "cell_contents")
    else:
        holders = [value]
        if isinstance(value, types.FunctionType):
            holders.append(_Globals(value))
        yield from itertools.starmap(_Attribute, itertools.product(holders, sorted(both)))
