"""Maintenance: when to repair a machine by its condition, or replace a part by its age."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from gymnasium import spaces

from jaxgae.core.records import is_traced
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key, Numbers
from jaxgae.envs.parameters import Parameterised
from jaxgae.envs.variates import categorical, exponential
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
    observation_names: ClassVar = ("condition",)
    action_names: ClassVar = ("run", "repair")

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


class Replacement(Parameterised):
    """A step is one part's service: until it fails, or reaches the age that the action plans.

    Every part is new, so the observation is always 0.

    Attributes:
        life_scale: The scale of the Weibull distribution of a part's life.
        life_shape: Its shape; above 1, parts wear out.
        ages: [action] the planned age.
        planned_cost: Paid at the end of a step that reaches its planned age.
        failure_cost: Paid at the end of any other step.

    A learner that counts steps sees only the cost of each part, and so replaces it far too early:

    >>> from jaxgae import exact
    >>> from jaxgae.envs import Replacement
    >>> env = Replacement()
    >>> for tables in (env.tables(), env.tables().per_step()):
    ...     print(int(env.ages[exact.solve(tables, objective="average").policy[0]]))
    500
    100
    """

    life_scale: float = 1000.0
    life_shape: float = 2.5
    ages: Numbers = tuple(range(100, 1501, 100))
    planned_cost: float = 1.0
    failure_cost: float = 5.0

    reward_at: ClassVar[str] = "end"

    def __post_init__(self) -> None:
        self._check_numbers("positive", "life_scale", "life_shape")
        self._check_numbers("positive", "ages", shape=(None,))
        self._check_numbers("non-negative", "planned_cost", "failure_cost")

    @property
    def observation_space(self) -> spaces.Discrete:
        """Always 0."""
        return spaces.Discrete(1)

    @property
    def action_space(self) -> spaces.Discrete:
        """An index into `ages`."""
        return spaces.Discrete(self.ages.shape[-1])

    @property
    def action_names(self) -> list[str] | None:
        """The planned ages, unless they are traced."""
        return None if is_traced(self.ages) else [f"at_age_{age:g}" for age in self.ages.tolist()]

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start with a new part."""
        state = jnp.int32(0)
        return state, TimeStep(observation=state)

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Run one part until it fails or reaches its planned age, and pay to replace it."""
        life = self.life_scale * exponential(jax.random.uniform(key), 1.0) ** (1 / self.life_shape)
        age = jnp.asarray(self.ages)[action]
        cost = jnp.where(life < age, self.failure_cost, self.planned_cost)
        return state, TimeStep(observation=state, reward=-cost, duration=jnp.minimum(life, age))

    def tables(self) -> Tables:
        """Return the problem for the exact solver.

        Cost and duration both depend on whether the part fails, so the tables have a state for
        each outcome: 0 after a planned change and 1 after a failure. The two are worth the same.
        """
        ages, scale, shape = np.asarray(self.ages), float(self.life_scale), float(self.life_shape)
        hazards = (ages / scale) ** shape
        failing = np.maximum(-np.expm1(-hazards), np.finfo(float).tiny)

        def by_outcome(planned: Numbers, failed: Numbers) -> np.ndarray:
            table = np.empty((len(ages), 2, 2))
            table[..., 0].T[:], table[..., 1].T[:] = planned, failed
            return table

        def discounts(rate: float) -> np.ndarray:
            def at_quantile(share: float) -> np.ndarray:
                return np.exp(-rate * scale * (-np.log1p(-share * failing)) ** (1 / shape))

            on_failure, _ = scipy.integrate.quad_vec(at_quantile, 0, 1, epsrel=1e-12)
            return by_outcome(np.exp(-rate * ages), np.minimum(on_failure, 1))

        order = 1 + 1 / shape
        failure_age = (
            scale * scipy.special.gamma(order) * scipy.special.gammainc(order, hazards) / failing
        )
        return Tables(
            transitions=by_outcome(np.exp(-hazards), failing),
            rewards=-by_outcome(self.planned_cost, self.failure_cost),
            durations=by_outcome(ages, failure_age),
            reward_at=self.reward_at,
            duration_law=discounts,
        )

    def table_observations(self) -> np.ndarray:
        """Return the observation of each state of `tables`, in order."""
        return np.zeros(2, np.int32)
