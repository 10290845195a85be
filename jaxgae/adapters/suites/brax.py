"""An environment of brax or of MuJoCo Playground, which shares its manner, as one of ours."""

import contextlib
import functools
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from jaxgae.adapters.suites.registry import Theirs, check_name, checked_kwargs
from jaxgae.core.errors import ConfigError, nearest, require
from jaxgae.core.info_keys import HELD
from jaxgae.core.programs import output_shapes
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Numbers, Observation, PyTree
from jaxgae.envs.parameters import is_count

_MODULES = {"brax.envs.wrappers.training", "mujoco_playground._src.wrapper"}
# The driver batches, scores and resets. Theirs would go back to one start, drawn once.
_AUTO_RESETS = {"AutoResetWrapper", "BraxAutoResetWrapper"}
_REPLACED = {"EpisodeWrapper", "EvalWrapper", "VmapWrapper", *_AUTO_RESETS}
_RANDOMIZING = {"DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper"}
_PRIVILEGED = "privileged_state"
# A bare environment has no time limit. This is that of `brax.envs.create`.
_USUAL_LENGTH = 1000
_BACKENDS = ("generalized", "mjx", "positional", "spring")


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


class FromPhysics:
    """`env` has no training wrappers. `reset` stands in for its own."""

    # A reset runs the physics, and can cost several times as much as a step.
    reset_pool = 256
    # Its long arithmetic repays the compiler's full effort.
    compiler_effort = 3

    def __init__(self, env: Theirs, episodes: Episodes, reset: Callable | None = None) -> None:
        self.env, self.max_episode_steps, self._repeat = env, episodes.decisions, episodes.repeat
        # Physics takes seconds to trace, and `jit` does so once. It also hands `step` a copy of
        # the state, whose dicts these environments change in place.
        self._reset, self._step = jax.jit(reset or env.reset), jax.jit(self._repeated)
        # Their own agents act through tanh, and each task scales that to its motors.
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        key, action = jax.random.key(0), np.zeros(env.action_size, np.float32)
        state = output_shapes(self.reset, key)[0]
        seen = output_shapes(self.step, key, state, action)[1].observation
        self.observation_space = _space_of(seen)
        asymmetric = isinstance(seen, dict) and _PRIVILEGED in seen and len(seen) > 1
        self.critic_only = (_PRIVILEGED,) if asymmetric else ()

    def reset(self, key: Key) -> tuple[EnvState, TimeStep]:
        state = self._reset(jax.random.key_data(key))
        return state, TimeStep(observation=state.obs)

    def step(self, key: Key, state: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
        """Any randomness comes from a key that the environment keeps in its state."""
        after, held = self._step(state, action)
        # info["time_out"] is no sign of a time limit: inverted_pendulum sets it when it falls.
        done = jnp.asarray(after.done, bool)

        def mended(tree: PyTree, fallback: PyTree) -> PyTree:
            """Tasks end an episode whose physics has diverged, and report NaN as they do."""
            return jax.tree.map(
                lambda x, other: jnp.where(done & ~jnp.isfinite(x), other, x), tree, fallback
            )

        paid = after.reward, {**after.metrics, **held}
        reward, metrics = mended(paid, jax.tree.map(jnp.zeros_like, paid))
        return after, TimeStep(
            observation=mended(after.obs, state.obs),
            reward=reward,
            terminated=done,
            info=metrics,
        )

    def render(self, state: EnvState) -> Numbers:
        # brax draws the physics, and Playground the whole state.
        drawn = jax.device_get(getattr(state, "pipeline_state", state))
        _check_opengl()
        return self.env.render(drawn)

    def _repeated(self, state: EnvState, action: Action) -> tuple[EnvState, PyTree]:
        """As in brax, rewards add up, and the state is the last. Return each repeat's metrics."""
        if self._repeat == 1:
            return self.env.step(state, action), {}

        def once(state: EnvState, _: None) -> tuple[EnvState, PyTree]:
            state = self.env.step(state, action)
            return state, (state.reward, state.metrics)

        state, (rewards, metrics) = jax.lax.scan(once, state, length=self._repeat)
        held = {"info": metrics, "duration": jnp.full(self._repeat, 1 / self._repeat)}
        return state.replace(reward=rewards.sum()), {HELD: held}


def make(name: str, /, **kwargs: Any) -> Theirs:
    """`kwargs` are those of `brax.envs.create`."""
    envs = require("brax.envs", "brax")
    check_name("brax", name, envs._envs)
    if "backend" in kwargs:
        check_name("brax", kwargs["backend"], _BACKENDS)
    try:
        with checked_kwargs():
            return envs.create(name, **kwargs)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"brax cannot make {name}: {error}") from error


def make_playground(name: str, /, **kwargs: object) -> Theirs:
    """`kwargs` change the task's config, with tables or dotted names for its nested parts."""
    library = require("mujoco_playground", "playground")
    # `registry.ALL_ENVS` lacks what a user has registered.
    families = library.dm_control_suite, library.locomotion, library.manipulation
    family = {task: each for each in families for task in each.ALL_ENVS}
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
    bare, episodes = _without_training_wrappers(env)
    if _is_playground(bare):
        config = bare._config
        _check_supported(bare.mjx_model.impl.value, config.get("vision", False))
        usual = Episodes(config.get("episode_length"), config.get("action_repeat", 1))
        return FromPhysics(bare, (episodes or usual).checked())
    if not isinstance(bare, require("brax.envs", "brax").Env):
        raise ConfigError(
            f"{type(bare).__name__} is no brax.envs.Env or MjxEnv: pass the one that it wraps"
        )
    with _clashes_explained():
        return FromPhysics(
            bare,
            (episodes or Episodes(_USUAL_LENGTH, 1)).checked(),
            functools.partial(_reset, bare),
        )


def _without_training_wrappers(env: Theirs) -> tuple[Theirs, Episodes | None]:
    """Return what is inside them, a user's own wrappers included, and their episodes if any."""
    layers = [env]
    while (inner := vars(layers[-1]).get("env")) is not None:
        layers.append(inner)
    depth = max((index + 1 for index, layer in enumerate(layers) if _kind(layer)), default=0)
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


def _space_of(observation: Observation) -> Space:
    if isinstance(observation, dict):
        return spaces.Dict({key: _space_of(part) for key, part in observation.items()})
    if observation.dtype == np.uint8:
        return spaces.Box(0, 255, observation.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, observation.shape, np.float32)


@functools.cache
def _check_opengl() -> None:
    mujoco = require("mujoco", "brax")
    try:
        with warnings.catch_warnings(action="ignore"):
            mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8).close()
    except Exception as error:  # Each way of reaching OpenGL fails with a type of its own.
        raise ConfigError(
            f"MuJoCo cannot draw here ({error}). Without a display, install EGL or OSMesa, and "
            "start the program with MUJOCO_GL=egl or MUJOCO_GL=osmesa"
        ) from error


@contextlib.contextmanager
def _clashes_explained() -> Iterator[None]:
    """brax no longer maintains its own backends, and newer MuJoCo and JAX break parts of them."""
    try:
        yield
    except AttributeError as error:
        if not type(error.obj).__module__.startswith("mujoco"):
            raise
        raise ConfigError(
            f"this brax backend does not work with mujoco {require('mujoco', 'brax').__version__} "
            f"({error}): try backend=\"mjx\", or pip install 'mujoco==3.6.*' 'mujoco-mjx==3.6.*'"
        ) from error
    except TypeError as error:
        if "'a_min'" not in str(error):
            raise
        raise ConfigError(
            f"this environment does not work with JAX {jax.__version__} ({error}). If it is "
            "brax's swimmer, whose fluid forces make that call, use playground:SwimmerSwimmer6"
        ) from error


def _reset(env: Theirs, key: Key) -> EnvState:
    """brax 0.14 checks a model for a feature that newer MuJoCo lacks, and crashes on its absence.

    Its physics never reads that field, so the check is shown a model that passes.
    """
    mjcf = require("brax.io.mjcf", "brax")
    validate = mjcf.validate_model
    with mock.patch.object(mjcf, "validate_model", lambda model: validate(_WithSolmix(model))):
        return env.reset(key)


class _WithSolmix:
    def __init__(self, model: Theirs) -> None:
        self._model = model
        self.geom_solmix = getattr(model, "geom_solmix", np.ones(1))

    def __getattr__(self, name: str) -> Theirs:
        return getattr(self._model, name)


def _is_playground(env: Theirs) -> bool:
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
