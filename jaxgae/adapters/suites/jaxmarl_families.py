"""What JaxMARL's interface leaves open: why an episode ended, who has left, and how to draw it."""

import contextlib
import io
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.adapters.suites.foreign import Theirs
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.types import Action, EnvState, Flags, Key, Mask, Numbers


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
    "CoinGame": Endless,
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


def family_of(env: Theirs) -> Family:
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
