"""One server and five queues, with switch-over times: polling that is too large to solve.

The numbers are our own. They were fixed before any rule was tuned or any policy was trained.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxgae import TimeStep
from jaxgae.envs.variates import categorical, exponential

ARRIVAL_RATES = np.array([0.05, 0.10, 0.15, 0.20, 0.25], np.float32)
HOLDING_COSTS = np.array([10, 5, 3, 2, 1], np.float32)
SERVICE_TIME = 1.0
QUEUES = np.arange(len(ARRIVAL_RATES))
# The actions before these switch to the queue of their number.
SERVE, WAIT = len(QUEUES), len(QUEUES) + 1
# More come to one queue in one step less than once in 10 ** 9 steps.
MOST_ARRIVALS = 12
# The config under which `jaxgae.compare` scores a policy.
SCORING = {"eval": {"episodes": 512, "warmup_steps": 1000, "max_steps": 8000}}

Observation = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class FiveQueues:
    """After each service, switch or awaited arrival, the server switches, serves or waits.

    It sees the queue lengths and its position. All times are exponential, the load is 0.75, nothing
    is preempted, and the queues have no cap. A job costs until its service ends. One key gives a
    service and a switch the same luck, so different policies share most of their random numbers.
    """

    switch_time: float = 1.0
    holding_costs: tuple[float, ...] = tuple(HOLDING_COSTS.tolist())

    observation_space = spaces.Dict(
        queues=spaces.Box(0, np.inf, QUEUES.shape), position=spaces.Discrete(len(QUEUES))
    )
    action_space = spaces.Discrete(WAIT + 1)
    action_names = *(f"switch_to_{queue}" for queue in QUEUES), "serve", "wait"
    reward_at = "spread"

    def reset(self, key: jax.Array) -> tuple[Observation, TimeStep]:
        state = {"queues": jnp.zeros(len(QUEUES), jnp.float32), "position": jnp.int32(0)}
        return state, _seen(state)

    def step(
        self, key: jax.Array, state: Observation, action: jax.Array
    ) -> tuple[Observation, TimeStep]:
        uniforms = jax.random.uniform(key, (1 + len(QUEUES),))
        serves, waits = action == SERVE, action == WAIT
        mean = jnp.select(
            [serves, waits], [SERVICE_TIME, 1 / ARRIVAL_RATES.sum()], self.switch_time
        )
        duration = mean * exponential(uniforms[0], 1.0)
        meanwhile = ~waits * _poisson(uniforms[1:], ARRIVAL_RATES * duration)
        awaited = waits & (categorical(uniforms[1], ARRIVAL_RATES) == QUEUES)
        served = serves & (state["position"] == QUEUES)
        # A job that arrives meanwhile is there for half of the step, on average.
        cost = duration * jnp.sum(np.array(self.holding_costs) * (state["queues"] + meanwhile / 2))
        state = {
            "queues": state["queues"] + meanwhile + awaited - served,
            "position": jnp.where(action < SERVE, action, state["position"]),
        }
        return state, _seen(state).replace(reward=-cost, duration=duration)


def _seen(state: Observation) -> TimeStep:
    mask = jnp.append(state["position"] != QUEUES, jnp.array([_has_work(state), True]))
    return TimeStep(observation=state, action_mask=mask)


def _has_work(observation: Observation) -> jax.Array:
    return observation["queues"][observation["position"]] > 0


def _poisson(uniforms: jax.Array, means: jax.Array) -> jax.Array:
    """Inverting the distribution is far cheaper than jax.random.poisson's loops."""
    chance, counts = jnp.exp(-means), jnp.zeros_like(means)
    for count in range(1, MOST_ARRIVALS + 1):
        uniforms -= chance
        counts += uniforms > 0
        chance *= means / count
    return counts


def _go_to_highest(observation: Observation, priorities: jax.Array) -> jax.Array:
    """Serve or switch to the queue with the highest priority of those with jobs, or else wait."""
    queues, position = observation["queues"], observation["position"]
    best = jnp.where(queues > 0, priorities, -jnp.inf).argmax()
    return jnp.select([~queues.any(), best == position], [WAIT, SERVE], best)


@jax.jit
def cyclic_exhaustive(observation: Observation, action_mask: jax.Array) -> jax.Array:
    """Empty this queue, and go round to the next that has jobs."""
    return _go_to_highest(observation, -((QUEUES - observation["position"]) % len(QUEUES)))


@jax.jit
def c_mu(observation: Observation, action_mask: jax.Array) -> jax.Array:
    """Serve the dearest job, which would be best if switches took no time."""
    return _go_to_highest(observation, jnp.asarray(HOLDING_COSTS))


@jax.jit
def index_rule(
    observation: Observation,
    action_mask: jax.Array,
    power: float = 1.0,
    delay: float = 2.0,
    patience: float = 0.0,
    batch: float = 2.0,
    loyalty: float = 1.0,
    crowding: float = 0.0,
) -> jax.Array:
    """Rank queues by the rate at which a visit removes cost, in the manner of Duenyas and Van Oyen.

    With holding costs c and lengths x, queue j has the index c_j ** power * x_j / (x_j + delay).
    From an empty queue the server goes to the highest, unless the cost rate c . x is at most
    `patience`. It leaves jobs at queue i only for a queue j with

        (c_j - c_i) x_j > batch c_j + loyalty c_i + crowding c . x.
    """
    queues, position = observation["queues"], observation["position"]
    here, cost_rate = jnp.asarray(HOLDING_COSTS)[position], jnp.sum(HOLDING_COSTS * queues)
    needed = batch * HOLDING_COSTS + loyalty * here + crowding * cost_rate
    has_work = _has_work(observation)
    calling = jnp.where(has_work, (HOLDING_COSTS - here) * queues > needed, cost_rate > patience)
    indices = calling * HOLDING_COSTS**power * queues / (queues + delay)
    return jnp.select([indices.any(), has_work], [indices.argmax(), SERVE], WAIT)


# The winner of experiments/rules.py.
BEST_RULE = jax.jit(
    functools.partial(
        index_rule,
        power=0.9468,
        delay=7.478,
        patience=0.2129,
        batch=0.3202,
        loyalty=9.141,
        crowding=0.05864,
    )
)
RULES = {"tuned index": BEST_RULE, "cyclic exhaustive": cyclic_exhaustive, "c-mu": c_mu}
