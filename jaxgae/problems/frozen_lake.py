"""Cross a grid of ice without falling through."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import MAPS

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key
from jaxgae.envs.parameters import Parameterised, static

_MOVES = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]])  # left, down, right, up


class FrozenLake(Parameterised):
    """Gymnasium's FrozenLake-v1: move left (0), down (1), right (2) or up (3); the goal pays 1.

    State and observation are the cell's index, counted row by row.

    Attributes:
        desc: The map's rows, of S (a start), F (ice), H (a hole) and G (a goal).
        map_name: "4x4" or "8x8", used where `desc` is None.
        is_slippery: A move goes ahead or to either side, each with probability 1/3.

    On a map of your own, with firm ice, one move to the right wins:

    >>> import jax
    >>> from jaxgae.envs import FrozenLake
    >>> env = FrozenLake(desc=["SG", "HF"], is_slippery=False)
    >>> state, _ = env.reset(jax.random.key(0))
    >>> _, step = env.step(jax.random.key(1), state, 2)
    >>> int(step.observation), float(step.reward), bool(step.terminated)
    (1, 1.0, True)
    """

    desc: Sequence[str] | None = static(default=None)
    map_name: str | None = static(default="4x4")
    is_slippery: bool = static(default=True)
    max_episode_steps: int | None = static(default=100)

    reward_at: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        if self.desc is not None:
            self._store("desc", _checked_rows(self.desc))
        elif self.map_name not in list(MAPS):
            raise ValueError(f"map_name must be one of {list(MAPS)}, got {self.map_name!r}")
        self._check_flag("is_slippery")
        self._check_count("max_episode_steps", optional=True)

    @property
    def observation_space(self) -> spaces.Discrete:
        """The cell's index, counted row by row."""
        return spaces.Discrete(self._grid.size)

    @property
    def action_space(self) -> spaces.Discrete:
        """Move left (0), down (1), right (2) or up (3)."""
        return spaces.Discrete(4)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start on one of the map's S cells, each as likely."""
        starts = jnp.asarray(np.flatnonzero(self._grid == "S"), jnp.int32)
        cell = starts[0] if len(starts) == 1 else starts[_below(key, len(starts))]
        return cell, TimeStep(observation=cell)

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Move one cell; a hole or a goal ends the episode."""
        direction = (action + _below(key, 3) + 3) % 4 if self.is_slippery else action
        cell = jnp.asarray(self._neighbours(), jnp.int32)[state, direction]
        letters = self._grid.ravel()
        return cell, TimeStep(
            observation=cell,
            reward=jnp.asarray(letters == "G", float)[cell],
            terminated=jnp.asarray(np.isin(letters, ["G", "H"]))[cell],
        )

    @property
    def _grid(self) -> np.ndarray:
        return np.array([list(row) for row in self.desc or MAPS[str(self.map_name)]])

    def _neighbours(self) -> np.ndarray:
        """[cell, direction] the cell that a move reaches; the edge of the map blocks it."""
        shape = self._grid.shape
        reached = np.array(list(np.ndindex(shape)))[:, None] + _MOVES
        return np.ravel_multi_index((reached[..., 0], reached[..., 1]), shape, mode="clip")


def _below(key: Key, count: int) -> jax.Array:
    # A third of the cost of `randint`, which splits its key and draws twice.
    return (jax.random.uniform(key) * count).astype(jnp.int32)


def _checked_rows(desc: Iterable[Iterable[str]]) -> tuple[str, ...]:
    try:
        rows = () if isinstance(desc, str) else tuple("".join(row) for row in desc)
    except TypeError:
        rows = ()
    if len({len(row) for row in rows}) != 1:
        raise ValueError(f"desc must be a list of strings of equal length, got {desc!r}")
    letters = set("".join(rows))
    if "S" not in letters or not letters <= set("SFHG"):
        raise ValueError(f"desc must have an S, and only the letters S, F, H and G, got {desc!r}")
    return rows
