"""An agent: observation encoding, a model and action heads, as pure functions of its weights."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae.core import backend, spaces
from jaxgae.core.names import UNNAMED, Names
from jaxgae.core.records import Record, select, static
from jaxgae.core.spec import Spec
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import (
    Action,
    Features,
    Flags,
    FlatMask,
    Heads,
    Key,
    Memory,
    Noise,
    Numbers,
    Observation,
    Params,
    PyTree,
    Sample,
    Scalar,
    Statistics,
)
from jaxgae.estimators.recurrence import LamPer
from jaxgae.models.actions import Actions, Exploration
from jaxgae.models.actor_critic import ActorCritic, BuiltInModel
from jaxgae.models.architecture import Architecture, actor_space
from jaxgae.models.encoder import Encoder
from jaxgae.models.layers import products_in
from jaxgae.models.model import Inputs, Model, Outputs, UserModel
from jaxgae.models.modules import Module, as_module
from jaxgae.models.sets import SetEncoder, Table, resized_spaces, tables_of


class Context(Record):
    """All that an agent knows at a decision.

    `memory` and `previous` are as the last step left them; where `first` marks the start of an
    episode, the agent clears them itself. `previous` holds the inputs that the architecture asks
    for, among "action", "reward" and "duration".

    For a team every array has a member axis, `previous` describes all the time since a member's own
    last decision, and `first` lasts until its first. Only a team has `present` and `deciding`, and
    only an environment with filler rows has `real`.
    """

    observation: Observation
    action_mask: FlatMask
    first: Numbers
    memory: Memory
    previous: dict[str, PyTree]
    present: Flags = None
    deciding: Flags = None
    real: Flags = None

    @property
    def observed(self) -> Flags:
        """Where the observation counts."""
        return self.real if self.present is None else self.present

    @property
    def decided(self) -> Flags:
        """Where an action is chosen."""
        return self.real if self.deciding is None else self.deciding

    def blanked(self) -> "Context":
        """Blank whatever an environment left in slots that do not count, which may be NaN."""
        if self.observed is None:
            return self
        mask = self.action_mask
        return self.replace(
            observation=select(self.observed, self.observation),
            action_mask=None if mask is None else mask | ~self.decided[..., None],
        )


class Choice(Record):
    """An action, its log-probability under the way it was chosen (0 if greedy), and the memory.

    `sample` is the raw draw that `log_prob` scores. Only a rollout keeps it.
    """

    action: Action
    log_prob: jax.Array
    memory: Memory
    sample: Sample = ()


class ValueUnits(Record):
    """The critic's output v stands for `scale * v + offset` in the environment's reward units."""

    scale: Scalar
    offset: Scalar

    def restore(self, values: jax.Array) -> jax.Array:
        return self.scale * values + self.offset


class Discounting(Record):
    """How a critic's training counted time, without which its values give no advantages.

    The rates are -ln(gamma) and -ln(lam). Only under the average objective does time cost a reward
    rate, `earned / elapsed`: under a discount, the offset of the units has that.
    """

    discount_rate: Numbers
    trace_rate: Numbers
    earned: Numbers = None
    elapsed: Numbers = None
    lam_per: LamPer = static()
    use_durations: bool = static()


class Weights(Record):
    """All that an agent has learned. `statistics` is None without normalisation."""

    params: Params
    statistics: Statistics
    units: ValueUnits


class Agent:
    """Holds only what is static. `network` replaces the built-in torso, and `model` all of it.

    `names` are only kept, for what is stored and exported.
    """

    tables: tuple[Table, ...] = ()
    names = UNNAMED

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        architecture: Architecture,
        network: Module = None,
        model: Module = None,
        names: Names = UNNAMED,
    ) -> None:
        self.names = names
        self.observation_space, self.architecture = observation_space, architecture
        self.actor_space = actor_space(observation_space, architecture)
        self.has_own_network, self.has_own_model = network is not None, model is not None
        self.actions = Actions(action_space, architecture)
        self.encoder = (SetEncoder if architecture.sets else Encoder)(
            observation_space, architecture
        )
        self.tables = tables_of(observation_space, architecture)
        network, model = self._modules = as_module("network", network), as_module("model", model)
        self._resized: dict[tuple[int, ...], Agent] = {}
        built_in = ActorCritic(observation_space, self.encoder.layouts, architecture, network)
        self.model: Model = (
            UserModel(model, architecture, observation_space) if model else BuiltInModel(built_in)
        )

    @property
    def identity(self) -> Hashable:
        """A value that is equal for agents that compute the same, or None with a user's module."""
        if self.has_own_network or self.has_own_model:
            return None
        assert isinstance(self.model, BuiltInModel)
        module = self.model.module
        both = map(spaces.identity, (self.observation_space, self.actions.space))
        # A resized team's model keeps the architecture that it was trained with.
        return *both, self.architecture, module.architecture, module.hands_over, module.one_baseline

    @property
    def has_memory(self) -> bool:
        return bool(jax.tree.leaves(jax.eval_shape(lambda: self.model.initial_memory(()))))

    @property
    def needs_mask(self) -> bool:
        return self.architecture.masked and self.actions.num_choices > 0

    @property
    def rules_out_padding(self) -> bool:
        """Whether the model alone, and no mask, keeps the action off the padding of a set."""
        return self.architecture.choose_from is not None and not self.architecture.masked

    def copy(self) -> "Agent":
        """Return an equal agent, for which a policy traces any user's module afresh."""
        agent = copy.copy(self)
        agent._resized = {}
        return agent

    def resized(self, members: int) -> "Agent":
        """Return this agent, with the same model, for a team of another size."""
        agent = self.copy()
        agent.architecture = dataclasses.replace(self.architecture, members=members)
        return agent

    def with_one_baseline(self) -> "Agent":
        """Return this agent, whose built-in model gives only the first member's baseline."""
        assert isinstance(self.model, BuiltInModel)
        agent = self.copy()
        agent.model = BuiltInModel(self.model.module.clone(one_baseline=True))
        return agent

    @functools.cached_property
    def row_counts(self) -> tuple[int, ...]:
        """The number of rows of each set, and then of each graph's edges."""
        return self._row_counts(self.observation_space) or ()

    def with_rows(self, counts: tuple[int, ...]) -> "Agent":
        """Return this agent, for the same weights, with other `row_counts`."""
        if counts == self.row_counts:
            return self
        if counts not in self._resized:
            current = self.observation_space, self.actions.space, self.architecture
            resized = resized_spaces(*current, counts)
            names = self.names.fitted_to(*resized)
            self._resized[counts] = Agent(*resized, self.architecture, *self._modules, names)
        return self._resized[counts]

    def fitted_to(self, observation_space: Space) -> "Agent":
        """Return this agent with as many rows as another space has, if that has its sets."""
        counts = self._row_counts(observation_space)
        return self.with_rows(counts) if counts else self

    def _row_counts(self, space: Space) -> tuple[int, ...] | None:
        shapes = {path: leaf.shape for path, leaf in spaces.named_leaves(space)}
        each = [shapes.get(table.paths[0]) for table in self.tables]
        return tuple(shape[0] for shape in each if shape) if all(each) else None

    def init(self, key: Key) -> Weights:
        if backend.profile().batches_factoring:
            params = self._initial_params(key)
        else:
            params = jax.custom_batching.sequential_vmap(self._initial_params)(key)
        units = ValueUnits(scale=jnp.float32(1), offset=jnp.float32(0))
        return Weights(params=params, statistics=self.encoder.initial_statistics(), units=units)

    def start(self, timestep: TimeStep) -> Context:
        """Return the context [B] at the start of B episodes."""
        batch = (len(jax.tree.leaves(timestep.observation)[0]), *self.architecture.member_shape)
        zeros = jnp.zeros(batch, jnp.float32)
        return Context(
            observation=timestep.observation,
            action_mask=timestep.action_mask,
            first=jnp.ones(batch, bool),
            memory=self.model.initial_memory(batch),
            previous=self.previous(self.actions.zeros(batch), zeros, zeros),
            present=timestep.present,
            deciding=timestep.deciding,
        ).blanked()

    def previous(self, sample: Sample, reward: Numbers, duration: Numbers) -> dict[str, PyTree]:
        """Keep what will be needed of this step at the next one."""
        step = {"action": sample, "reward": reward, "duration": duration}
        in_progress = ("action", "duration") if self.architecture.members else ()
        return {name: step[name] for name in (*self.architecture.previous, *in_progress)}

    def unroll(self, weights: Weights, sequences: Context, sample: Sample) -> Outputs:
        """Replay contexts [T, B] from their starting memory [B], and score the actions taken."""
        outputs = self._apply(weights, sequences, sample, with_critic=True)
        return outputs.replace(
            log_prob=self.actions.log_prob(outputs.policy, sample),
            entropy=self.actions.entropy(outputs.policy),
        )

    def outputs(
        self,
        weights: Weights,
        context: Context,
        sample: Sample | None = None,
        with_critic: bool = True,
    ) -> Outputs:
        """Return the outputs [B] of one step. POCA's baseline needs `sample`, the actions taken."""
        step, sample = jax.tree.map(lambda x: x[None], (context.replace(memory=None), sample))
        outputs = self._apply(weights, step.replace(memory=context.memory), sample, with_critic)
        alone = jax.tree.map(lambda x: x[0], outputs.replace(memory=None))
        return alone.replace(memory=outputs.memory)

    def decide(
        self,
        weights: Weights,
        context: Context,
        noise: Noise,
        exploration: Exploration,
        explore: Callable[[Heads], Heads] | None = None,
    ) -> Choice:
        """Choose an action in each context [B], from the policy or what `explore` makes of it."""
        outputs, mask = self.outputs(weights, context, with_critic=False), context.action_mask
        policy = self.actions.masked(explore(outputs.policy), mask) if explore else outputs.policy
        if exploration == "random" and self.rules_out_padding:
            mask = self.actions.possible(outputs.policy)
        sample, log_prob = self.actions.select(policy, mask, exploration, noise)
        if self.architecture.members:
            in_progress = select(~context.first, context.previous["action"])
            sample = select(context.deciding, sample, in_progress)
            log_prob = select(context.deciding, log_prob)
        action = self.actions.to_action(sample)
        return Choice(action=action, sample=sample, log_prob=log_prob, memory=outputs.memory)

    def _apply(
        self, weights: Weights, sequences: Context, sample: Sample | None, with_critic: bool
    ) -> Outputs:
        inputs = self._inputs(weights.statistics, sequences, sample)
        with products_in(self.architecture.precision):
            outputs = self.model.apply(weights.params, inputs, with_critic)
        return outputs.replace(policy=self.actions.masked(outputs.policy, sequences.action_mask))

    def _initial_params(self, key: Key) -> Params:
        return self.model.init(key, self._blank_inputs())

    def _blank_inputs(self) -> Inputs:
        batch = (1, *self.architecture.member_shape)
        blank = spaces.map_leaves(
            lambda leaf: jnp.zeros(batch + leaf.shape, jnp.float32), self.observation_space
        )
        everyone = jnp.ones(batch, bool) if self.architecture.members else None
        context = self.start(TimeStep(observation=blank, present=everyone, deciding=everyone))
        step = jax.tree.map(lambda x: x[None], context).replace(memory=context.memory)
        return self._inputs(None, step, None)

    def _inputs(self, statistics: Statistics, context: Context, sample: Sample | None) -> Inputs:
        architecture, batch = self.architecture, context.first.shape
        encoded = self.encoder(statistics, context.observation)
        progress, action, mask = [], None, context.action_mask
        if architecture.own_clocks:
            waiting = ~context.deciding
            progress = self._features(context, waiting & ~context.first, ("action", "duration"))
            progress.append(waiting[..., None].astype(jnp.float32))
        if architecture.critic == "counterfactual":
            sample = sample or self.actions.zeros(batch)
            row = self.encoder.chosen_row(encoded, sample[0])
            action = _joined(self.actions.features(sample) + row, batch)
        observation, real_rows = jax.tree.map(
            lambda x: x.reshape(*batch, *x.shape[1:]),
            (encoded, self.encoder.real_rows(context.observation)),
        )
        return Inputs(
            observation=observation,
            real_rows=real_rows,
            previous=_joined(self._features(context, ~context.first, architecture.previous), batch),
            action_mask=jnp.ones((*batch, self.actions.num_choices), bool)
            if mask is None
            else mask,
            memory=context.memory,
            first=context.first,
            present=context.present,
            deciding=context.deciding,
            progress=_joined(progress, batch),
            action=action,
            actions=self.actions,
            heads=self.actions.layers,
        )

    def _features(self, context: Context, shown: jax.Array, names: Sequence[str]) -> list[Features]:
        """Encode the named parts of `context.previous`, as zeros where they are not shown."""
        features = []
        for name in sorted(set(names)):
            value = context.previous[name]
            if name == "action":
                features += self.actions.features(value)
            else:
                # Rewards and durations may span orders of magnitude, so compress them.
                value = value / getattr(self.architecture.conventions, f"{name}_unit")
                features.append((jnp.sign(value) * jnp.log1p(jnp.abs(value)))[..., None])
        return select(shown, features)


def bare_agent(spec: Spec) -> Agent:
    """Return the smallest agent for an environment, for a rollout in which no model decides."""
    architecture = Architecture(
        hidden=(1,),
        channels=(),
        normalize_observations=False,
        masked=spec.masked,
        members=spec.members,
        own_clocks=spec.own_clocks,
    )
    return Agent(spec.observation_space, spec.action_space, architecture)


def _joined(parts: list[Features], batch: tuple[int, ...]) -> Features:
    return jnp.concatenate(parts, axis=-1) if parts else jnp.zeros((*batch, 0), jnp.float32)
