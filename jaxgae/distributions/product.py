"""Any action tree as the product of categorical branches and Gaussian intervals."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae import spaces
from jaxgae.distributions.branches import Branches
from jaxgae.distributions.intervals import Intervals
from jaxgae.records import PyTree, Record

Exploration = Literal["sample", "greedy", "random"]


class Sample(Record):
    """An action as the policy drew it: choices [..., K] from 0, and raw numbers [..., D].

    The part that a space lacks is None. Noise has the same form, with choices [..., K, width].
    """

    choices: Any = None
    numbers: Any = None


class Actions:
    """The layout of an action space: from network outputs to samples to the space's own tree."""

    def __init__(self, space: Space, squash: bool = False) -> None:
        self.space = space
        self.branches = Branches(space)
        self.intervals = Intervals(space, squash)
        self.num_logits = math.prod(self.branches.shape)
        self.num_outputs = self.num_logits + self.intervals.size

    def noise(self, key: jax.Array, batch: tuple[int, ...]) -> Sample:
        """Draw all the randomness that `select` needs for a batch of decisions."""
        hybrid = self.num_logits and self.intervals.size
        gumbel_key, normal_key = jax.random.split(key) if hybrid else (key, jax.random.clone(key))
        return self._sample(
            jax.random.gumbel(gumbel_key, (*batch, *self.branches.shape), jnp.float32),
            jax.random.normal(normal_key, (*batch, self.intervals.size), jnp.float32),
        )

    def zeros(self, batch: tuple[int, ...]) -> Sample:
        return self._sample(
            jnp.zeros((*batch, self.branches.shape[0]), jnp.int32),
            jnp.zeros((*batch, self.intervals.size), jnp.float32),
        )

    def features(self, sample: Sample) -> list[jax.Array]:
        """Encode a sample as network inputs [..., F]."""
        parts = []
        if sample.choices is not None:
            one_hot = jax.nn.one_hot(sample.choices, self.branches.shape[1], dtype=jnp.float32)
            parts.append(one_hot.reshape(*sample.choices.shape[:-1], -1))
        if sample.numbers is not None:
            parts.append(jnp.tanh(sample.numbers))
        return parts

    def to_action(self, sample: Sample) -> PyTree:
        """Return the member of the action space that the environment receives."""
        choices = sample.choices
        numbers: Any = None if sample.numbers is None else self.intervals.to_box(sample.numbers)

        def take(leaf: Any) -> jax.Array:
            nonlocal choices, numbers
            size = math.prod(leaf.shape)
            if isinstance(leaf, Box):
                part, numbers = numbers[..., :size], numbers[..., size:]
                part = part if leaf.low.dtype.kind == "f" else jnp.round(part)
            else:
                part, choices = choices[..., :size], choices[..., size:]
                part = part + spaces.categories(leaf)[1]
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return part.reshape((*part.shape[:-1], *leaf.shape)).astype(dtype)

        return spaces.map_leaves(take, self.space)

    def _sample(self, choices: jax.Array, numbers: jax.Array) -> Sample:
        return Sample(
            choices=choices if self.num_logits else None,
            numbers=numbers if self.intervals.size else None,
        )


@dataclasses.dataclass(frozen=True)
class ActionDistribution:
    """The policy in a batch of states: `outputs` [..., num_outputs] holds logits, then means."""

    actions: Actions
    outputs: jax.Array
    log_std: Any = None
    mask: jax.Array | None = None

    def log_prob(self, sample: Sample) -> jax.Array:
        total = jnp.zeros_like(self.outputs[..., 0])
        if self.actions.num_logits:
            total += self.actions.branches.log_prob(self._log_probs(), sample.choices)
        if self.actions.intervals.size:
            total += self.actions.intervals.log_prob(self._mean(), self.log_std, sample.numbers)
        return total

    def entropy(self) -> jax.Array:
        total = jnp.zeros_like(self.outputs[..., 0])
        if self.actions.num_logits:
            total += self.actions.branches.entropy(self._log_probs())
        if self.actions.intervals.size:
            total += self.actions.intervals.entropy(self._mean(), self.log_std)
        return total

    def select(self, exploration: Exploration, noise: Sample) -> tuple[Sample, jax.Array]:
        """Return an action and the log-probability with which this way of choosing gave it."""
        if exploration == "random":
            return self._random(noise)
        greedy = exploration == "greedy"
        choices = numbers = None
        if self.actions.num_logits:
            choices = _best(self._log_probs() + (0 if greedy else noise.choices))
        if self.actions.intervals.size:
            numbers = self._mean() + (0 if greedy else jnp.exp(self.log_std) * noise.numbers)
        sample = Sample(choices=choices, numbers=numbers)
        return sample, jnp.zeros_like(self.outputs[..., 0]) if greedy else self.log_prob(sample)

    def _random(self, noise: Sample) -> tuple[Sample, jax.Array]:
        log_prob = jnp.zeros_like(self.outputs[..., 0])
        choices = numbers = None
        if self.actions.num_logits:
            log_probs = self.actions.branches.log_probs(jnp.zeros_like(noise.choices), self.mask)
            choices = _best(log_probs + noise.choices)
            log_prob += self.actions.branches.log_prob(log_probs, choices)
        if self.actions.intervals.size:
            numbers, log_density = self.actions.intervals.random(noise.numbers)
            log_prob += log_density
        return Sample(choices=choices, numbers=numbers), log_prob

    def _log_probs(self) -> jax.Array:
        logits = self.outputs[..., : self.actions.num_logits]
        logits = logits.reshape(*logits.shape[:-1], *self.actions.branches.shape)
        return self.actions.branches.log_probs(logits, self.mask)

    def _mean(self) -> jax.Array:
        return self.outputs[..., self.actions.num_logits :]


def _best(scores: jax.Array) -> jax.Array:
    return scores.argmax(-1).astype(jnp.int32)
