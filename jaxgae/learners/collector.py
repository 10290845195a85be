"""The one rollout, for training, imitation and evaluation alike, and the actors that play it."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core import collectives
from jaxgae.core.programs import Program, identity_of
from jaxgae.core.records import Record, select, spread
from jaxgae.core.timestep import TimeStep
from jaxgae.core.transfers import PackedProgram, host, on_device
from jaxgae.core.types import Action, EnvParameters, EnvState, Key, Noise, PyTree
from jaxgae.envs.driver import Driver, stacked_rows
from jaxgae.learners.transition import Rollout, Transition, undecided
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Choice, Context, Weights
from jaxgae.policies.rules import Rule


class Actor(Protocol):
    """`agent` says what a context holds. An actor that is `compiled` is pure JAX."""

    agent: Agent
    compiled: bool

    @property
    def identity(self) -> Hashable:
        """Equal for two actors that give the same programs, or None if that is unknown."""
        ...

    def __call__(self, given: PyTree, context: Context, noise: Noise, /) -> Choice:
        """Choose in each context [B]. `given` is the same for a whole rollout, as weights are."""
        ...


@dataclasses.dataclass
class PolicyActor:
    agent: Agent
    exploration: Exploration
    compiled = True

    @property
    def identity(self) -> Hashable:
        return identity_of(self.agent.identity, self.exploration)

    def __call__(self, weights: Weights, context: Context, noise: Noise) -> Choice:
        return self.agent.decide(weights, context, noise, self.exploration)


class RuleActor:
    """The agent looks on, so its memory keeps up. One without a memory needs no weights."""

    compiled = False

    def __init__(self, agent: Agent, rule: Rule) -> None:
        self.agent, self.rule, remembers = agent, rule, agent.has_memory

        def as_choice(weights: PyTree, context: Context, action: Action) -> Choice:
            sample, memory = agent.actions.to_sample(action, context.first.shape), context.memory
            if remembers:
                memory = agent.outputs(weights, context, with_critic=False).memory
            if agent.architecture.members:
                in_progress = select(~context.first, context.previous["action"])
                sample = select(context.deciding, sample, in_progress)
                action = select(context.deciding, action, agent.actions.to_action(sample))
            certain = jnp.zeros(context.first.shape, jnp.float32)
            return Choice(action=action, sample=sample, log_prob=certain, memory=memory)

        self.as_choice, self._packed = as_choice, PackedProgram(as_choice, agent.identity)

    @property
    def identity(self) -> Hashable:
        """The rule runs outside every program."""
        return identity_of(self.agent.identity, "rule")

    def __call__(self, weights: Weights, context: Context, noise: Noise) -> Choice:
        return self._packed(weights, context, self.rule(context))


class Position(Record):
    """Where B environments and their agents stand between two steps."""

    env: EnvState
    context: Context


class Collector:
    """Runs an actor in a batch of environments, for `steps` steps at a time.

    Where the driver is `compiled`, its methods are pure JAX. Otherwise Python takes the steps.
    """

    def __init__(self, driver: Driver, actor: Actor, steps: int) -> None:
        self._driver = driver
        self.actor, self._steps, self.compiled = actor, steps, driver.compiled
        self._decide: Callable[..., Choice] = actor
        self._noise: Callable[..., Noise] = self._draw_noise
        self._follow: Callable[..., tuple[TimeStep, Context]] = self._following
        if self.compiled:
            return
        self._noise = Program(self._draw_noise, self.identity)
        if actor.compiled:
            self._decide = PackedProgram(actor.__call__, actor.identity)
        # For one agent it only moves arrays around. Otherwise the CPU saves a second transfer.
        if driver.spec.members or driver.spec.fillers:
            follow = PackedProgram(lambda _, *x: self._following(*x), self.identity, device=host())
            self._follow = functools.partial(follow, None)

    @property
    def identity(self) -> Hashable:
        spec = self._driver.spec
        layout = spec.members, spec.fillers, self._steps
        return identity_of(self._driver.identity, self.actor.identity, layout)

    def with_actor(self, actor: Actor) -> "Collector":
        return Collector(self._driver, actor, self._steps)

    def start(self, parameters: EnvParameters, key: Key) -> Position:
        env, timestep = self._driver.using(parameters).reset(key)
        return Position(env=env, context=self._first_context(timestep))

    def __call__(
        self,
        given: PyTree,
        parameters: EnvParameters,
        position: Position,
        key: Key,
        groups: jax.Array | None = None,
    ) -> tuple[Position, Rollout]:
        """`given` is what the actor needs, such as its weights.

        Environments with the same number in `groups` [B] take their steps with the same keys.
        """
        driver = self._driver.using(parameters)
        driver = driver.with_pool(driver.draw_pool(key))
        given = given if self.compiled else on_device(given)
        noise = self._noise(parameters, key, position.context.first, groups)

        def step(position: Position, noise: Noise) -> tuple[Position, Transition]:
            context, (action_noise, env_noise) = position.context, noise
            choice = self._decide(given, context, action_noise)
            pending = driver.send(position.env, choice.action, env_noise)
            return self._recorded(context, choice, *driver.receive(pending))

        if isinstance(self._decide, PackedProgram) and len(shares := driver.staggered_shares()) > 1:
            loop = functools.partial(self._staggered, driver, shares, self._decide, given)
            position, rollout = driver.on_own_rows(loop, position, noise)
        else:
            position, rollout = driver.scan(step, position, noise)
        return position, self._standing_alone(rollout, position.context)

    def example(self) -> Transition:
        """Return a transition [B] of zeros."""
        step, actions = self._driver.example(), self.actor.agent.actions
        context = self._first_context(step)
        sample = actions.zeros(context.first.shape)
        transition = Transition(
            context=context,
            action=actions.to_action(sample),
            sample=sample,
            log_prob=jnp.zeros(context.first.shape, jnp.float32),
            timestep=step,
            next_memory=context.memory,
            next_previous=context.previous,
        )
        return jax.tree.map(jnp.zeros_like, transition)

    def _first_context(self, timestep: TimeStep) -> Context:
        context = self.actor.agent.start(timestep)
        return context.replace(real=context.first if self._driver.spec.fillers else None)

    def _draw_noise(
        self, parameters: EnvParameters, key: Key, rows: jax.Array, groups: jax.Array | None
    ) -> Noise:
        """Random numbers are far cheaper in bulk than one step at a time.

        Each environment has its own stream, which is the same on whichever device it runs.
        """
        steps, driver = self._steps, self._driver.using(parameters)

        def draw(env: jax.Array, group: jax.Array | None) -> Noise:
            places = jnp.arange(1 + 2 * steps)
            if group is not None:
                env = jnp.where((places >= 1) & (places <= steps), group, env)
            streams = (1 + 2 * steps) * env + places
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, streams)
            env_noise = driver.noise(keys[1 : 1 + steps], keys[1 + steps :])
            batch = steps, *driver.spec.member_shape
            return self.actor.agent.actions.noise(keys[0], batch), env_noise

        return jax.vmap(draw, out_axes=1)(collectives.numbering(len(rows)), groups)

    def _recorded(
        self, context: Context, choice: Choice, env: EnvState, timestep: TimeStep, seen: TimeStep
    ) -> tuple[Position, Transition]:
        timestep, following = self._follow(context, choice, timestep, seen)
        return Position(env=env, context=following), Transition(
            context=context,
            action=choice.action,
            sample=choice.sample,
            log_prob=choice.log_prob,
            timestep=timestep,
        )

    def _following(
        self, context: Context, choice: Choice, timestep: TimeStep, seen: TimeStep
    ) -> tuple[TimeStep, Context]:
        """Return the step with its absent slots blanked, and the context after it."""
        first, real = timestep.terminated | timestep.truncated, None
        reward, duration = timestep.reward, timestep.duration
        if self._driver.spec.fillers:
            first, real = first | ~context.real, ~first
        if self._driver.spec.members:
            first = spread(first, reward) | undecided(context, timestep)
            if timestep.truncated_members is not None:
                # In the step they stay, so that the critic values what they would have gone on to.
                cut = timestep.truncated_members & context.present & ~timestep.present
                present = timestep.present | cut
                timestep = timestep.replace(
                    present=present, deciding=timestep.deciding & present, truncated_members=cut
                )
                seen = seen.replace(deciding=seen.deciding & seen.present)
            timestep = _blanked(timestep, context.present)
            # What a member has earned and how long it has waited add up until it decides again.
            before = select(~context.deciding, context.previous)
            reward = timestep.reward + timestep.group_reward[..., None] + before.get("reward", 0)
            duration = spread(duration, reward) + before["duration"]
        return timestep, Context(
            observation=seen.observation,
            action_mask=seen.action_mask,
            first=first,
            memory=choice.memory,
            previous=self.actor.agent.previous(choice.sample, reward, duration),
            present=seen.present,
            deciding=seen.deciding,
            real=real,
        ).blanked()

    def _standing_alone(self, rollout: Rollout, last: Context) -> Rollout:
        """Give each row what the next one starts from, at once rather than at every step."""
        xp, timestep = jnp if self.compiled else np, rollout.timestep

        def shifted(name: str) -> PyTree:
            both = getattr(rollout.context, name), getattr(last, name)
            return jax.tree.map(lambda rows, end: xp.concatenate([rows[1:], end[None]]), *both)

        if timestep.action_mask is None and (mask := shifted("action_mask")) is not None:
            ended = xp.expand_dims(rollout.done, tuple(range(2, mask.ndim)))
            timestep = timestep.replace(action_mask=mask | ended)  # A simulator gives none there.
        return rollout.replace(
            timestep=timestep, next_memory=shifted("memory"), next_previous=shifted("previous")
        )

    def _staggered(
        self,
        driver: Driver,
        shares: list[slice],
        actor: PackedProgram,
        given: PyTree,
        position: Position,
        noise: Noise,
    ) -> tuple[Position, Rollout]:
        """Let workers wait for each other only at the end of a rollout, and give the same rows.

        Timing cannot reach a result: the actor always runs on the whole batch, each environment
        keeps its row and its noise, and only the rows that were due are used.
        """
        whole, noise = jax.device_get((position.context, noise[0]))
        decide = actor.by_rows(given, whole, _at(noise, 0))
        contexts, choices = [_at(whole, share) for share in shares], dict[int, Choice]()
        rows: list[list[Transition]] = [[] for _ in shares]
        due = [*range(len(shares))]
        while min(map(len, rows)) < self._steps:
            asked = [(shares[i], contexts[i], _at(noise, (len(rows[i]), shares[i]))) for i in due]
            choices.update(zip(due, decide(asked), strict=True))
            done = driver.exchange({i: choices[i].action for i in due})
            for i, steps in done.items():
                following, row = self._recorded(contexts[i], choices[i], None, *steps)
                contexts[i] = following.context
                rows[i].append(row)
            due = [i for i in done if len(rows[i]) < self._steps]
        last = jax.tree.map(lambda *x: np.concatenate(x), *contexts)
        rollout = jax.tree.map(lambda *x: np.concatenate(x, 1), *map(stacked_rows, rows))
        return Position(env=None, context=last), rollout


def _blanked(timestep: TimeStep, was_present: jax.Array) -> TimeStep:
    """A leaver may give a last observation and a joiner a reward, but neither has to."""

    def kept(values: jax.Array, due: jax.Array) -> jax.Array:
        optional = select(was_present | timestep.present, select(jnp.isfinite(values), values))
        return select(due, values, optional)

    return timestep.replace(
        observation=jax.tree.map(lambda x: kept(x, timestep.present), timestep.observation),
        reward=kept(timestep.reward, was_present),
    )


def _at(tree: PyTree, index: int | slice | tuple[int, slice]) -> PyTree:
    return jax.tree.map(operator.itemgetter(index), tree)
