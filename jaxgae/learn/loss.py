"""The one loss: a policy surrogate, a value regression and an entropy bonus."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgae.across import local_mean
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


SURROGATES: dict[str, Surrogate] = {
    "ppo": clipped_surrogate,
    "a2c": policy_gradient,
    "mappo": clipped_surrogate,
    "poca": clipped_surrogate,
}


def loss(
    weights: Weights, batch: Batch, hyper: Hyperparameters, agent: Agent, surrogate: Surrogate
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return -surrogate + value_weight * value loss - entropy_weight * entropy, and its terms.

    POCA adds baseline_weight * baseline loss. Every decision counts equally, however long it
    lasted; a member that is absent or still busy makes none.
    """
    policy, critique, _ = agent.unroll(weights, batch.context, batch.sample)
    targets, deciding = batch.targets, batch.context.deciding
    log_ratio = policy.log_prob(batch.sample) - batch.log_prob
    if deciding is not None:
        log_ratio = jnp.where(deciding, log_ratio, 0)
    change = jnp.expm1(log_ratio)
    per_decision = {
        "policy_loss": -surrogate(log_ratio, targets.advantage, hyper.clip),
        "entropy": policy.entropy(),
        "approx_kl": change - log_ratio,
        "clip_fraction": jnp.abs(change) > hyper.clip,
    }
    terms = {name: local_mean(values, deciding) for name, values in per_decision.items()}
    errors = _errors(critique.value, targets.value, targets.value_target, hyper.value_clip)
    terms["value_loss"] = local_mean(errors, targets.counted(batch.context.present))
    total = (
        terms["policy_loss"]
        + hyper.value_weight * terms["value_loss"]
        - hyper.entropy_weight * terms["entropy"]
    )
    if critique.baseline is not None:
        target = targets.value_target[..., None]
        errors = _errors(critique.baseline, targets.baseline, target, hyper.value_clip)
        terms["baseline_loss"] = local_mean(errors, deciding)
        total += hyper.baseline_weight * terms["baseline_loss"]
    return total, terms


def _errors(new: jax.Array, old: jax.Array, target: jax.Array, clip: jax.Array | None) -> jax.Array:
    """Half the squared error, or of the clipped estimate's if that is larger."""
    error = (new - target) ** 2
    if clip is not None:
        error = jnp.maximum(error, (jnp.clip(new, old - clip, old + clip) - target) ** 2)
    return error / 2
