"""Taking the training wrappers of brax and Playground off, and keeping what they ask for."""

from typing import NamedTuple

from jaxgae.adapters.suites.foreign import Theirs
from jaxgae.core.errors import ConfigError
from jaxgae.envs.parameters import is_count

_MODULES = {"brax.envs.wrappers.training", "mujoco_playground._src.wrapper"}
# The driver batches, scores and resets. Theirs would go back to one start, drawn once.
_AUTO_RESETS = {"AutoResetWrapper", "BraxAutoResetWrapper"}
_REPLACED = {"EpisodeWrapper", "EvalWrapper", "VmapWrapper", *_AUTO_RESETS}
_RANDOMIZING = {"DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper"}


class Episodes(NamedTuple):
    """`length` counts the environment's own steps, of which a decision takes `repeat`."""

    length: int | None
    repeat: int

    @property
    def decisions(self) -> int | None:
        return None if self.length is None else -(-self.length // self.repeat)

    def checked(self) -> "Episodes":
        length = 1 if self.length is None else self.length
        for name, value in (("episode_length", length), ("action_repeat", self.repeat)):
            if not is_count(value):
                raise ConfigError(f"{name} must be a whole number of at least 1, not {value!r}")
        return self


def without_training_wrappers(env: Theirs) -> tuple[Theirs, Episodes | None]:
    """Return what is inside them, a user's own wrappers included, and their episodes if any."""
    layers = [env]
    while (inner := vars(layers[-1]).get("env")) is not None:
        layers.append(inner)
    depth = max((index + 1 for index, own in enumerate(layers) if _kind(own)), default=0)
    taken = layers[:depth]
    for layer in taken:
        _check_replaceable(layer)
    limits = [layer for layer in taken if _kind(layer) == "EpisodeWrapper"]
    if len(limits) > 1:
        raise ConfigError("the environment has two EpisodeWrappers: wrap it once")
    if limits:
        return layers[depth], Episodes(limits[0].episode_length, limits[0].action_repeat)
    # This is what `create(episode_length=None)` makes.
    endless = any(_kind(layer) in _AUTO_RESETS for layer in taken)
    return layers[depth], Episodes(None, 1) if endless else None


def _kind(layer: Theirs) -> str | None:
    """Name the training wrapper that `layer` is, or is derived from."""
    names = (kind.__name__ for kind in type(layer).__mro__ if kind.__module__ in _MODULES)
    return next((name for name in names if name in _REPLACED | _RANDOMIZING), None)


def _check_replaceable(layer: Theirs) -> None:
    name = type(layer).__name__
    if _kind(layer) in _RANDOMIZING:
        raise ConfigError(
            f"{name} ties one model to each of a fixed batch of environments, which is not "
            "supported: leave out randomization_fn, and draw what varies in reset"
        )
    if type(layer).__module__ not in _MODULES:
        raise ConfigError(
            f"{name} would be lost with the training wrappers, as jaxgae batches and resets by "
            "itself: write it as a plain Wrapper, directly around the bare environment"
        )
