"""Repair a machine before it breaks: a control, in which durations hardly differ."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key, Numbers
from jaxgae.envs.parameters import Parameterised
from jaxgae.envs.variates import categorical
from jaxgae.exact import Tables


class Maintenance(Parameterised):
    """Run a machine for another day (0) or repair it (1), which makes it new (Tijms, ex. 6.1.1).

    State and observation are its condition, from 0 (new) to the last (broken). Whatever the
    action, a new machine runs and a broken one is repaired.

    Attributes:
        wear: [condition, next condition] a day's probabilities, with no row for broken.
        repair_costs: For each condition after new; paid as the repair starts.
        repair_times: For each condition after new, in days.

    It is best to repair from condition 3 on, and ignoring durations does no harm here:

    >>> from jaxgae import exact
    >>> from jaxgae.envs import Maintenance
    >>> tables = Maintenance().tables()
    >>> best = exact.solve(tables, objective="average")
    >>> best.policy[1:4].tolist(), round(best.reward_rate, 4)
    ([0, 0, 1], -0.4338)
    >>> exact.solve(tables.per_step(), objective="average").policy[1:4].tolist()
    [0, 0, 1]
    """

    wear: Numbers = (
        (0.9, 0.1, 0, 0, 0),
        (0, 0.8, 0.1, 0.05, 0.05),
        (0, 0, 0.7, 0.1, 0.2),
        (0, 0, 0, 0.5, 0.5),
    )
    repair_costs: Numbers = (7, 7, 5, 10)
    repair_times: Numbers = (1, 1, 1, 2)

    reward_at: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        self._check_numbers("probabilities that sum to 1", "wear", shape=(None, None))
        working, conditions = self.wear.shape
        if conditions != working + 1:
            raise ValueError(f"wear must have one more column than rows, got {self.wear.shape}")
        self._check_numbers("non-negative", "repair_costs", "repair_times", shape=(working,))

    @property
    def observation_space(self) -> spaces.Discrete:
        """The machine's condition, from new to broken."""
        return spaces.Discrete(self.wear.shape[-1])

    @property
    def action_space(self) -> spaces.Discrete:
        """Run (0) or repair (1)."""
        return spaces.Discrete(2)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start with a new machine."""
        condition = jnp.int32(0)
        return condition, TimeStep(observation=condition)

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Run for a day, or pay for a repair and wait until it is done."""
        repair = (state == len(self.wear)) | ((action == 1) & (state > 0))
        wear = jnp.take(self.wear, state, axis=0, mode="clip")
        condition = jnp.where(repair, 0, categorical(jax.random.uniform(key), wear))
        return condition, TimeStep(
            observation=condition,
            reward=jnp.where(repair, -jnp.asarray(self.repair_costs)[state - 1], 0.0),
            duration=jnp.where(repair, jnp.asarray(self.repair_times)[state - 1], 1.0),
        )

    def tables(self) -> Tables:
        """Return the problem for the exact solver. A state is a condition."""
        conditions = self.table_observations()
        repair = np.stack([conditions == conditions[-1], conditions > 0])
        to_new = conditions == 0
        return Tables(
            transitions=np.where(repair[..., None], to_new, np.vstack([self.wear, to_new])),
            rewards=np.where(repair, -np.append(0, self.repair_costs), 0),
            durations=np.where(repair, np.append(1, self.repair_times), 1),
        )

    def table_observations(self) -> np.ndarray:
        """Return the observation of each state of `tables`, in order."""
        return np.arange(self.wear.shape[-1], dtype=np.int32)
