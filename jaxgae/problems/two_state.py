"""The smallest semi-Markov decision problem, given as tables."""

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


class TwoState(Parameterised):
    """Two states, which are observed, and two actions; the run starts in state 0.

    The defaults are from the code for Gosavi's *Simulation-Based Optimization*.

    Attributes:
        transitions: [action, state, next state] probabilities.
        rewards: [action, state, next state], paid at the decision.
        durations: [action, state, next state].

    The policy that earns most per step earns less than a tenth of the best rate per unit of time:

    >>> from jaxgae import exact
    >>> from jaxgae.envs import TwoState
    >>> tables = TwoState().tables()
    >>> best = exact.solve(tables, objective="average")
    >>> best.policy.tolist(), round(best.reward_rate, 3)
    ([0, 1], 2.104)
    >>> per_step = exact.solve(tables.per_step(), objective="average").policy
    >>> scored = exact.evaluate(tables, per_step, objective="average")
    >>> per_step.tolist(), round(scored.reward_rate, 3)
    ([1, 0], 0.18)
    """

    transitions: Numbers = (((0.7, 0.3), (0.4, 0.6)), ((0.9, 0.1), (0.2, 0.8)))
    rewards: Numbers = (((6, -5), (7, 12)), ((10, 17), (-14, 13)))
    durations: Numbers = (((1, 5), (120, 60)), ((50, 75), (7, 2)))

    reward_at: ClassVar[str] = "start"
    observation_names: ClassVar = ("state",)

    def __post_init__(self) -> None:
        self._check_numbers("probabilities that sum to 1", "transitions", shape=(2, 2, 2))
        self._check_numbers("finite", "rewards", shape=(2, 2, 2))
        self._check_numbers("non-negative", "durations", shape=(2, 2, 2))

    @property
    def observation_space(self) -> spaces.Discrete:
        """The state, 0 or 1."""
        return spaces.Discrete(2)

    @property
    def action_space(self) -> spaces.Discrete:
        """Action 0 or 1."""
        return spaces.Discrete(2)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start in state 0."""
        state = jnp.int32(0)
        return state, TimeStep(observation=state)

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Draw the next state, and read that move's reward and duration from the tables."""
        reached = categorical(jax.random.uniform(key), jnp.asarray(self.transitions)[action, state])
        return reached, TimeStep(
            observation=reached,
            reward=jnp.asarray(self.rewards)[action, state, reached],
            duration=jnp.asarray(self.durations)[action, state, reached],
        )

    def tables(self) -> Tables:
        """Return the problem for the exact solver."""
        return Tables(transitions=self.transitions, rewards=self.rewards, durations=self.durations)

    def table_observations(self) -> np.ndarray:
        """Return the observation of each state of `tables`, in order."""
        return np.arange(2, dtype=np.int32)
