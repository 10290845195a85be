"""What some random steps show of an environment, for the defaults that its spec cannot give."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box

from jaxgae.api.agents import agent_by_kind
from jaxgae.config import Config
from jaxgae.core import spaces
from jaxgae.core.backend import compiler_options
from jaxgae.core.keys import KeyBits, key_shape
from jaxgae.core.programs import Program
from jaxgae.core.spec import Spec
from jaxgae.core.types import EnvParameters, PyTree
from jaxgae.envs.driver import Driver
from jaxgae.learners.collector import Collector, PolicyActor, Position
from jaxgae.learners.faults import first_fault, raise_fault
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Agent, Weights, bare_agent
from jaxgae.models.sets import chosen_set, set_leaves

# Enough for a mean duration. After that, each environment looks this far for an episode's end.
_DECISIONS, _MOST_STEPS = 4096, 1024
# A simulator may be slow, so the survey takes at most this share of a run's steps, or one block.
_SHARE, _BLOCK_STEPS = 1 / 16, 16
# In standard deviations between environments. A queue that is stable or nearly so spreads out about
# as fast as it grows.
_RUNAWAY_FALL, _FEWEST_ENVS = 4, 4
# A count comes near 0, is more than a flag, and starts small, though random play may let it grow.
_NEAR_ZERO, _BEYOND_FLAGS, _LARGEST_START = 10, 3, 200
# Each count is three inputs.
_MOST_COUNTS = 100


class Findings(NamedTuple):
    """What random decisions came to.

    Attributes:
        duration, reward: Their mean duration, and the mean size of their rewards.
        rewarded: The share of them with a reward other than 0.
        terminates: Some episode terminated.
        has_goal: Some did at a step where others did not, as at a goal or a crash.
        goes_on: No episode ended, even at a time limit.
        runs_away: No episode ended, and the reward rate kept falling in all environments alike.
        counts: The boxes of the observation that held whole numbers from near 0 up, as queues do.
    """

    duration: float
    reward: float
    rewarded: float
    terminates: bool
    has_goal: bool
    goes_on: bool
    runs_away: bool
    counts: tuple[str, ...]


Surveyed = dict[bytes, Findings]


class Survey:
    """Takes the same random steps at every call, so a seed never changes what is chosen.

    `found` has the findings so far by the environment's parameters, and may be an earlier survey's.
    """

    def __init__(self, config: Config, driver: Driver, found: Surveyed | None = None) -> None:
        if config.network.choose_from is None:
            agent = bare_agent(driver.spec)
        else:
            agent = agent_by_kind(config, driver.spec, _choosing_rows)
        collector = Collector(driver, PolicyActor(agent, "random"), _BLOCK_STEPS)
        self._num_envs, self._agent = driver.num_envs, agent
        self._most_steps = min(_SHARE * config.total_steps / driver.num_envs, _MOST_STEPS)
        space, possible = driver.spec.observation_space, possible_counts(driver.spec)

        def read(rows: Rollout) -> PyTree:
            real, steps = rows.step_counts > 0, rows.timestep
            paid = abs(rows.total_reward)
            alone = steps.terminated & ~steps.terminated.all(1, keepdims=True)
            amounts = real, steps.duration, paid, paid > 0, steps.terminated, alone, rows.done
            parts = zip(
                spaces.named_leaves(space), spaces.leaves(space, steps.observation), strict=True
            )
            seen = {name: x for (name, _), (_, x) in parts if name in possible}
            paced = rows.total_reward, steps.duration
            return [x.sum(where=real) for x in amounts], paced, seen, first_fault(agent, rows)

        def start(parameters: EnvParameters, bits: KeyBits) -> Position:
            return collector.start(parameters, bits.keys())

        def block(
            weights: Weights, parameters: EnvParameters, at: Position, bits: KeyBits
        ) -> PyTree:
            at, rows = collector(weights, parameters, at, bits.keys())
            return at, self._read(rows)

        def compiled(function: Callable) -> Callable:
            return Program(function, collector.identity, compiler_options=compiler_options(0))

        self._start = compiled(start) if collector.compiled else start
        self._block = compiled(block) if collector.compiled else block
        self._read = read if collector.compiled else compiled(read)
        self.found = dict(found or {})

    def __call__(self, parameters: EnvParameters) -> Findings | None:
        """Return None for an environment that was made from traced values, and so cannot run."""
        try:
            values = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(parameters))
            if values not in self.found:
                # An algorithm may be made inside a function that is being compiled.
                with jax.core.eval_context():
                    self.found[values] = self._measured(parameters)
        except (jax.errors.TracerArrayConversionError, jax.errors.UnexpectedTracerError):
            return None
        return self.found[values]

    def _measured(self, parameters: EnvParameters) -> Findings:
        # Random actions ignore the weights, which are slow to draw.
        shapes = Program(self._agent.init, self._agent.identity).trace(key_shape()).out_info
        weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        position = self._start(parameters, KeyBits.seeded(0))
        totals, paces, ranges = np.zeros(7), [], collections.defaultdict(list)
        for steps in range(0, max(int(self._most_steps), 1), _BLOCK_STEPS):
            position, block = self._block(weights, parameters, position, KeyBits.seeded(1 + steps))
            amounts, paced, seen, fault = jax.device_get(block)
            raise_fault(fault, steps, "acting at random")
            totals += amounts
            paces.append(np.sum(paced, 1, float))
            for name, x in seen.items():
                ranges[name].append((x.min((0, 1)), x.max(), np.all(x == x.round())))
            decisions, *sums, terminations, alone, endings = totals.tolist()
            if decisions >= _DECISIONS and endings >= self._num_envs:
                break
        counts = tuple(name for name, own in ranges.items() if _are_counts(*zip(*own, strict=True)))
        runs_away = not endings and _keeps_falling(np.array(paces))
        flags = terminations > 0, alone > 0, not endings, runs_away
        return Findings._make([*(x / decisions for x in sums), *flags, counts])


def _keeps_falling(paces: np.ndarray) -> bool:
    """`paces` is [blocks, 2, environments]: what each earned, and how long that took."""
    earned, elapsed = np.stack([part.sum(0) for part in np.array_split(paces, 4)], 1)
    if paces.shape[-1] < _FEWEST_ENVS or not elapsed.all():
        return False
    rates = earned / elapsed
    means = rates.mean(1)
    # Rounding must not pass for a fall where all environments earn alike.
    spread = rates[-1].std() + 1e-3 * abs(means[-1])
    return bool(np.all(np.diff(means) < 0) and means[0] - means[-1] > _RUNAWAY_FALL * spread)


def possible_counts(spec: Spec) -> list[str]:
    """Name a single agent's short vectors."""
    return [
        name
        for name, leaf in spaces.named_leaves(spec.observation_space)
        if isinstance(leaf, Box)
        and not spec.members
        and len(leaf.shape) <= 1
        and 0 < leaf.low.size <= _MOST_COUNTS
    ]


def _are_counts(least: Sequence[np.ndarray], most: Sequence[float], whole: Sequence[bool]) -> bool:
    """Each argument has an item for each block of steps, and `least` has one for each entry too."""
    lowest = np.min(least, 0)
    is_near_zero = lowest.min() >= 0 and lowest.max() <= _NEAR_ZERO
    return all(whole) and is_near_zero and most[0] <= _LARGEST_START and max(most) >= _BEYOND_FLAGS


def _choosing_rows(config: Config, spec: Spec) -> Agent:
    """Return a bare agent that also knows which of its choices are padding."""
    seen, taken = spec.observation_space, spec.action_space
    sets = set_leaves(seen, config.network.sets)
    chosen, others = chosen_set(config.network.choose_from, sets, seen, taken)
    rows = dataclasses.replace(
        bare_agent(spec).architecture,
        sets=sets,
        choose_from=chosen,
        other_choices=others,
        set_hidden=(1,),
        message_steps=0,
    )
    return Agent(seen, taken, rows)
