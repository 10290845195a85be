"""A user's Linen, NNX or Equinox module as two pure functions, `init` and `apply`.

NNX and Equinox are imported only once the user has given something of theirs.
"""

import abc
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.types import Key, Memory, Params, PyTree

Module: TypeAlias = Annotated[Any, "a Linen, NNX or Equinox module, or a function that makes one"]
Factory: TypeAlias = Callable[[Key], Module]


class Adapter(abc.ABC):
    """`name` is the keyword that the module was given as. Parameters are dicts of arrays."""

    # What an error adds to the form of the call.
    custom = ""

    def __init__(self, name: str, module: Module) -> None:
        self.name, self.module = name, module

    @abc.abstractmethod
    def init(self, key: Key, inputs: PyTree) -> Params:
        """Return one seed's first parameters."""

    @abc.abstractmethod
    def apply(self, params: Params, inputs: PyTree) -> PyTree:
        """Call the module on a batch or on one row, as its library does."""

    def batched(self, function: Callable) -> Callable:
        """Make a function that calls `apply` take a batch."""
        return function

    def initial_memory(self) -> Memory:
        return getattr(self.module, "initial_memory", dict)()


class Linen(Adapter):
    def init(self, key: Key, inputs: PyTree) -> Params:
        variables = self.module.init(key, inputs)
        # Flax's bridge keeps an NNX module's structure under "nnx".
        if others := set(variables) - {"params", "nnx"}:
            raise ConfigError(f"{self.name} may hold only parameters, but has {', '.join(others)}")
        return variables.get("params", {})

    def apply(self, params: Params, inputs: PyTree) -> PyTree:
        return self.module.apply({"params": params}, inputs)


class Built(Adapter):
    """A module that holds its arrays. Those that are not parameters are constants."""

    def __init__(self, name: str, module: Module, factory: Factory | None) -> None:
        super().__init__(name, module)
        self._factory = factory

    def init(self, key: Key, inputs: PyTree) -> Params:
        given = self._params_of(self._factory(key) if self._factory else self.module)
        leaves, tree = jax.tree.flatten(given)
        # With a dtype of its own, a Python number cannot change its type in an update.
        leaves = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]
        if not self._factory:
            leaves = list(map(_shuffled, jax.random.split(key, len(leaves)), leaves))
        return jax.tree.unflatten(tree, leaves)

    @abc.abstractmethod
    def _params_of(self, module: Module) -> Params: ...


class NNX(Built):
    """The parameters are `nnx.to_pure_dict(nnx.state(module, nnx.Param))`."""

    def __init__(self, name: str, module: Module, factory: Factory | None) -> None:
        from flax import nnx

        super().__init__(name, nnx.merge(*_copied(nnx.split(module))), factory)

    def apply(self, params: Params, inputs: PyTree) -> PyTree:
        from flax import nnx

        graph, trained, constant = _copied(nnx.split(self.module, nnx.Param, ...))
        trained = jax.tree.unflatten(jax.tree.structure(trained), jax.tree.leaves(params))
        before = _by_path(nnx.to_pure_dict(constant))
        outputs = (module := nnx.merge(graph, trained, constant))(inputs)
        after = _by_path(nnx.to_pure_dict(nnx.state(module)))
        if changed := [path for path in before if after.get(path) is not before[path]]:
            raise ConfigError(
                f"{self.name} changes its {'.'.join(changed[0])} in a call, but must be "
                "deterministic, since an update replays it: remove any dropout and batch "
                "normalisation, or call the module's eval() first"
            )
        return outputs

    def _params_of(self, module: Module) -> Params:
        from flax import nnx

        return nnx.to_pure_dict(nnx.state(module, nnx.Param))


class Equinox(Built):
    """The parameters are the floating-point arrays, in dicts by field name and index."""

    custom = ", for a single row and with no key"

    def __init__(self, name: str, module: Module, factory: Factory | None) -> None:
        import equinox as eqx

        def is_state(part: PyTree) -> bool:
            return isinstance(part, eqx.nn.StateIndex)

        for path, part in _by_path(module, is_state).items():
            if is_state(part):
                raise ConfigError(
                    f"{name} may hold only parameters, but has the state {'.'.join(path)}: remove "
                    "any batch normalisation and other stateful layers"
                )
        super().__init__(name, _copied(module), factory)

    def apply(self, params: Params, inputs: PyTree) -> PyTree:
        given = _by_path(params)
        leaves = [given.get(path, leaf) for path, leaf in _by_path(self.module).items()]
        return jax.tree.unflatten(jax.tree.structure(self.module), leaves)(inputs)

    def batched(self, function: Callable) -> Callable:
        return jax.vmap(function)

    def _params_of(self, module: Module) -> Params:
        import equinox as eqx

        return traverse_util.unflatten_dict(_by_path(eqx.filter(module, eqx.is_inexact_array)))


def as_module(name: str, given: Module) -> Adapter | None:
    """Return the adapter for what was given as `network=` or `model=`, which may be one already."""
    if given is None or isinstance(given, Adapter):
        return given
    factory = None
    if inspect.isclass(given) or inspect.isfunction(given) or type(given) is functools.partial:
        with blamed(name, f"{name}(), {name}(key) or {name}(rngs), to make a module"):
            factory = _factory(given)
            given = factory(jax.random.key(0)) if factory else given()
    if isinstance(given, nn.Module):
        return Linen(name, given)
    for library, adapter in (("flax.nnx", NNX), ("equinox", Equinox)):
        if isinstance(given, getattr(sys.modules.get(library), "Module", ())):
            return adapter(name, given, factory)
    raise ConfigError(
        f"{name} must be a Flax Linen, Flax NNX or Equinox module, or a function that makes one, "
        f"not {given!r}"
    )


def _factory(make: Any) -> Factory | None:
    """Return a class or function as a function of a key, if it lacks just one argument."""
    bound = make if type(make) is functools.partial else functools.partial(make)
    if inspect.isclass(bound.func):
        if issubclass(bound.func, nn.Module):
            return None
        # The metaclasses of both libraries hide the signature.
        bound = functools.partial(bound.func.__init__, None, *bound.args, **bound.keywords)
    lacking = [
        each.name
        for each in inspect.signature(bound).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return functools.partial(_made, make, lacking[0]) if len(lacking) == 1 else None


def _made(make: Callable, argument: str, key: Key) -> Module:
    if argument != "rngs":
        return make(**{argument: key})
    from flax import nnx

    return make(rngs=nnx.Rngs(key))


def _shuffled(key: Key, array: jax.Array) -> jax.Array:
    """Draw again from the initialiser that made a matrix, without knowing which it was.

    The usual ones, orthogonal among them, are as likely to give a matrix with its rows and columns
    in another order and with other signs. A vector, or an array of one sign, may well be no draw.
    """
    if array.ndim < 2 or not array.size:
        return array
    shuffled = array
    for axis, length in enumerate(array.shape):
        order_key, sign_key = jax.random.split(jax.random.fold_in(key, axis))
        signs = jax.random.rademacher(sign_key, (length,) + (1,) * (array.ndim - axis - 1))
        shuffled = jax.random.permutation(order_key, shuffled, axis) * signs.astype(array.dtype)
    return jnp.where((array.min() < 0) & (array.max() > 0), shuffled, array)


def _by_path(tree: PyTree, is_leaf: Callable | None = None) -> dict[tuple[str, ...], PyTree]:
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def _copied(tree: PyTree) -> PyTree:
    """Make new containers, so that no change on either side reaches the other."""
    return jax.tree.map(lambda leaf: leaf, tree)
