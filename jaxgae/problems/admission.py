"""Admission control: which arriving jobs to take, with one server or several."""

import itertools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae.core.timestep import TimeStep, numbered
from jaxgae.core.types import Key, Numbers
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.envs.variates import categorical, exponential
from jaxgae.exact import Tables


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
    observation_names: ClassVar = ("offer",)
    action_names: ClassVar = ("reject", "accept")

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


class Admission(Parameterised):
    """Reject (0) or admit (1) a job that has found a free server; other arrivals are lost.

    State and observation are the number of jobs of each class in service, then the class of
    the arrival. The run starts with every server free. A step's info counts the jobs admitted of
    each class, from `admitted_1` up.

    Attributes:
        servers: How many jobs can be served at once.
        arrival_rates: [class] the rates of the Poisson streams.
        service_rates: [class] the rates of the exponential service times.
        pay: [class] earned on admission.

    Class 1 pays double but holds a server 20 times as long, so admitting everyone halves the rate:

    >>> from jaxgae import exact
    >>> from jaxgae.envs import Admission
    >>> tables = Admission().tables()
    >>> round(exact.solve(tables, objective="average").reward_rate, 3)
    1.036
    >>> round(exact.evaluate(tables, [1] * tables.num_states, objective="average").reward_rate, 3)
    0.542
    """

    servers: int = static(default=4)
    arrival_rates: Numbers = (1.0, 1.0)
    service_rates: Numbers = (1.0, 0.05)
    pay: Numbers = (1.0, 2.0)

    reward_at: ClassVar[str] = "start"
    action_names: ClassVar = ("reject", "admit")

    def __post_init__(self) -> None:
        self._check_count("servers")
        self._check_numbers("positive", "arrival_rates", shape=(None,))
        self._check_numbers("positive", "service_rates", shape=(self._classes,))
        self._check_numbers("finite", "pay", shape=(self._classes,))

    @property
    def observation_space(self) -> spaces.MultiDiscrete:
        """The number of jobs of each class in service, then the class of the arrival."""
        return spaces.MultiDiscrete([self.servers] * self._classes + [self._classes])

    @property
    def observation_names(self) -> list[str]:
        """Classes are counted from 0, as the arrival's is."""
        return [*(f"serving_class_{job}" for job in range(self._classes)), "arriving_class"]

    @property
    def action_space(self) -> spaces.Discrete:
        """Reject (0) or admit (1)."""
        return spaces.Discrete(2)

    def reset(self, key: Key) -> tuple[jax.Array, TimeStep]:
        """Start at the first arrival, with every server free."""
        arrival = categorical(jax.random.uniform(key), self.arrival_rates)
        state = jnp.append(jnp.zeros(self._classes, jnp.int32), arrival)
        info = numbered("admitted", jnp.zeros(self._classes))
        return state, TimeStep(observation=state, info=info)

    def step(self, key: Key, state: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        """Answer the arrival, and wait for the next one that finds a free server."""
        uniforms = jax.random.uniform(key, (self.servers + 2,))
        admitted = (action == 1) & (jnp.arange(self._classes) == state[-1])
        busy = state[:-1] + admitted
        ends, server = jnp.cumsum(busy), jnp.arange(self.servers)[:, None]
        serving = (ends - busy <= server) & (server < ends)  # [server, class]

        # Times are memoryless, so each step can draw afresh what is left of every job.
        left = jnp.where(serving, exponential(uniforms[2:, None], self.service_rates), 0.0)
        until_free = left.sum(1).min()
        duration = until_free + exponential(uniforms[0], jnp.sum(self.arrival_rates))
        busy = jnp.sum(left > duration, axis=0, dtype=jnp.int32)
        state = jnp.append(busy, categorical(uniforms[1], self.arrival_rates))
        reward = jnp.sum(jnp.where(admitted, self.pay, 0.0))
        info = numbered("admitted", admitted.astype(float))
        return state, TimeStep(observation=state, reward=reward, duration=duration, info=info)

    def tables(self) -> Tables:
        """Return the problem for the exact solver, with the states of `table_observations`."""
        loads = self._loads()
        position = {tuple(load): index for index, load in enumerate(loads)}
        one_job = np.eye(self._classes, dtype=int)
        arrival_rates = np.asarray(self.arrival_rates, float)

        # Between decisions the load only falls, until an arrival finds a free server.
        leaving = np.diag(np.where(loads.sum(1) < self.servers, arrival_rates.sum(), 0))
        for index, job in zip(*np.nonzero(loads), strict=True):
            rate = loads[index, job] * float(self.service_rates[job])
            leaving[index, index] += rate
            leaving[index, position[tuple(loads[index] - one_job[job])]] -= rate

        states = self.table_observations()
        busy, arrival = states[:, :-1], states[:, -1]
        after = np.array(
            [
                [position[tuple(load)] for load in busy + admit * one_job[arrival]]
                for admit in (0, 1)
            ]
        )

        def time_at_loads(rate: float) -> np.ndarray:
            """[action, state, load] the discounted time spent at each load during the step."""
            # The inverse is non-negative but for rounding.
            return np.maximum(np.linalg.inv(leaving + rate * np.eye(len(loads))), 0)[after]

        def discounted_transitions(rate: float) -> np.ndarray:
            return time_at_loads(rate)[..., after[0]] * arrival_rates[arrival]

        transitions = discounted_transitions(0)
        return Tables(
            transitions=transitions,
            rewards=np.outer([0, 1], np.asarray(self.pay)[arrival]),
            durations=time_at_loads(0).sum(-1),
            duration_law=lambda rate: np.minimum(
                discounted_transitions(rate) / np.where(transitions > 0, transitions, 1), 1
            ),
            info=numbered("admitted", [np.outer([0.0, 1.0], job[arrival]) for job in one_job]),
        )

    def table_observations(self) -> np.ndarray:
        """Return the observation of each state of `tables`, in order."""
        loads = [load for load in self._loads() if load.sum() < self.servers]
        return np.array([[*load, job] for load in loads for job in range(self._classes)], np.int32)

    @property
    def _classes(self) -> int:
        return self.arrival_rates.shape[-1]

    def _loads(self) -> np.ndarray:
        """[load, class] every way to fill some of the servers."""
        counts = itertools.product(range(self.servers + 1), repeat=self._classes)
        return np.array([load for load in counts if sum(load) <= self.servers])
