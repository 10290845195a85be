"""Many schedules of one shop, sampled from a policy side by side.

A schedule read from its end is one for the shop whose jobs run backwards, with the same makespan.
A policy makes other mistakes there, so the samples with odd numbers are made backwards.
"""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core import backend, spaces
from jaxgae.core.programs import Program
from jaxgae.core.records import select
from jaxgae.core.types import Key, Numbers, PyTree
from jaxgae.envs.parameters import is_count
from jaxgae.models.agent import Agent, Weights

if TYPE_CHECKING:
    from jaxgae.problems.job_shop import Dispatcher, Floor, JobShop

# A batch has at most this many numbers in a table of its floors or a layer of its network.
_MOST_ENTRIES, _USUAL_WIDTH = 2**23, 64
# How sure of itself a policy is depends on its training, so the samples span these temperatures.
_COLDEST, _HOTTEST = 1.0, 3.0
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def agent_for(policy: Any, shop: "JobShop", samples: object) -> Agent:
    """Return the policy's agent for this shop's number of jobs, or say why it cannot sample."""
    if not is_count(samples):
        raise ValueError(f"samples must be a whole number of at least 1, got {samples!r}")
    if not isinstance(agent := getattr(policy, "_agent", None), Agent):
        raise ValueError("samples needs a trained policy: a rule has no probabilities to draw from")
    agent = agent.fitted_to(shop.observation_space)
    given = agent.observation_space, agent.actions.space
    needed = shop.observation_space, shop.action_space
    fits = list(map(spaces.identity, given)) == list(map(spaces.identity, needed))
    if agent.architecture.members or not fits:
        raise ValueError(f"this policy is for the spaces {given}, but the shop has {needed}")
    return agent


def best_starts(
    agent: Agent, weights: Weights, dispatcher: "Dispatcher", empty: "Floor", key: Key, samples: int
) -> np.ndarray:
    """Return the starts [J, O] of the sample with the least makespan. The first is greedy.

    A sample depends on its number alone, and not on how many there are or how they are batched.
    """

    def play(*arguments: PyTree) -> PyTree:
        floors = _played(agent, *arguments)
        makespans = floors.job_free.max(1)
        return makespans.min(), makespans.argmin(), floors.starts[makespans.argmin()]

    def best_among(numbers: np.ndarray) -> tuple[int, int, np.ndarray]:
        given = weights, dispatcher, forwards, backwards, key, numbers, _temperatures(numbers)
        makespan, place, starts = jax.device_get(program(*given))
        return makespan, numbers[place], starts

    forwards = jax.device_get(empty)
    backwards = forwards.replace(
        machines=_reversed(forwards, forwards.machines), times=_reversed(forwards, forwards.times)
    )
    jobs, operations = empty.times.shape
    room = max(_MOST_ENTRIES // (jobs * max(jobs, operations, _USUAL_WIDTH)), 1)
    size = math.ceil(samples / math.ceil(samples / room))
    program = Program(play, agent.identity, compiler_options=backend.compiler_options(1))
    batches = (np.arange(at, at + size).clip(max=samples - 1) for at in range(0, samples, size))
    _, number, starts = min(map(best_among, batches), key=lambda found: found[0])
    if number % 2:
        return _as_early_as_possible(forwards, -_reversed(forwards, starts + backwards.times))
    return starts


def _temperatures(numbers: np.ndarray) -> np.ndarray:
    """The first sample each way is greedy. The others cover the range evenly, on a log scale."""
    spread = _COLDEST * (_HOTTEST / _COLDEST) ** (numbers // 2 * _GOLDEN_RATIO % 1)
    return np.where(numbers > 1, spread, 0).astype(np.float32)


def _reversed(floor: "Floor", table: Numbers) -> np.ndarray:
    """Turn each job's row [J, O] around, and leave its padding at the end."""
    places, lengths = np.arange(table.shape[1]), floor.lengths[:, None]
    return np.take_along_axis(table, np.where(places < lengths, lengths - 1 - places, places), 1)


def _as_early_as_possible(floor: "Floor", late: np.ndarray) -> np.ndarray:
    """Return the earliest starts [J, O] that keep each machine's order under the starts `late`."""
    starts = np.full_like(late, -1)
    job_free, machine_free = np.zeros_like(floor.job_free), np.zeros_like(floor.machine_free)
    operations = map(tuple, np.argwhere(floor.machines >= 0))
    for at in sorted(operations, key=lambda at: (late[at], floor.times[at])):
        job, machine = at[0], floor.machines[at]
        starts[at] = max(job_free[job], machine_free[machine])
        job_free[job] = machine_free[machine] = starts[at] + floor.times[at]
    return starts


def _played(
    agent: Agent,
    weights: Weights,
    dispatcher: "Dispatcher",
    forwards: "Floor",
    backwards: "Floor",
    key: Key,
    numbers: Numbers,
    temperature: Numbers,
) -> "Floor":
    """Return the finished floors [B], with each choice drawn from softmax(logits / temperature)."""

    def noise(step: jax.Array, number: jax.Array, scale: jax.Array) -> PyTree:
        own = jax.random.fold_in(jax.random.fold_in(key, number), step)
        return jax.tree.map(lambda gumbel: scale * gumbel, agent.actions.noise(own, ()))

    def decide(step: jax.Array, carry: PyTree) -> PyTree:
        floors, context = carry
        drawn = jax.vmap(noise, (None, 0, 0))(step, numbers, temperature)
        choice = agent.decide(weights, context, drawn, "sample")
        floors, seen = jax.vmap(dispatcher.step)(floors, choice.action)
        return floors, context.replace(
            observation=seen.observation,
            action_mask=seen.action_mask,
            first=jnp.zeros_like(context.first),
            memory=choice.memory,
            previous=agent.previous(choice.sample, seen.reward, seen.duration),
        )

    floors = jax.vmap(lambda number: select(number % 2 == 1, backwards, forwards))(numbers)
    context = agent.start(jax.vmap(dispatcher.seen)(floors))
    return jax.lax.fori_loop(0, forwards.lengths.sum(), decide, (floors, context))[0]
