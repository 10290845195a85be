"""Compiled programs that outlive the call that made them, and are never stale.

JAX keeps a program for as long as its function lives, and every run makes new functions. So
programs are kept here by what they compute. For our own code, the settings say what that is. A
user's code may read any attribute, closure or global, so it is traced again and the traces are
compared. Nothing is looked up in a user's objects.
"""

import dataclasses
import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import optax
from jax.extend import core

import jaxgae
from jaxgae.core import backend
from jaxgae.core.records import is_key, is_traced
from jaxgae.core.types import Numbers, PyTree

# A run and its evaluation take up to ten.
MOST_PROGRAMS = 64
# Their other parameters say how to differentiate or batch them, and are new in each trace.
_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2", "checkpoint"
# Code that JAX keeps no stale trace of. Our wrappers of environments are not, as users jit them.
_LIBRARIES = (
    __file__,
    *(each.__path__[0] + os.sep for each in (jax, optax)),
    *(
        os.path.join(jaxgae.__path__[0], each)
        for each in ("estimators", "learners", "models", "training")
    ),
)

# JAX keeps traces too, as of a user's jitted helper, but looks them up under this context.
_context, _generation = jax.make_user_context(), [0]
_met: weakref.WeakSet[core.Jaxpr] = weakref.WeakSet()


class Program:
    """`jax.jit(function, **options)`, shared with earlier functions that compute the same.

    `reads` are hashable values that stand for all that the function depends on, besides its
    arguments. None stands for a user's code. Then the function is traced, but not compiled again.
    """

    def __init__(self, function: Callable, *reads: Hashable, **options: Any) -> None:
        self._function, self._options = function, options
        self._by_shapes: dict[Hashable, _Shared] = {}
        self._shared = None
        if identity_of(*reads) is not None:
            identity = function.__code__, function.__qualname__, *reads
            self._shared = _Shared(function, identity, options)

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self._shared is None and is_traced(arguments):
            # The caller is what gets compiled, and it may use the rules that a fingerprint omits.
            return self._function(*arguments)
        shared = self._shared or self._found(arguments)
        return shared.jitted(shared.caller, *arguments)

    def at(self, *arguments: PyTree) -> Callable:
        """Return a quicker callable, for arguments of these shapes alone."""
        shared = self._shared or self._found(arguments)
        return lambda *arguments: shared.jitted(shared.caller, *arguments)

    def trace(self, *arguments: PyTree) -> jax.stages.Traced:
        """The arguments need have only shapes."""
        shared = self._shared or self._found(arguments)
        return shared.jitted.trace(shared.caller, *arguments)

    def _found(self, arguments: PyTree) -> "_Shared":
        leaves, tree = jax.tree.flatten(arguments)
        # A policy pays for this at every decision, and an array's attribute is far quicker.
        shapes = tree, *[getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in leaves]
        if shapes not in self._by_shapes:
            self._by_shapes[shapes] = _Shared(*Tracer()(self._function, *arguments), self._options)
        return self._by_shapes[shapes]


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Equal only for traces that compute the same. A callback to Python equals only itself."""

    equations: "_Hashed"
    callbacks: tuple[Callable, ...]


class Tracer:
    """Traces users' functions as they are now. One tracer serves one moment."""

    def __init__(self) -> None:
        self._met: set[core.Jaxpr] = set()

    def __call__(self, function: Callable, *arguments: PyTree) -> tuple[Any, Fingerprint | None]:
        """Return the function jitted, which keeps this trace, and its fingerprint.

        There is none where it cannot be known, as for a function that closes over traced values.
        """
        jitted, reader = _jitted_afresh(function), _Reader()
        try:
            trace = jitted.trace(*arguments)
        except Exception:
            _generation[0] += 1  # What JAX kept of this attempt is not among those met.
            raise
        try:
            trees = jax.tree.structure(arguments), jax.tree.structure(trace.out_info)
            found = Fingerprint(_Hashed(reader(trace.jaxpr), *trees), tuple(reader.callbacks))
            hash(found)
        except TypeError:
            found = None
        # JAX never frees a generation's traces, so a new one begins only if an old one was served.
        if any(jaxpr in _met for jaxpr in reader.of_users - self._met):
            _generation[0] += 1
            self._met |= reader.of_users
            return self(function, *arguments)
        self._met |= reader.of_users
        _met.update(reader.of_users)
        return jitted, found


def output_shapes(function: Callable, *arguments: PyTree) -> PyTree:
    """`jax.eval_shape` of an environment, whose jitted helpers need not then be traced again."""
    return _jitted_afresh(in_float32(function)).eval_shape(*arguments)


def in_float32(function: Callable) -> Callable:
    """An accelerator would round the factors of matrix products, and so change the dynamics."""

    def exact(*arguments: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return exact


def identity_of(*reads: Hashable) -> Hashable:
    """Join what a function reads into one value, which is None if any of it is a user's code."""
    return None if any(each is None for each in reads) else reads


def forget() -> None:
    """Drop every kept program, for a test that has patched jaxgae's own code."""
    _slot.cache_clear()


def _jitted_afresh(function: Callable) -> Any:
    def current(*arguments: PyTree) -> PyTree:
        with _context(_generation[0]):
            return function(*arguments)

    return jax.jit(current, inline=True)


@functools.lru_cache(MOST_PROGRAMS)
def _slot(*identity: Hashable) -> list:
    return []


class _Shared:
    """One jitted function for all that have this identity. It keeps none of them alive."""

    def __init__(self, function: Callable, identity: Hashable, options: dict[str, Any]) -> None:
        self._function, self.caller = function, _Caller(function)
        leaves, tree = jax.tree.flatten(options)
        slot = [] if identity is None else _slot(identity, backend.profile(), tree, *leaves)
        if not slot:

            def program(caller: _Caller, *arguments: PyTree) -> PyTree:
                return caller.function()(*arguments)

            donated = [1 + index for index in options.get("donate_argnums", ())]
            options = options | {"static_argnums": 0, "donate_argnums": donated}
            slot.append(jax.jit(program, **options))
        self.jitted = slot[0]


class _Caller:
    """JAX takes all of these for equal, and traces the one at hand if it lacks a program."""

    def __init__(self, function: Callable) -> None:
        self.function: Any = weakref.ref(function)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return True


class _Hashed:
    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Hashed) and self._parts == other._parts
        except ValueError:  # JAX cannot compare trees whose static fields hold arrays.
            return False


class _Reader:
    """Spells out a jaxpr as nested tuples, and notes the parts that are traces of users' code."""

    def __init__(self) -> None:
        self.callbacks: list[Callable] = []
        self.of_users: set[core.Jaxpr] = set()
        self._known: dict[Any, _Hashed] = {}

    def __call__(self, value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if value not in self._known:
                self._known[value] = self._equations(value)
            return self._known[value]
        if isinstance(value, tuple | list):
            return tuple(map(self, value))
        if callable(value):
            self.callbacks.append(value)
            return None
        return _digest(value) if isinstance(value, np.ndarray | jax.Array) else value

    def _equations(self, closed: Any) -> _Hashed:
        jaxpr, numbers = getattr(closed, "jaxpr", closed), dict[core.Var, int]()
        if not (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES):
            self.of_users.add(jaxpr)

        def named(variables: list) -> tuple:
            return tuple(
                (x.aval, _digest(x.val))
                if isinstance(x, core.Literal)
                else (x.aval, numbers.setdefault(x, len(numbers)))
                for x in variables
            )

        constants = getattr(closed, "consts", [])
        # JAX serves its 32-bit copy of a user's array again, for as long as a trace holds that.
        if any(isinstance(each, np.ndarray) for each in constants):
            constants[:] = [
                each.copy() if isinstance(each, np.ndarray) else each for each in constants
            ]
        lines: list[Hashable] = [named([*jaxpr.constvars, *jaxpr.invars])]
        for step in jaxpr.eqns:
            settings = [
                (name, self(value))
                for name, value in sorted(step.params.items())
                if step.primitive.name not in _WITH_RULES
                or isinstance(value, core.Jaxpr | core.ClosedJaxpr)
            ]
            lines.append((step.primitive, named(step.invars), named(step.outvars), *settings))
        return _Hashed(*lines, named(jaxpr.outvars), *map(_digest, constants))


def _digest(value: Numbers) -> Hashable:
    is_keys = isinstance(value, jax.Array) and is_key(value)
    array = np.asarray(jax.random.key_data(value) if is_keys else value)
    if array.dtype == object:
        raise TypeError(f"{value!r} has no fixed value")
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
