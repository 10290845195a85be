"""Decisions that were made before, dealt out in the shape of a rollout."""

import dataclasses
from operator import itemgetter

import jax
import numpy as np

from jaxgae.core.records import Record
from jaxgae.core.types import Action, FlatMask, Observation


class Logged(Record):
    """Decisions [N], in the team's spaces. Each member's episode is a run of rows.

    `first` marks where one starts, and the last two are what a decision led to.
    """

    observation: Observation
    action_mask: FlatMask
    action: Action
    first: np.ndarray
    reward: np.ndarray
    duration: np.ndarray


@dataclasses.dataclass(frozen=True)
class Demonstrations:
    """`rows` has, for each member or the one agent, the rows that it learns from, in turn."""

    logged: Logged
    rows: list[np.ndarray]

    def batch(self, iteration: int, shape: tuple[int, ...]) -> tuple[Logged, Logged]:
        """Return rows [T, B, (A)], and those before them, of which only the outcomes are there.

        The lanes start evenly spread, and each goes on from where it was in the last batch.
        """
        steps, lanes = shape[0], shape[1] * len(self.rows)
        time = iteration * steps + np.arange(steps)[:, None]
        each = [
            own[(np.arange(place, lanes, len(self.rows)) * len(own) // lanes + time) % len(own)]
            for place, own in enumerate(self.rows)
        ]
        index = np.stack(each, -1).reshape(shape)
        outcomes = self.logged.replace(observation=None, action_mask=None)
        return jax.tree.map(itemgetter(index), self.logged), jax.tree.map(
            itemgetter(index - 1), outcomes
        )
