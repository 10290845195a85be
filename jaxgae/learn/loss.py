"""The one loss: a policy surrogate, a value regression and an entropy bonus."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgae.distributions import Sample
from jaxgae.learn.advantages import Targets
from jaxgae.learn.settings import Hyperparameters
from jaxgae.networks.agent import Agent, Context, Weights
from jaxgae.records import Record

Surrogate = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Batch(Record):
    """N sequences of L decisions. Arrays are [L, N, ...], but the starting memory is [N, ...]."""

    context: Context
    sample: Sample
    log_prob: jax.Array
    targets: Targets


def clipped_surrogate(log_ratio: jax.Array, advantage: jax.Array, clip: jax.Array) -> jax.Array:
    """PPO: min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A)."""
    ratio = jnp.exp(log_ratio)
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def policy_gradient(log_ratio: jax.Array, advantage: jax.Array, clip: jax.Array) -> jax.Array:
    """A2C: log(pi) * A, up to a constant."""
    return log_ratio * advantage


SURROGATES: dict[str, Surrogate] = {"ppo": clipped_surrogate, "a2c": policy_gradient}


def loss(
    weights: Weights, batch: Batch, hyper: Hyperparameters, agent: Agent, surrogate: Surrogate
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return -surrogate + value_weight * value loss - entropy_weight * entropy, and its terms.

    Every decision counts equally, however long it lasted.
    """
    policy, values, _ = agent.unroll(weights, batch.context)
    log_ratio = policy.log_prob(batch.sample) - batch.log_prob
    policy_loss = -surrogate(log_ratio, batch.targets.advantage, hyper.clip).mean()
    value_loss = _value_loss(values, batch.targets, hyper.value_clip)
    entropy = policy.entropy().mean()
    total = policy_loss + hyper.value_weight * value_loss - hyper.entropy_weight * entropy
    change = jnp.expm1(log_ratio)
    return total, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (change - log_ratio).mean(),
        "clip_fraction": (jnp.abs(change) > hyper.clip).mean(dtype=jnp.float32),
    }


def _value_loss(values: jax.Array, targets: Targets, clip: jax.Array | None) -> jax.Array:
    error = (values - targets.value_target) ** 2
    if clip is not None:
        clipped = jnp.clip(values, targets.value - clip, targets.value + clip)
        error = jnp.maximum(error, (clipped - targets.value_target) ** 2)
    return error.mean() / 2
