"""Two resources and two activities: the business processes of Middelhuis and others (2025)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxgae import TimeStep, exact
from jaxgae.envs.variates import categorical, exponential

# From observations and masks to actions: a rule takes one of each, and an `Act` a batch.
Rule = Act = Callable[[Any, Any], Any]


class Scenario(NamedTuple):
    times: tuple[float, float, float, float]  # the mean of each start: a on 1 and 2, then b
    in_series: bool = True  # whether a case needs a and then b, or else one of them, half each
    limits: tuple[int, int] = (160, 20)  # the longest queues in `tables`


SCENARIOS = {
    "low utilisation": Scenario((1.6, 1.4, 1.4, 1.6), limits=(70, 10)),
    "high utilisation": Scenario((2.0, 1.8, 1.8, 2.0)),
    "slow server": Scenario((1.4, 1.8, 1.6, 3.0)),
    "downstream": Scenario((1.6, 1.6, 1.8, 1.8), limits=(120, 10)),
    "N system": Scenario((np.inf, 2.4, 3.0, 2.0), in_series=False, limits=(45, 30)),
}
# The published score of their value iteration, and the half-width of its 95% interval, from the
# 300 episodes of each file in results/vi of github.com/jeroenmiddelhuis/BPO_rollouts.
VALUE_ITERATION = {
    "low utilisation": (5.65, 0.05),
    "high utilisation": (17.98, 0.56),
    "slow server": (11.71, 0.23),
    "downstream": (10.05, 0.20),
    "N system": (5.80, 0.06),
}
ARRIVAL_RATE = 0.5
FREE, A, B = range(3)
A_ON_1, A_ON_2, B_ON_1, B_ON_2, WAIT = range(5)
# In `tables`, a case that finds its queue full costs more than serving it would.
LOST_CASE_COST = 1e4
# `rate_of` lengthens each queue until it is full less often than this, within these sizes.
FULL_CHANCE, LONGEST_QUEUE, MOST_STATES = 1e-6, 600, 400_000
# A chain that restarts so seldom has one stationary law, whatever its closed classes.
RESTART_CHANCE = 1e-11


class Process(NamedTuple):
    """The fields are numbers in the environment, and NumPy columns in the exact methods."""

    waiting_a: Any
    waiting_b: Any
    first: Any  # what resource 1 is doing: FREE, A or B
    second: Any

    @property
    def open_cases(self) -> Any:
        return self.waiting_a + self.waiting_b + (self.first != FREE) + (self.second != FREE)

    def observed(self, xp: Any) -> Any:
        doing = [resource == activity for resource in self[2:] for activity in (A, B)]
        return xp.stack([*self[:2], *doing], -1).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Resources:
    """After each arrival or completion, start one free resource on one activity, or wait.

    The cost rate is the number of open cases, so by Little's law the mean cycle time is the cost
    rate over `ARRIVAL_RATE`. All times are exponential, nothing is preempted, and the queues have
    no cap. As in the publication, a second start must await the next event, and waiting is
    forbidden only if both resources are free and every queue that new cases join has one.
    """

    scenario: str = "slow server"

    observation_space = spaces.Box(0, np.array([np.inf] * 2 + [1] * 4, np.float32))
    observation_names = "waiting_a", "waiting_b", "a_on_1", "b_on_1", "a_on_2", "b_on_2"
    action_space = spaces.Discrete(5)
    action_names = "start_a_on_1", "start_a_on_2", "start_b_on_1", "start_b_on_2", "wait"
    reward_at = "spread"

    def __post_init__(self) -> None:
        if self.scenario not in SCENARIOS:
            raise ValueError(f"scenario must be one of {list(SCENARIOS)}, not {self.scenario!r}")

    def reset(self, key: jax.Array) -> tuple[Process, TimeStep]:
        state = Process(*jnp.zeros(4, jnp.int32))
        return state, self._seen(state)

    def step(self, key: jax.Array, state: Process, action: jax.Array) -> tuple[Process, TimeStep]:
        for_event, for_time = jax.random.uniform(key, (2,))
        reached, rate = self._next(for_event, state, action)
        duration = exponential(for_time, rate)
        cost = state.open_cases * duration
        return reached, self._seen(reached).replace(reward=-cost, duration=duration)

    def rules(self) -> dict[str, Rule]:
        """Return rules that never wait. Each takes the quickest of the starts that it prefers.

        In series, "b first" serves the oldest case first.
        """

        def by(ranks: np.ndarray) -> Rule:
            return jax.jit(lambda _, mask: jnp.where(mask, np.append(ranks, 99), np.inf).argmin())

        times, is_b = np.array(self._numbers.times), np.array([0, 0, 1, 1])
        return {"spt": by(times), "a first": by(times + 9 * is_b), "b first": by(times - 9 * is_b)}

    def tables(self) -> exact.Tables:
        """Return the problem for the exact solver, with the states of `table_observations`."""
        limits = self._numbers.limits
        states = _all_states(limits)
        allowed = self._mask(states, np).T
        steps = [
            self._moves(states, np.where(own, a, WAIT), limits) for a, own in enumerate(allowed)
        ]
        transitions, durations, lost = zip(*steps, strict=True)
        return exact.Tables(
            transitions=transitions,
            rewards=-states.open_cases * durations - LOST_CASE_COST * np.array(lost),
            durations=durations,
            reward_at=self.reward_at,
            duration_law="exponential",
            allowed=allowed,
        )

    def table_observations(self) -> np.ndarray:
        return _all_states(self._numbers.limits).observed(np)

    def rule_from(self, actions: np.ndarray) -> Rule:
        """Return the rule that takes these actions in the states of `tables`, and beyond them."""
        table = jnp.asarray(actions).reshape(_shape(self._numbers.limits))

        def rule(observation: jax.Array, action_mask: jax.Array) -> jax.Array:
            counts = observation.astype(int)
            doing = counts[2:].reshape(2, 2) @ np.array([A, B])
            return table.at[(*counts[:2], *doing)].get(mode="clip")

        return jax.jit(rule)

    def rate_of(self, act: Act) -> float:
        """Return the reward rate of `act` from an empty start, or -inf if a queue runs away."""
        limits = np.array([40, 10])
        while limits.max() <= LONGEST_QUEUE and np.prod(_shape(limits)) <= MOST_STATES:
            states = _all_states(limits)
            actions = np.asarray(act(states.observed(np), self._mask(states, np)))
            moves, durations, _ = self._moves(states, actions, limits)
            times = _long_run_shares(moves) * durations
            shares = times / times.sum()
            too_short = (np.array(states[:2]) == limits[:, None]) @ shares > FULL_CHANCE
            if not too_short.any():
                return -float(shares @ states.open_cases)
            limits = np.where(too_short, limits * 3 // 2, limits)
        return -np.inf

    def drained_cycle_times(self, act: Act, episodes: int, cases: int, seed: int) -> np.ndarray:
        """Return each episode's mean cycle time: `cases` arrive at an empty process, which drains.

        That is the published score. With no arrival left, two free resources may not both wait.
        """

        def step(carry: tuple, uniforms: jax.Array) -> tuple[tuple, None]:
            state, coming, cost = carry
            actions = act(state.observed(jnp), self._mask(state, jnp, coming > 0))
            reached, rate = jax.vmap(self._next)(uniforms, state, actions, coming > 0)
            arrived = reached.open_cases > state.open_cases
            # Expected durations give the same mean with less noise.
            return (reached, coming - arrived, cost + state.open_cases / rate), None

        def play(key: jax.Array) -> jax.Array:
            empty = Process(*jnp.zeros((4, episodes), jnp.int32))
            start = empty, jnp.full(episodes, cases), jnp.zeros(episodes)
            events = cases * (2 + self._numbers.in_series)
            return jax.lax.scan(step, start, jax.random.uniform(key, (events, episodes)))[0][2]

        return np.array(jax.jit(play)(jax.random.key(seed)), float) / cases

    @property
    def _numbers(self) -> Scenario:
        return SCENARIOS[self.scenario]

    def _seen(self, state: Process) -> TimeStep:
        return TimeStep(observation=state.observed(jnp), action_mask=self._mask(state, jnp))

    def _mask(self, state: Process, xp: Any, arriving: Any = True) -> Any:
        (has_a, has_b), free = (queue > 0 for queue in state[:2]), [x == FREE for x in state[2:]]
        starts = [has & own for has in (has_a, has_b) for own in free]
        pressed = xp.where(arriving, has_a & (has_b | self._numbers.in_series), has_a | has_b)
        mask = xp.stack([*starts, ~(pressed & free[0] & free[1])], -1)
        return mask & np.isfinite([*self._numbers.times, 0])

    def _events(
        self, state: Process, action: Any, arriving: Any = True
    ) -> tuple[list[Any], list[Process]]:
        """Return the rate of each event that may follow `action`, and the state after it."""
        # Tables also hold the states after a start that is never allowed, and must leave them.
        times, in_series = np.nan_to_num(self._numbers.times, posinf=1), self._numbers.in_series
        a_on_1, a_on_2, b_on_1, b_on_2 = (action == start for start in range(WAIT))
        a, b = state.waiting_a - (a_on_1 | a_on_2), state.waiting_b - (b_on_1 | b_on_2)
        first, second = (
            state.first + A * a_on_1 + B * b_on_1,
            state.second + A * a_on_2 + B * b_on_2,
        )
        share_of_a = 1.0 if in_series else 0.5
        rates = [
            arriving * ARRIVAL_RATE * share_of_a,
            arriving * ARRIVAL_RATE * (1 - share_of_a),
            (first == A) / times[A_ON_1] + (first == B) / times[B_ON_1],
            (second == A) / times[A_ON_2] + (second == B) / times[B_ON_2],
        ]
        return rates, [
            Process(a + 1, b, first, second),
            Process(a, b + 1, first, second),
            Process(a, b + (in_series & (first == A)), FREE * first, second),
            Process(a, b + (in_series & (second == A)), first, FREE * second),
        ]

    def _next(
        self, uniform: jax.Array, state: Process, action: jax.Array, arriving: Any = True
    ) -> tuple[Process, jax.Array]:
        """Return the state after the next event, and the rate of all events."""
        rates, reached = self._events(state, action, arriving)
        event = categorical(uniform, rates)
        return jax.tree.map(lambda *each: jax.lax.select_n(event, *each), *reached), sum(rates)

    def _moves(
        self, states: Process, actions: np.ndarray, limits: Any
    ) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
        """Return transitions, expected durations, and the chances that a case finds no room."""
        rates, reached = self._events(states, actions)
        durations, count = 1 / sum(rates), len(actions)
        chances = np.array([rate * durations for rate in rates])
        columns = [np.ravel_multi_index(each, _shape(limits), mode="clip") for each in reached]
        entries = chances.ravel(), (np.tile(np.arange(count), len(rates)), np.concatenate(columns))
        moves = sparse.csr_array(entries, (count, count))
        moves.eliminate_zeros()
        overflows = [
            (each.waiting_a > limits[0]) | (each.waiting_b > limits[1]) for each in reached
        ]
        return moves, durations, (chances * overflows).sum(0)


def _shape(limits: Any) -> tuple[int, ...]:
    return limits[0] + 1, limits[1] + 1, 3, 3


def _all_states(limits: Any) -> Process:
    return Process(*np.indices(_shape(limits)).reshape(4, -1))


def _long_run_shares(moves: sparse.csr_array) -> np.ndarray:
    """Return the share of the steps that each state has, in a chain that starts in state 0."""
    met = np.sort(csgraph.breadth_first_order(moves, 0, return_predecessors=False))
    staying = sparse.eye_array(len(met)) - (1 - RESTART_CHANCE) * moves[met][:, met]
    shares = np.zeros(moves.shape[0])
    shares[met] = linalg.spsolve(staying.T.tocsc(), RESTART_CHANCE * (met == 0))
    return shares
