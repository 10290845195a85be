"""Any action space as independent leaves, each with a head of its own."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from jaxgae.core import masks, spaces
from jaxgae.core.types import Action, Features, FlatMask, Heads, Key, Noise, PyTree, Sample
from jaxgae.models.architecture import Architecture
from jaxgae.models.distributions import FORBIDDEN, Categorical, Gaussian, RowChoice

Exploration = Literal["sample", "greedy", "random"]
Head = Categorical | Gaussian


class Actions:
    """From features to a policy, from that to a raw sample, and from that to an action.

    A policy here is the heads' outputs in the space's tree, with forbidden choices masked out.
    """

    def __init__(self, space: Space, architecture: Architecture) -> None:
        self.space, sizes = space, masks.branch_sizes(space)
        self.branches = masks.Branches(sizes)
        padded_to = max(sizes, default=0) if architecture.conventions.padded_choices else None
        self.heads: list[Head] = [
            Gaussian(leaf, architecture) if isinstance(leaf, Box) else Categorical(leaf, padded_to)
            for (leaf,) in spaces.leaves(space)
        ]
        if architecture.choose_from is not None and isinstance(space, Discrete):
            self.heads = [RowChoice(space, architecture.other_choices)]
        self.num_choices = sum(sizes)

    def suffix(self, index: int) -> str:
        """Return what tells one leaf's layers from another's."""
        return f"_{index}" if len(self.heads) > 1 else ""

    def layers(self, features: Features) -> Heads:
        """Add a linear head for each leaf to the Flax module that calls this."""
        return self._tree(head.layer(features, self.suffix(i)) for i, head in enumerate(self.heads))

    def shapes(self, batch: tuple[int, ...]) -> Heads:
        return self._tree(head.shapes(batch) for head in self.heads)

    def masked(self, policy: Heads, mask: FlatMask) -> Heads:
        parts = self._each(policy, self._masks(mask))
        return self._tree(head.masked(outputs, allowed) for head, outputs, allowed in parts)

    def possible(self, policy: Heads) -> jax.Array:
        """Return the flat mask of the choices that a policy has not ruled out."""
        logits = [outputs for head, outputs in self._each(policy) if head.discrete]
        return jnp.concatenate(logits, axis=-1) > FORBIDDEN / 2

    def log_prob(self, policy: Heads, sample: Sample) -> jax.Array:
        return _add(head.log_prob(*given) for head, *given in self._each(policy, sample))

    def entropy(self, policy: Heads) -> jax.Array:
        return _add(head.entropy(outputs) for head, outputs in self._each(policy))

    def probabilities(self, policy: Heads) -> PyTree:
        return self._tree(head.probabilities(outputs) for head, outputs in self._each(policy))

    def noise(self, key: Key, batch: tuple[int, ...]) -> Noise:
        """Draw all the randomness that `select` needs for a batch of decisions."""
        kinds = [kind for kind in (True, False) if any(h.discrete == kind for h in self.heads)]
        keys = jax.random.split(key) if len(kinds) > 1 else [key]
        drawn = {}
        for discrete, law_key in zip(kinds, keys, strict=True):
            ends = np.cumsum([head.columns for head in self.heads if head.discrete == discrete])
            law = jax.random.gumbel if discrete else jax.random.normal
            numbers = law(law_key, (*batch, int(ends[-1])), jnp.float32)
            drawn[discrete] = iter(jnp.split(numbers, ends[:-1], axis=-1))
        return tuple(next(drawn[head.discrete]) for head in self.heads)

    def select(
        self, policy: Heads, mask: FlatMask, exploration: Exploration, noise: Noise
    ) -> tuple[Sample, jax.Array]:
        """Return a sample, and the log-probability with which this way of choosing gave it."""
        if exploration == "greedy":
            sample = tuple(head.greedy(outputs) for head, outputs in self._each(policy))
            return sample, jnp.zeros(sample[0].shape[:-1], jnp.float32)
        if exploration == "random":
            parts = zip(self.heads, self._masks(mask), noise, strict=True)
            sample, log_probs = zip(*(head.random(*given) for head, *given in parts), strict=True)
            return sample, _add(log_probs)
        sample = tuple(head.draw(*given) for head, *given in self._each(policy, noise))
        return sample, self.log_prob(policy, sample)

    def zeros(self, batch: tuple[int, ...]) -> Sample:
        return tuple(jnp.zeros((*batch, head.entries), head.sample_dtype) for head in self.heads)

    def features(self, sample: Sample) -> list[Features]:
        """Encode a sample as a model's inputs, the discrete leaves first."""
        pairs = sorted(zip(self.heads, sample, strict=True), key=lambda pair: not pair[0].discrete)
        return [head.features(drawn) for head, drawn in pairs]

    def remembered(self, sample: Sample) -> Sample:
        """Return the form in which a policy's memory keeps a sample."""
        head = self.heads[0]
        return (head.remembered(sample[0]),) if isinstance(head, RowChoice) else sample

    def recalled(self, kept: Sample) -> Sample:
        head = self.heads[0]
        return (head.recalled(kept[0]),) if isinstance(head, RowChoice) else kept

    def to_action(self, sample: Sample) -> Action:
        """Return the member of the action space that the environment receives."""
        parts = (head.to_action(drawn) for head, drawn in zip(self.heads, sample, strict=True))

        def shaped(leaf: spaces.Leaf) -> jax.Array:
            part, dtype = next(parts), jax.dtypes.canonicalize_dtype(leaf.dtype)
            return part.reshape((*part.shape[:-1], *leaf.shape)).astype(dtype)

        return spaces.map_leaves(shaped, self.space)

    def to_sample(self, action: Action, batch: tuple[int, ...]) -> Sample:
        """Return a sample that gives this action."""
        parts = zip(self.heads, spaces.leaves(self.space, action), strict=True)
        return tuple(
            head.to_sample(drawn.reshape(*batch, math.prod(leaf.shape)))
            for head, (leaf, drawn) in parts
        )

    def mismatch(self, policy: Heads, sample: Sample) -> jax.Array:
        return _add(head.mismatch(*given) for head, *given in self._each(policy, sample))

    def _each(self, policy: Heads, *others: Iterable[PyTree]) -> Iterator[tuple]:
        outputs = [part for _, part in spaces.leaves(self.space, policy)]
        return zip(self.heads, outputs, *others, strict=True)

    def _tree(self, parts: Iterator[PyTree]) -> PyTree:
        return spaces.map_leaves(lambda _: next(parts), self.space)

    def _masks(self, mask: FlatMask) -> list[FlatMask]:
        if mask is None:
            return [None] * len(self.heads)
        return jnp.split(mask, np.cumsum([head.choices for head in self.heads])[:-1], axis=-1)


_add = functools.partial(functools.reduce, operator.add)
