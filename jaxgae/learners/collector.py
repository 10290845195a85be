"""The one rollout, for training, imitation and evaluation alike."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.core import collectives
from jaxgae.core.records import Record, select, spread
from jaxgae.core.timestep import TimeStep
from jaxgae.core.transfers import Crossing, host, on_device
from jaxgae.core.types import Action, EnvParameters, EnvState, Key, Noise, Tree
from jaxgae.envs.driver import Driver
from jaxgae.envs.jax_driver import JaxDriver, Stepwise
from jaxgae.learners.transition import Rollout
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Choice, Context, Weights
from jaxgae.policies.rules import Rule

# The weights, and what a learner makes of the policy to explore.
Actor = tuple[Weights, jax.tree_util.Partial | None]


class Position(Record):
    """Where B environments and their agents stand between two steps."""

    env: EnvState
    context: Context


class Collector:
    """Runs an agent in a batch of environments for `steps` steps at a time.

    Where it is `compiled`, its methods are pure JAX.
    """

    def __init__(self, driver: Driver, agent: Agent, steps: int, exploration: Exploration) -> None:
        self._driver, self._agent, self._steps = driver, agent, steps
        self.compiled = driver.compiled
        self._noise = jax.jit(self._draw_noise, static_argnums=2)

        def decide(actor: Actor, context: Context, noise: Noise) -> Choice:
            weights, explore = actor
            return agent.decide(weights, context, noise, exploration, explore)

        self._decide: Callable[..., Choice] = jax.jit(decide) if self.compiled else Crossing(decide)
        self._follow: Callable[..., tuple[TimeStep, Context]] = self._following
        # For one agent it only moves arrays around. Otherwise the CPU saves a second crossing.
        if not self.compiled and (driver.spec.members or driver.spec.fillers):
            follow = Crossing(lambda _, *given: self._following(*given), host())
            self._follow = functools.partial(follow, None)

    def start(self, parameters: EnvParameters, key: Key) -> Position:
        env, timestep = self._driver.using(parameters).reset(key)
        context = self._agent.start(timestep)
        real = context.first if self._driver.spec.fillers else None
        return Position(env=env, context=context.replace(real=real))

    def __call__(
        self,
        weights: Weights,
        parameters: EnvParameters,
        position: Position,
        key: Key,
        explore: jax.tree_util.Partial | None = None,
    ) -> tuple[Position, Rollout]:
        driver = self._driver.using(parameters).for_rollout(key)
        actor = (weights, explore) if self.compiled else on_device((weights, explore))
        noise = self._noise(parameters, key, len(position.context.first))
        return self._repeat(driver, actor, position, noise)

    def _repeat(
        self, driver: Driver, actor: Actor, position: Position, noise: Noise
    ) -> tuple[Position, Rollout]:
        def step(position: Position, noise: Noise) -> tuple[Position, Rollout]:
            context, (action_noise, env_noise) = position.context, noise
            choice = self._decide(actor, context, action_noise)
            pending = driver.send(position.env, choice.action, env_noise)
            return self._recorded(context, choice, *driver.receive(pending))

        return driver.scan(step, position, noise)

    def _recorded(
        self, context: Context, choice: Choice, env: EnvState, timestep: TimeStep, seen: TimeStep
    ) -> tuple[Position, Rollout]:
        timestep, following = self._follow(context, choice, timestep, seen)
        return Position(env=env, context=following), Rollout(
            context=context,
            action=choice.action,
            sample=choice.sample,
            log_prob=choice.log_prob,
            timestep=timestep,
        )

    def _draw_noise(self, parameters: EnvParameters, key: Key, num_envs: int) -> Noise:
        """Random numbers are far cheaper in bulk than one step at a time.

        Each environment has its own stream, which is the same on whichever device it runs.
        """
        steps, driver = self._steps, self._driver.using(parameters)

        def draw(env: jax.Array) -> Noise:
            keys = jax.random.split(jax.random.fold_in(key, env), 1 + 2 * steps)
            env_noise = driver.noise(keys[1 : 1 + steps], keys[1 + steps :])
            return self._agent.actions.noise(keys[0], (steps, *driver.spec.member_shape)), env_noise

        return jax.vmap(draw, out_axes=1)(collectives.numbering(num_envs))

    def _following(
        self, context: Context, choice: Choice, timestep: TimeStep, seen: TimeStep
    ) -> tuple[TimeStep, Context]:
        """Return the step with its absent slots blanked, and the context after it."""
        first, real = timestep.terminated | timestep.truncated, None
        reward, duration = timestep.reward, timestep.duration
        if self._driver.spec.fillers:
            first, real = first | ~context.real, ~first
        if self._driver.spec.members:
            timestep = _blanked(timestep, context.present)
            first = spread(first, reward) | _undecided(context, timestep)
            # What a member has earned and how long it has waited add up until it decides again.
            before = select(~context.deciding, context.previous)
            reward = timestep.reward + timestep.group_reward[..., None] + before.get("reward", 0)
            duration = spread(duration, reward) + before["duration"]
        return timestep, Context(
            observation=seen.observation,
            action_mask=seen.action_mask,
            first=first,
            memory=choice.memory,
            previous=self._agent.previous(choice.sample, reward, duration),
            present=seen.present,
            deciding=seen.deciding,
            real=real,
        ).blanked()


def random_rollouts(driver: Driver, agent: Agent, steps: int) -> Callable[[], Rollout]:
    """Return a function that takes the same random steps from the same reset at every call."""
    collector = Collector(driver, agent, steps, "random")
    weights_key, start_key, key = jax.random.split(jax.random.key(0), 3)
    weights = jax.jit(agent.init)(weights_key)

    def collect() -> Rollout:
        start = collector.start(driver.parameters, start_key)
        return collector(weights, driver.parameters, start, key)[1]

    return jax.jit(collect) if driver.compiled else collect


def next_contexts(rollout: Rollout, last: Context) -> Context:
    """Return contexts [T, B] of the states that the steps led to, as if no episode had ended.

    `last` is the context after the final row. After an ending, what counts is the final
    observation, seen with the memory from before the reset.
    """
    before, timestep = rollout.context, rollout.timestep
    after = jax.tree.map(lambda x, end: jnp.concatenate([x[1:], end[None]]), before, last)
    mask = timestep.action_mask
    if mask is None and after.action_mask is not None:  # A simulator gives none at an ending.
        mask = select(rollout.done, jnp.ones_like(after.action_mask), after.action_mask)
    alone = timestep.present is None
    return after.replace(
        observation=timestep.observation,
        action_mask=mask,
        first=jnp.zeros_like(after.first) if alone else _undecided(before, timestep),
        present=timestep.present,
        deciding=timestep.deciding,
    )


def _undecided(before: Context, timestep: TimeStep) -> jax.Array:
    """Who has made no decision since joining."""
    return ~timestep.present | (before.first & ~before.deciding)


def _blanked(timestep: TimeStep, was_present: jax.Array) -> TimeStep:
    """A leaver may give a last observation and a joiner a reward, but neither has to."""

    def kept(values: jax.Array, due: jax.Array) -> jax.Array:
        optional = select(was_present | timestep.present, select(jnp.isfinite(values), values))
        return select(due, values, optional)

    return timestep.replace(
        observation=jax.tree.map(lambda x: kept(x, timestep.present), timestep.observation),
        reward=kept(timestep.reward, was_present),
    )


# Some environments, or those at one step.
Place = slice | tuple[int, slice]


class StaggeredCollector(Collector):
    """Workers wait for each other only at the end of a rollout, and give the very same rows.

    Timing cannot reach a result: the policy always runs on the whole batch, each environment keeps
    its row and its own noise, and only the rows that were due are used.
    """

    def _repeat(
        self, driver: Driver, actor: Actor, position: Position, noise: Noise
    ) -> tuple[Position, Rollout]:
        assert isinstance(driver, SimulatorDriver)
        actor = actor[0], driver.sharing.narrowed(actor[1])
        if len(shares := driver.staggered_shares()) < 2:
            return super()._repeat(driver, actor, position, noise)
        loop = functools.partial(self._staggered, driver, shares, actor)
        return driver.on_own_rows(loop, position, noise)

    def _staggered(
        self,
        driver: SimulatorDriver,
        shares: list[slice],
        actor: Actor,
        position: Position,
        noise: Noise,
    ) -> tuple[Position, Rollout]:
        context, noise = jax.tree.map(np.array, (position.context, noise[0]))
        current = jax.tree.map(lambda x: x[0].copy(), noise)
        choice = jax.tree.map(np.array, self._decide(actor, context, current))
        taken, due, rollout = [0] * len(shares), [*range(len(shares))], None
        while min(taken) < self._steps:
            done, *steps = driver.exchange(choice.action, due)
            following, rows = self._recorded(context, choice, None, *steps)
            rollout = rollout or _room_for(rows, self._steps)
            _copy(rows, rollout, [(shares[i], (taken[i], shares[i])) for i in done])
            _copy(following.context, context, [(shares[i], shares[i]) for i in done])
            for index in done:
                taken[index] += 1
            if due := [index for index in done if taken[index] < self._steps]:
                _copy(noise, current, [((taken[i], shares[i]), shares[i]) for i in due])
                chosen = self._decide(actor, context, current)
                _copy(chosen, choice, [(shares[i], shares[i]) for i in due])
        assert rollout
        return Position(env=None, context=context), rollout


def _room_for(rows: Tree, steps: int) -> Tree:
    return jax.tree.map(lambda x: np.empty((steps, *x.shape), x.dtype), rows)


def _copy(source: Tree, target: Tree, moves: list[tuple[Place, Place]]) -> None:
    """By slices, since a worker is waiting and masks take several times as long."""
    for new, old in zip(jax.tree.leaves(source), jax.tree.leaves(target), strict=True):
        for start, end in moves:
            old[end] = new[start]


class RuleCollector(Collector):
    """The agent looks on, so its memory keeps up. One without a memory needs no weights."""

    def __init__(self, driver: Driver, agent: Agent, steps: int, rule: Rule) -> None:
        stepped = Stepwise(driver) if isinstance(driver, JaxDriver) else driver
        super().__init__(stepped, agent, steps, "greedy")
        remembers = agent.has_memory

        @Crossing
        def as_choice(weights: Weights, context: Context, action: Action) -> Choice:
            sample, memory = agent.actions.to_sample(action, context.first.shape), context.memory
            if remembers:
                memory = agent.outputs(weights, context, with_critic=False).memory
            if agent.architecture.members:
                in_progress = select(~context.first, context.previous["action"])
                sample = select(context.deciding, sample, in_progress)
                action = select(context.deciding, action, agent.actions.to_action(sample))
            certain = jnp.zeros(context.first.shape, jnp.float32)
            return Choice(action=action, sample=sample, log_prob=certain, memory=memory)

        def decide(actor: Actor, context: Context, noise: Noise) -> Choice:
            return as_choice(actor[0], context, rule(context))

        self._decide = decide


Chooser: TypeAlias = Exploration | Rule


def collector_for(driver: Driver, agent: Agent, steps: int, chooser: Chooser) -> Collector:
    if isinstance(chooser, Rule):
        return RuleCollector(driver, agent, steps, chooser)
    if isinstance(driver, SimulatorDriver):
        return StaggeredCollector(driver, agent, steps, chooser)
    return Collector(driver, agent, steps, chooser)
