"""Choose which jobs are worth a server's time."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key, Numbers
from jaxgae.envs.parameters import Parameterised
from jaxgae.envs.variates import categorical, exponential
from jaxgae.exact import Tables
from jaxgae.problems.figures import numbered


class JobSelection(Parameterised):
    """An idle server rejects (0) or accepts (1) an offer, and misses offers while it works.

    State and observation are the type of the offer. A step lasts until the next offer that
    finds the server idle. Its info counts the jobs taken of each type, from `accepted_1` up.

    Attributes:
        offer_rate: The rate of the Poisson stream of offers.
        probabilities: [type] the share of the offers.
        pay: [type] earned on acceptance.
        work_times: [type] how long the job keeps the server busy.

    It is best to take only the short job, which pays 4 for a mean wait of 2 and work of 1. A
    learner that counts steps takes every job:

    >>> from jaxgae import exact
    >>> from jaxgae.envs import JobSelection
    >>> tables = JobSelection().tables()
    >>> best = exact.solve(tables, objective="average")
    >>> best.policy.tolist(), round(best.reward_rate, 3)
    ([1, 0, 0], 1.333)
    >>> exact.solve(tables.per_step(), gamma=0.99).policy.tolist()
    [1, 1, 1]
    """

    offer_rate: float = 1.0
    probabilities: Numbers = (0.5, 0.3, 0.2)
    pay: Numbers = (4.0, 6.0, 10.0)
    work_times: Numbers = (1.0, 10.0, 40.0)

    reward_at: ClassVar[str] = "start"

    def __post_init__(self) -> None:
        self._check_numbers("positive", "offer_rate")
        self._check_numbers("probabilities that sum to 1", "probabilities", shape=(None,))
        self._check_numbers("finite", "pay", shape=self.probabilities.shape)
        self._check_numbers("non-negative", "work_times", shape=self.probabilities.shape)

    @property
    def observation_space(self) -> spaces.Discrete:
        """The type of the offer."""
        return spaces.Discrete(self.probabilities.shape[-1])

    @property
    def action_space(self) -> spaces.Discrete:
        """Reject (0) or accept (1)."""
        return spaces.Discrete(2)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start idle, facing an offer."""
        offer = categorical(jax.random.uniform(key), self.probabilities)
        none = jnp.zeros(len(self.probabilities))
        return offer, TimeStep(observation=offer, info=numbered("accepted", none))

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Answer the offer, do any work, and wait for the next offer."""
        for_wait, for_offer = jax.random.uniform(key, (2,))
        accepted = action == 1
        work = jnp.where(accepted, jnp.asarray(self.work_times)[state], 0.0)
        offer = categorical(for_offer, self.probabilities)
        taken = accepted & (jnp.arange(len(self.probabilities)) == state)
        return offer, TimeStep(
            observation=offer,
            reward=jnp.where(accepted, jnp.asarray(self.pay)[state], 0.0),
            duration=work + exponential(for_wait, self.offer_rate),
            info=numbered("accepted", taken.astype(float)),
        )

    def tables(self) -> Tables:
        """Return the problem for the exact solver. A state is a type of offer."""
        accepted = np.array([[0.0], [1.0]])
        work, offer_rate = accepted * np.asarray(self.work_times), float(self.offer_rate)
        return Tables(
            transitions=np.tile(np.asarray(self.probabilities), (*work.shape, 1)),
            rewards=accepted * np.asarray(self.pay),
            durations=work + 1 / offer_rate,
            duration_law=lambda rate: np.exp(-rate * work) * offer_rate / (offer_rate + rate),
            info=numbered("accepted", accepted * np.eye(work.shape[1])[:, None]),
        )

    def table_observations(self) -> np.ndarray:
        """Return the observation of each state of `tables`, in order."""
        return np.arange(len(self.probabilities), dtype=np.int32)
