"""A JaxMARL environment as a team of ours."""

import contextlib
import io
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from jaxgae.adapters.suites.registry import Theirs, check_name, checked_kwargs, gymnax_space
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.programs import output_shapes
from jaxgae.core.records import Record
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Action, EnvState, Flags, Key, Mask, Numbers, PyTree

_WORLD = "world_state"


class TeamState(Record):
    inner: EnvState
    present: jax.Array


class FromJaxMarl:
    """The mean reward of those present is the group's, and each keeps its difference from that.

    So a member earns what JaxMARL pays it, and a reward that all receive counts once for the team.
    """

    def __init__(self, env: Theirs) -> None:
        self._env, self._family = env, _family_of(env)
        self._members = self._family.members()
        seen, _ = output_shapes(env.reset, jax.random.key(0))
        self.critic_only = (_WORLD,) if _WORLD in seen else ()
        self.observation_spaces = {
            name: self._observation_space(name, seen) for name in self._members
        }
        self.action_spaces = {name: _space(env.action_space(name)) for name in self._members}
        # Opponents may have equal spaces, as "ally_0" and "enemy_0" do, but not one policy.
        roles = {name: name.rstrip("0123456789").rstrip("_") for name in self._members}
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
        observation = {name: seen[name] for name in self._members}
        if self.critic_only:
            world = {_WORLD: seen[_WORLD]}
            observation = {name: {"observation": x} | world for name, x in observation.items()}
        # Some give masks for continuous actions too.
        choosers = [name for name, x in self.action_spaces.items() if not isinstance(x, spaces.Box)]
        masks = self._family.masks(state.inner) if choosers else None
        mask = None if masks is None else {name: masks[name] > 0 for name in choosers}
        return TimeStep(observation=observation, action_mask=mask, present=state.present)

    def _observation_space(self, name: str, seen: PyTree) -> Space:
        """Several families declare shapes and bounds that their observations do not have."""
        declared = self._env.observation_space(name)
        space = _unbounded(seen[name]) if type(declared).__name__ == "Box" else _space(declared)
        if not self.critic_only:
            return space
        return spaces.Dict({"observation": space, _WORLD: _unbounded(seen[_WORLD])})

    def _by_member(self, value: PyTree) -> bool:
        return isinstance(value, dict) and value.keys() >= set(self._members)

    def _stacked(self, values: PyTree) -> jax.Array:
        return jnp.stack([values[name] for name in self._members])


class Family:
    """The rules for a user's own environment, which those of the library refine."""

    # Whether each member's reward is, in the main, a copy of the team's.
    shares_rewards = True

    def __init__(self, env: Theirs) -> None:
        self.env = env

    def members(self) -> list[str]:
        return list(self.env.agents)

    def step(self, key: Key, state: EnvState, actions: dict[str, Action]) -> Theirs:
        return self.env.step_env(key, state, actions)

    def is_final(self, state: EnvState) -> Flags:
        """Whether an episode that ended in this state did so for another reason than time."""
        if hasattr(self.env, "max_steps") and hasattr(state, "step"):
            return state.step < self.env.max_steps
        return jnp.array(True)

    def has_left(self, state: EnvState, dones: jax.Array, truncated: Flags) -> Flags:
        return dones & ~truncated

    def masks(self, state: EnvState) -> dict[str, Mask] | None:
        try:
            return self.env.get_avail_actions(state)
        except NotImplementedError:
            return None

    def render(self, state: EnvState) -> Numbers:
        return None


class Endless(Family):
    """Only time ends these."""

    def is_final(self, state: EnvState) -> Flags:
        return jnp.array(False)


class Finite(Family):
    """Any deadline is a rule of the game, after which nothing could be earned."""

    def is_final(self, state: EnvState) -> Flags:
        return jnp.array(True)


class Particles(Endless):
    def render(self, state: EnvState) -> Numbers:
        drawing = require("jaxmarl.environments.mpe.mpe_visualizer", "jaxmarl")
        with contextlib.redirect_stdout(io.StringIO()):
            figure = drawing.MPEVisualizer(self.env, [state]).fig
        drawing.plt.close(figure)
        return _pixels(figure)


class ScriptedPrey(Particles):
    """The prey are listed as agents, but their actions are thrown away."""

    def members(self) -> list[str]:
        return list(self.env.adversaries)

    def step(self, key: Key, state: EnvState, actions: dict[str, Action]) -> Theirs:
        unused = dict.fromkeys(self.env.good_agents, actions[self.env.adversaries[0]])
        return super().step(key, state, actions | unused)


class Battle(Family):
    def step(self, key: Key, state: EnvState, actions: dict[str, Action]) -> Theirs:
        seen, state, rewards, dones, info = super().step(key, state, actions)
        allies, enemies = self._sides_alive(state)
        return seen, state, rewards, dones, info | {"won": allies & ~enemies}

    def is_final(self, state: EnvState) -> Flags:
        return ~jnp.logical_and(*self._sides_alive(state))

    def has_left(self, state: EnvState, dones: jax.Array, truncated: Flags) -> Flags:
        return dones

    def render(self, state: EnvState) -> Numbers:
        units = self._units(state)
        attacks = dict(zip(self.env.agent_ids, units.prev_attack_actions, strict=True))
        # The bullets are drawn halfway. The scripted enemy's class forwards this to the battle.
        moment = self.env.world_steps_per_env_step // 2
        return _drawn(
            lambda ax: self.env.init_render(ax, (None, units, attacks), moment, units.step)
        )

    def _units(self, state: EnvState) -> EnvState:
        return getattr(state, "state", state)

    def _sides_alive(self, state: EnvState) -> tuple[jax.Array, jax.Array]:
        alive, allies = self._units(state).unit_alive, self.env.num_allies
        return alive[:allies].any(), alive[allies:].any()


class Hanabi(Finite):
    def masks(self, state: EnvState) -> dict[str, Mask]:
        return self.env.get_legal_moves(state)


class Kitchen(Endless):
    def render(self, state: EnvState) -> Numbers:
        drawing = require("jaxmarl.viz.overcooked_visualizer", "jaxmarl").OvercookedVisualizer
        edge = self.env.agent_view_size - 2
        cooks = {"agent_dir_idx": state.agent_dir_idx, "agent_inv": state.agent_inv}
        return drawing._render_grid(state.maze_map[edge:-edge, edge:-edge], **cooks)


class SecondKitchen(Endless):
    _drawing: Theirs = None

    def render(self, state: EnvState) -> Numbers:
        # One for all frames, since each compiles for itself.
        drawings = require("jaxmarl.viz.overcooked_v2_visualizer", "jaxmarl")
        self._drawing = self._drawing or drawings.OvercookedV2Visualizer()
        return self._drawing._render_state(state, self.env.agent_view_size)


class Navigation(Family):
    """Each robot is paid for its own journey, and stops at its goal or in a collision."""

    shares_rewards = False

    def is_final(self, state: EnvState) -> Flags:
        return self._stopped(state).all()

    def has_left(self, state: EnvState, dones: jax.Array, truncated: Flags) -> Flags:
        return dones & self._stopped(state)

    def render(self, state: EnvState) -> Numbers:
        return _drawn(lambda axes: self.env.init_render(axes, state, lidar=False))

    def _stopped(self, state: EnvState) -> jax.Array:
        return state.goal_reached.astype(bool) | state.move_term | state.term


_FAMILIES: dict[str, type[Family]] = {
    "CoinGame": Finite,
    "EnemySMAX": Battle,
    "HanabiEnv": Hanabi,
    "JaxNav": Navigation,
    "Overcooked": Kitchen,
    "OvercookedV2": SecondKitchen,
    "SMAX": Battle,
    "SimpleFacmacMPE": ScriptedPrey,
    "SimpleMPE": Particles,
    "SwitchRiddle": Finite,
}
_STORM = "it does not give observations and rewards by agent, as the rest of JaxMARL does"
_REFUSED = {
    "InTheGrid": _STORM,
    "InTheGrid_2p": _STORM,
    "InTheMatrix": _STORM,
    "MABraxEnv": "JaxMARL has deprecated it. For one agent, use a brax: id",
}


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


def _family_of(env: Theirs) -> Family:
    for kind in type(env).__mro__:
        name = kind.__name__ if kind.__module__.startswith("jaxmarl.") else ""
        if name in _REFUSED:
            raise ConfigError(f"{type(env).__name__} is not supported: {_REFUSED[name]}")
        if name in _FAMILIES:
            return _FAMILIES[name](env)
    return Family(env)


def _drawn(draw: Callable[[Theirs], object]) -> np.ndarray:
    from matplotlib.figure import Figure

    figure = Figure((5, 5))
    draw(figure.add_subplot())
    return _pixels(figure)


def _pixels(figure: Theirs) -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
