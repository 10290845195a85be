"""Choose the age at which to replace a part that wears out."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key, Numbers
from jaxgae.envs.parameters import Parameterised
from jaxgae.envs.variates import exponential
from jaxgae.exact import Tables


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
