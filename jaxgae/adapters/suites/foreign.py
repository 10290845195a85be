"""What the adapters share: their libraries' names, arguments and spaces."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from jaxgae.core.errors import ConfigError, nearest

Theirs: TypeAlias = Annotated[Any, "an object of a library that is an optional dependency"]


def check_name(library: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := list(known)):
        raise ConfigError(f"{library} has no {name!r}{nearest(name, names)}")


@contextlib.contextmanager
def checked_kwargs() -> Iterator[None]:
    """Around a library's constructor, which takes `env.kwargs`."""
    try:
        yield
    except TypeError as error:
        raise ConfigError(f"env.kwargs: {error}") from error


def gymnax_space(space: Theirs) -> Space:
    """Convert a space of gymnax, or of a library that copies its classes."""
    match type(space).__name__:
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "Box":
            low, high = (
                np.full(space.shape, bound, np.float32) for bound in (space.low, space.high)
            )
            return spaces.Box(low, high)
        case "Dict":
            return spaces.Dict({key: gymnax_space(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple([gymnax_space(part) for part in space.spaces])
    raise ConfigError(f"{type(space).__name__} spaces are not supported")
