"""Compiled programs that outlive the call that made them, and are never stale.

JAX keeps a program for as long as its function lives, and every run makes new functions. So
programs are kept here by what they compute. For our own code, the settings say what that is. A
user's code may read any attribute, closure or global, so it is traced again and the traces are
compared. Nothing is looked up in a user's objects, and none is kept alive.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxgae.core import backend
from jaxgae.core.records import is_key, is_traced
from jaxgae.core.types import Numbers, PyTree

# A run and its evaluation take up to ten.
MOST_PROGRAMS = 64
# Their other parameters say how to differentiate or batch them, and are new in each trace.
_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2", "checkpoint"


class Program:
    """`jax.jit(function, **options)`, shared with earlier functions that compute the same.

    `reads` are hashable values that stand for all that the function depends on, besides its
    arguments. None stands for a user's code. Then the function is traced, but not compiled again.
    """

    def __init__(self, function: Callable, *reads: Hashable, **options: Any) -> None:
        self._function, self._options = function, options
        self._caller, self._by_shapes = _Caller(self), dict[Hashable, Any]()
        self._shared = None
        if any(each is None for each in reads):
            self._function = jax.jit(function, inline=True)
        else:
            self._shared = self._jitted((function.__code__, function.__qualname__, *reads))

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self._shared is None and is_traced(arguments):
            # The caller is what gets compiled, and it may use the rules that a fingerprint omits.
            return self._function(*arguments)
        return (self._shared or self._found(arguments))(self._caller, *arguments)

    def trace(self, *arguments: PyTree) -> jax.stages.Traced:
        """The arguments need have only shapes."""
        return (self._shared or self._found(arguments)).trace(self._caller, *arguments)

    def _found(self, arguments: PyTree) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = tree, *map(jax.typeof, leaves)
        if shapes not in self._by_shapes:
            self._by_shapes[shapes] = self._jitted(fingerprint(self._function, *arguments))
        return self._by_shapes[shapes]

    def _jitted(self, identity: Hashable) -> Any:
        leaves, tree = jax.tree.flatten(self._options)
        slot = [] if identity is None else _slot(identity, backend.profile(), tree, *leaves)
        if not slot:
            options = dict(self._options)
            if "donate_argnums" in options:
                options["donate_argnums"] = [index + 1 for index in options["donate_argnums"]]

            def program(caller: _Caller, *arguments: PyTree) -> PyTree:
                return caller.program()._function(*arguments)  # type: ignore[union-attr]

            slot.append(jax.jit(program, static_argnums=0, **options))
        return slot[0]


def fingerprint(function: Any, *arguments: PyTree) -> Hashable:
    """Return a value that is equal only for jitted functions that compute the same here.

    It is None where that cannot be known, as for one that closes over traced values.
    """
    traced = function.trace(*arguments)
    try:
        trees = jax.tree.structure(arguments), jax.tree.structure(traced.out_info)
        return _Fingerprint((_described(traced.jaxpr, {}), *trees))
    except TypeError:
        return None


def forget() -> None:
    """Drop every kept program, for a test that has patched jaxgae's own code."""
    _slot.cache_clear()


@functools.lru_cache(MOST_PROGRAMS)
def _slot(*identity: Hashable) -> list:
    return []


class _Caller:
    """JAX takes all of these for equal, and traces the one at hand if it lacks a program."""

    def __init__(self, program: Program) -> None:
        self.program = weakref.ref(program)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return True


class _Fingerprint:
    def __init__(self, parts: tuple) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Fingerprint) and self._parts == other._parts
        except ValueError:  # JAX cannot compare trees whose static fields hold arrays.
            return False


def _described(value: Any, known: dict[Any, Hashable]) -> Hashable:
    """Spell out a jaxpr. A callback to Python stays as it is, and so equals only itself."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if value not in known:
            known[value] = _Fingerprint(_equations(value, known))
        return known[value]
    if isinstance(value, tuple | list):
        return tuple(_described(each, known) for each in value)
    return _digest(value) if isinstance(value, np.ndarray | jax.Array) else value


def _equations(closed: Any, known: dict[Any, Hashable]) -> tuple:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    numbers: dict[core.Var, int] = {}

    def named(variables: list) -> tuple:
        return tuple(
            (x.aval, _digest(x.val))
            if isinstance(x, core.Literal)
            else (x.aval, numbers.setdefault(x, len(numbers)))
            for x in variables
        )

    lines: list[Hashable] = [*map(_digest, constants), named([*jaxpr.constvars, *jaxpr.invars])]
    for step in jaxpr.eqns:
        settings = [
            (name, _described(value, known))
            for name, value in sorted(step.params.items())
            if step.primitive.name not in _WITH_RULES
            or isinstance(value, core.Jaxpr | core.ClosedJaxpr)
        ]
        lines.append((step.primitive, named(step.invars), named(step.outvars), *settings))
    return *lines, named(jaxpr.outvars)


def _digest(value: Numbers) -> Hashable:
    is_keys = isinstance(value, jax.Array) and is_key(value)
    array = np.asarray(jax.random.key_data(value) if is_keys else value)
    if array.dtype == object:
        raise TypeError(f"{value!r} has no fixed value")
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
