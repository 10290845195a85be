"""An agent: observation encoding, a network and an action distribution, as pure functions."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae import spaces
from jaxgae.distributions import ActionDistribution, Actions, Exploration, Sample
from jaxgae.errors import ConfigError
from jaxgae.networks import observations
from jaxgae.networks.architecture import Architecture
from jaxgae.networks.critics import Critique, Members
from jaxgae.networks.modules import ActorCritic, Torso, initial_memory
from jaxgae.records import PyTree, Record, TimeStep, select


class Weights(Record):
    """All that an agent has learned: parameters, and observation statistics (or None)."""

    params: PyTree
    statistics: PyTree


class Context(Record):
    """All that an agent knows at a decision.

    `memory` and `previous` are as the last step left them; where `first` marks the start of an
    episode, the agent clears them itself. `previous` holds the inputs that the architecture asks
    for, among "action", "reward" and "duration".

    For a team every array has a member axis, `previous` describes all the time since a member's own
    last decision, and `first` lasts until its first. `present` and `deciding` are None where every
    row is a decision.
    """

    observation: PyTree
    action_mask: PyTree
    first: Any
    memory: PyTree
    previous: dict[str, PyTree]
    present: Any = None
    deciding: Any = None

    def without_absent(self) -> "Context":
        """Blank whatever an environment left in slots that do not count, which may be NaN."""
        if self.present is None:
            return self
        mask = self.action_mask
        return self.replace(
            observation=select(self.present, self.observation),
            action_mask=None if mask is None else mask | ~self.deciding[..., None],
        )


class Decision(Record):
    """`action` goes to the environment; `sample` is the raw draw that `log_prob` scores."""

    action: PyTree
    sample: Sample
    log_prob: jax.Array
    memory: PyTree


class Agent:
    """Holds only what is static. `torso` replaces the built-in CNN and MLP."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        architecture: Architecture,
        torso: nn.Module | None = None,
    ) -> None:
        self.observation_space = observation_space
        self.architecture = architecture
        self.has_own_torso = torso is not None
        self.actions = Actions(action_space, architecture.squash)
        torso = Torso(observation_space, architecture) if torso is None else torso
        self._network = ActorCritic(torso, architecture, self.actions.num_outputs)

    def resized(self, members: int) -> "Agent":
        """Return this agent, with the same network, for a team of another size."""
        agent = copy.copy(self)
        agent.architecture = dataclasses.replace(self.architecture, members=members)
        return agent

    def init(self, key: jax.Array) -> Weights:
        statistics = None
        if self.architecture.normalize_observations:
            statistics = observations.initial_statistics(self.observation_space)
        # A batched QR, as in a vmapped orthogonal initialiser, can deadlock XLA's CPU threads.
        params = {"network": jax.custom_batching.sequential_vmap(self._init_network)(key)}
        if size := self.actions.intervals.size:
            params["log_std"] = jnp.full(size, math.log(self.architecture.initial_std), jnp.float32)
        return Weights(params=params, statistics=statistics)

    def start(self, timestep: TimeStep) -> Context:
        """Return the context [B] at the start of B episodes."""
        batch = (len(jax.tree.leaves(timestep.observation)[0]), *self.architecture.member_shape)
        zeros = jnp.zeros(batch, jnp.float32)
        return Context(
            observation=timestep.observation,
            action_mask=timestep.action_mask,
            first=jnp.ones(batch, bool),
            memory=initial_memory(self.architecture, batch),
            previous=self.previous(self.actions.zeros(batch), zeros, zeros),
            present=timestep.present,
            deciding=timestep.deciding,
        ).without_absent()

    def previous(self, sample: Sample, reward: Any, duration: Any) -> dict[str, PyTree]:
        """Keep what will be needed of this step at the next one."""
        step = {"action": sample, "reward": reward, "duration": duration}
        in_progress = ("action", "duration") if self.architecture.members else ()
        return {name: step[name] for name in (*self.architecture.previous, *in_progress)}

    def unroll(
        self, weights: Weights, sequences: Context, sample: Sample | None = None
    ) -> tuple[ActionDistribution, Critique, PyTree]:
        """Return policy, critique and last memory for contexts [T, B] with starting memory [B].

        A counterfactual baseline needs `sample`, the actions taken.
        """
        inputs = self._inputs(weights.statistics, sequences, sample)
        result: Any = self._network.apply({"params": weights.params["network"]}, *inputs)
        outputs, critique, memory = result
        log_std = weights.params.get("log_std")
        policy = ActionDistribution(self.actions, outputs, log_std, sequences.action_mask)
        return policy, critique, memory

    def decide(
        self, weights: Weights, context: Context, noise: Sample | None, exploration: Exploration
    ) -> Decision:
        """Choose an action in each context [B]. A greedy choice needs no noise."""
        policy, _, memory = self.unroll(weights, _one_step(context))
        selected = policy.select(exploration, jax.tree.map(lambda x: x[None], noise))
        sample, log_prob = jax.tree.map(lambda x: x[0], selected)
        if self.architecture.members:
            in_progress = select(~context.first, context.previous["action"])
            sample = select(context.deciding, sample, in_progress)
            log_prob = select(context.deciding, log_prob)
        action = self.actions.to_action(sample)
        return Decision(action=action, sample=sample, log_prob=log_prob, memory=memory)

    def critique(
        self, weights: Weights, context: Context, sample: Sample | None = None
    ) -> Critique:
        """Return the critic's outputs [B], in the learner's scaled units."""
        _, critique, _ = self.unroll(
            weights, _one_step(context), jax.tree.map(lambda x: x[None], sample)
        )
        return jax.tree.map(lambda x: x[0], critique)

    def _init_network(self, key: jax.Array) -> PyTree:
        batch = (1, *self.architecture.member_shape)
        blank = spaces.map_leaves(
            lambda leaf: jnp.zeros(batch + leaf.shape, jnp.float32), self.observation_space
        )
        everyone = jnp.ones(batch, bool) if self.architecture.members else None
        context = self.start(TimeStep(observation=blank, present=everyone, deciding=everyone))
        inputs = self._inputs(None, _one_step(context), self.actions.zeros((1, *batch)))
        variables = self._network.init(key, *inputs)
        if others := set(variables) - {"params", "nnx"}:
            raise ConfigError(f"network may hold only parameters, but has {', '.join(others)}")
        return variables["params"]

    def _inputs(
        self, statistics: PyTree, sequences: Context, sample: Sample | None
    ) -> tuple[PyTree, ...]:
        first = sequences.first
        previous = self._features(sequences, ~first, self.architecture.previous)
        previous = [x.reshape(first.size, -1) for x in previous]
        encoded = observations.encode(self.observation_space, statistics, sequences.observation)
        return encoded, previous, sequences.memory, first, self._members(sequences, sample)

    def _members(self, context: Context, sample: Sample | None) -> Members | None:
        if not self.architecture.members:
            return None
        progress, actions = [], None
        if self.architecture.own_clocks:
            waiting = ~context.deciding
            progress = self._features(context, waiting & ~context.first, ("action", "duration"))
            progress.append(waiting[..., None].astype(jnp.float32))
        if sample is not None and self.architecture.critic == "counterfactual":
            actions = self.actions.features(sample)
        return Members(
            present=context.present, deciding=context.deciding, progress=progress, actions=actions
        )

    def _features(
        self, context: Context, shown: jax.Array, names: Sequence[str]
    ) -> list[jax.Array]:
        """Encode the named parts of `context.previous`, as zeros where they are not shown."""
        features = []
        for name in sorted(set(names)):
            value = context.previous[name]
            if name == "action":
                features += self.actions.features(value)
            else:
                # Rewards and durations come in any unit, so compress them.
                features.append((jnp.sign(value) * jnp.log1p(jnp.abs(value)))[..., None])
        return select(shown, features)


def _one_step(context: Context) -> Context:
    return jax.tree.map(lambda x: x[None], context).replace(memory=context.memory)
