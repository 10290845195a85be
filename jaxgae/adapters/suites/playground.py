"""A MuJoCo Playground environment as one of ours."""

import subprocess
import sys

from jaxgae.adapters.suites.brax_wrappers import Episodes, without_training_wrappers
from jaxgae.adapters.suites.foreign import Theirs, check_name, checked_kwargs
from jaxgae.adapters.suites.physics import FromPhysics
from jaxgae.core.errors import ConfigError, nearest, require


def make(name: str, /, **kwargs: object) -> Theirs:
    """`kwargs` change the task's config, with tables or dotted names for its nested parts."""
    library = require("mujoco_playground", "playground")
    # `registry.ALL_ENVS` lacks what a user has registered.
    families = library.dm_control_suite, library.locomotion, library.manipulation
    family = {task: own for own in families for task in own.ALL_ENVS}
    check_name("playground", name, family)
    config = family[name].get_default_config(name)
    if "impl" in config:
        config.impl = "jax"
    with checked_kwargs():
        _update(config, kwargs)
    # A task compiles its model for these as it is made, so they are refused before that.
    _check_supported(config.get("impl", "jax"), config.get("vision", False))
    try:
        return family[name].load(name, config)
    except subprocess.CalledProcessError as error:
        raise ConfigError(
            f"{name} needs the robots of MuJoCo Menagerie, which Playground failed to download"
        ) from error


def adapt(env: Theirs) -> FromPhysics:
    bare, episodes = without_training_wrappers(env)
    if not is_theirs(bare):
        raise ConfigError(f"{type(bare).__name__} is no MjxEnv: pass the one that it wraps")
    config = bare._config
    _check_supported(bare.mjx_model.impl.value, config.get("vision", False))
    own = Episodes(config.get("episode_length"), config.get("action_repeat", 1))
    return FromPhysics(bare, (episodes or own).checked())


def is_theirs(env: Theirs) -> bool:
    library = sys.modules.get("mujoco_playground")
    return library is not None and isinstance(env, library.MjxEnv)


def _update(config: Theirs, changes: dict[str, object]) -> None:
    for path, value in changes.items():
        key, _, rest = path.partition(".")
        if key not in config:
            raise ConfigError(f"env.kwargs: the task has no setting {key!r}{nearest(key, config)}")
        value = {rest: value} if rest else value
        if isinstance(value, dict) and hasattr(config[key], "keys"):
            _update(config[key], value)
        else:
            config[key] = value


def _check_supported(impl: str, vision: bool) -> None:
    if vision:
        raise ConfigError("Playground's vision tasks are not supported: they need MuJoCo Warp")
    if impl != "jax":
        # Warp keeps the contacts of a whole batch in one array, so one state cannot be replaced.
        raise ConfigError(
            f'Playground\'s impl="{impl}" is not supported: use the id playground:NAME without '
            'it, or registry.load(NAME, config_overrides={"impl": "jax"})'
        )
