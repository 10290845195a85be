"""A JaxMARL environment as a team of ours."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from jaxgae.adapters.suites.foreign import Theirs, check_name, checked_kwargs, gymnax_space
from jaxgae.adapters.suites.jaxmarl_families import family_of
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.records import Record
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Key, Numbers, PyTree

_WORLD = "world_state"


class TeamState(Record):
    inner: EnvState
    present: jax.Array


class FromJaxMarl:
    """The mean reward of those present is the group's, and each keeps its difference from that.

    So a member earns what JaxMARL pays it, and a reward that all receive counts once for the team.
    """

    def __init__(self, env: Theirs) -> None:
        self._env, self._family = env, family_of(env)
        self._members = self._family.members()
        seen, _ = jax.eval_shape(env.reset, jax.random.key(0))
        self.critic_only = (_WORLD,) if _WORLD in seen else ()
        self.observation_spaces = {own: self._observation_space(own, seen) for own in self._members}
        self.action_spaces = {own: _space(env.action_space(own)) for own in self._members}
        # Opponents may have equal spaces, as "ally_0" and "enemy_0" do, but not one policy.
        roles = {own: own.rstrip("0123456789").rstrip("_") for own in self._members}
        self.member_roles = roles if len(set(roles.values())) > 1 else None

    def reset(self, key: Key) -> tuple[TeamState, TimeStep]:
        seen, inner = self._env.reset(key)
        state = TeamState(inner=inner, present=jnp.ones(len(self._members), bool))
        return state, self._view(state, seen)

    def step(self, key: Key, state: TeamState, action: Action) -> tuple[TeamState, TimeStep]:
        seen, inner, rewards, dones, info = self._family.step(key, state.inner, action)
        terminated = dones["__all__"] & self._family.is_final(inner)
        truncated = dones["__all__"] & ~terminated
        left = self._family.has_left(inner, self._stacked(dones), truncated)
        reward = self._stacked(rewards).astype(jnp.float32)
        shared = _mean(reward, state.present) if self._family.shares_rewards else 0.0
        state = TeamState(inner=inner, present=state.present & ~left)
        return state, self._view(state, seen).replace(
            reward=reward - shared,
            group_reward=shared,
            terminated=terminated,
            truncated=truncated,
            info={name: self._stacked(x) if self._by_member(x) else x for name, x in info.items()},
        )

    def render(self, state: TeamState) -> Numbers:
        return self._family.render(jax.device_get(state.inner))

    def _view(self, state: TeamState, seen: PyTree) -> TimeStep:
        observation = {own: seen[own] for own in self._members}
        if self.critic_only:
            world = {_WORLD: seen[_WORLD]}
            observation = {own: {"observation": x} | world for own, x in observation.items()}
        # Some give masks for continuous actions too.
        choosers = [own for own, x in self.action_spaces.items() if not isinstance(x, spaces.Box)]
        masks = self._family.masks(state.inner) if choosers else None
        mask = None if masks is None else {own: masks[own] > 0 for own in choosers}
        return TimeStep(observation=observation, action_mask=mask, present=state.present)

    def _observation_space(self, name: str, seen: PyTree) -> Space:
        """Several families declare shapes and bounds that their observations do not have."""
        declared = self._env.observation_space(name)
        own = _unbounded(seen[name]) if type(declared).__name__ == "Box" else _space(declared)
        if not self.critic_only:
            return own
        return spaces.Dict({"observation": own, _WORLD: _unbounded(seen[_WORLD])})

    def _by_member(self, value: PyTree) -> bool:
        return isinstance(value, dict) and value.keys() >= set(self._members)

    def _stacked(self, values: PyTree) -> jax.Array:
        return jnp.stack([values[name] for name in self._members])


def adapt(env: Theirs) -> FromJaxMarl:
    while any(kind.__name__ == "JaxMARLWrapper" for kind in type(env).__mro__):
        kind = type(env)
        if not (kind.__module__.startswith("jaxmarl.") and kind.__name__.endswith("LogWrapper")):
            raise ConfigError(
                f"remove {kind.__name__}: its step resets, which loses an episode's last "
                "observation. Override step_env in a subclass of the environment instead"
            )
        env = env._env
    return FromJaxMarl(env)


def make(name: str, /, **kwargs: object) -> Theirs:
    jaxmarl = require("jaxmarl", "jaxmarl")
    check_name("JaxMARL", name, jaxmarl.registered_envs)
    if "SMAX" in name and isinstance(scenario := kwargs.get("scenario"), str):
        scenarios = require("jaxmarl.environments.smax.smax_env", "jaxmarl").MAP_NAME_TO_SCENARIO
        check_name("SMAX", scenario, scenarios)
        kwargs["scenario"] = scenarios[scenario]
    if name == "overcooked" and isinstance(kwargs.get("layout"), str):
        layouts = require("jaxmarl.environments", "jaxmarl").overcooked_layouts
        check_name("Overcooked", str(kwargs["layout"]), layouts)
        kwargs["layout"] = layouts[kwargs["layout"]]
    with checked_kwargs():
        try:
            return jaxmarl.make(name, **kwargs)
        except (AssertionError, ImportError, KeyError, NotImplementedError, ValueError) as error:
            raise ConfigError(f"JaxMARL cannot make {name}: {error}") from error


def _mean(reward: jax.Array, present: jax.Array) -> jax.Array:
    """Those who have left are left out, since the team's total drops their differences."""
    # From one of them, so that the mean of equal numbers is exactly that number.
    first = reward[present.argmax()]
    return first + jnp.sum(reward - first, where=present) / jnp.maximum(present.sum(), 1)


def _unbounded(value: jax.ShapeDtypeStruct) -> Space:
    return spaces.Box(-np.inf, np.inf, value.shape)


def _space(space: Theirs) -> Space:
    if type(space).__name__ == "MultiDiscrete":
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    return gymnax_space(space)
