"""An agent: observation encoding, a network and an action distribution, as pure functions."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae import spaces
from jaxgae.distributions import ActionDistribution, Actions, Exploration, Sample
from jaxgae.errors import ConfigError
from jaxgae.networks import observations
from jaxgae.networks.modules import ActorCritic, Architecture, Torso, initial_memory
from jaxgae.records import PyTree, Record


class Weights(Record):
    """All that an agent has learned: parameters, and observation statistics (or None)."""

    params: PyTree
    statistics: PyTree


class Context(Record):
    """All that an agent knows at a decision.

    `memory` and `previous` are as the last step left them; where `first` marks the start of an
    episode, the agent clears them itself. `previous` holds the inputs that the architecture asks
    for, among "action", "reward" and "duration".
    """

    observation: PyTree
    action_mask: PyTree
    first: Any
    memory: PyTree
    previous: dict[str, PyTree]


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

    def init(self, key: jax.Array) -> Weights:
        statistics = None
        if self.architecture.normalize_observations:
            statistics = observations.initial_statistics(self.observation_space)
        # A batched QR, as in a vmapped orthogonal initialiser, can deadlock XLA's CPU threads.
        params = {"network": jax.custom_batching.sequential_vmap(self._init_network)(key)}
        if size := self.actions.intervals.size:
            params["log_std"] = jnp.full(size, math.log(self.architecture.initial_std), jnp.float32)
        return Weights(params=params, statistics=statistics)

    def start(self, observation: PyTree, action_mask: PyTree) -> Context:
        """Return the context [B] at the start of B episodes."""
        batch = len(jax.tree.leaves(observation)[0])
        zeros = jnp.zeros(batch, jnp.float32)
        return Context(
            observation=observation,
            action_mask=action_mask,
            first=jnp.ones(batch, bool),
            memory=initial_memory(self.architecture, batch),
            previous=self.previous(self.actions.zeros((batch,)), zeros, zeros),
        )

    def previous(self, sample: Sample, reward: Any, duration: Any) -> dict[str, PyTree]:
        """Keep what the network will be told about this step at the next one."""
        step = {"action": sample, "reward": reward, "duration": duration}
        return {name: step[name] for name in self.architecture.previous}

    def unroll(
        self, weights: Weights, sequences: Context
    ) -> tuple[ActionDistribution, jax.Array, PyTree]:
        """Return policy, values and last memory for contexts [T, B] with starting memory [B]."""
        result: Any = self._network.apply(
            {"params": weights.params["network"]}, *self._inputs(weights.statistics, sequences)
        )
        outputs, values, memory = result
        log_std = weights.params.get("log_std")
        policy = ActionDistribution(self.actions, outputs, log_std, sequences.action_mask)
        return policy, values, memory

    def decide(
        self, weights: Weights, context: Context, noise: Sample | None, exploration: Exploration
    ) -> Decision:
        """Choose an action in each context [B]. A greedy choice needs no noise."""
        policy, _, memory = self.unroll(weights, _one_step(context))
        selected = policy.select(exploration, jax.tree.map(lambda x: x[None], noise))
        sample, log_prob = jax.tree.map(lambda x: x[0], selected)
        action = self.actions.to_action(sample)
        return Decision(action=action, sample=sample, log_prob=log_prob, memory=memory)

    def value(self, weights: Weights, context: Context) -> jax.Array:
        """Return the critic's output [B], in the learner's scaled units."""
        return self.unroll(weights, _one_step(context))[1][0]

    def _init_network(self, key: jax.Array) -> PyTree:
        blank = spaces.map_leaves(
            lambda leaf: jnp.zeros((1, *leaf.shape), jnp.float32), self.observation_space
        )
        variables = self._network.init(key, *self._inputs(None, _one_step(self.start(blank, None))))
        if others := set(variables) - {"params", "nnx"}:
            raise ConfigError(f"network may hold only parameters, but has {', '.join(others)}")
        return variables["params"]

    def _inputs(self, statistics: PyTree, sequences: Context) -> tuple[PyTree, ...]:
        previous = []
        for name, value in sorted(sequences.previous.items()):
            if name == "action":
                previous += self.actions.features(value)
            else:
                # Rewards and durations come in any unit, so compress them.
                previous.append((jnp.sign(value) * jnp.log1p(jnp.abs(value)))[..., None])
        first = sequences.first
        previous = [jnp.where(first[..., None], 0, x).reshape(first.size, -1) for x in previous]
        encoded = observations.encode(self.observation_space, statistics, sequences.observation)
        return encoded, previous, sequences.memory, first


def _one_step(context: Context) -> Context:
    return jax.tree.map(lambda x: x[None], context).replace(memory=context.memory)
