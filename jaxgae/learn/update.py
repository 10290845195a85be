"""The one update loop: epochs of minibatches of sequences."""

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxgae import across
from jaxgae.learn.advantages import Targets
from jaxgae.learn.loss import SURROGATES, Batch, loss
from jaxgae.learn.metrics import Metrics
from jaxgae.learn.rollout import Rows
from jaxgae.learn.settings import Hyperparameters, Settings
from jaxgae.learn.shuffle import minibatch_indices
from jaxgae.networks.agent import Agent, Weights
from jaxgae.records import PyTree


def _optimizer(hyper: Hyperparameters) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(hyper.max_gradient_norm),
        optax.adam(hyper.learning_rate, eps=1e-5),
    )


def initial_optimizer_state(params: PyTree, hyper: Hyperparameters) -> optax.OptState:
    return _optimizer(hyper).init(ravel_pytree(params)[0])


def update(
    agent: Agent,
    settings: Settings,
    hyper: Hyperparameters,
    weights: Weights,
    optimizer_state: optax.OptState,
    batch: Batch,
    key: jax.Array,
) -> tuple[PyTree, optax.OptState, Metrics]:
    """Return new parameters, the optimiser's state, and metrics averaged over the minibatches."""
    # As one vector, clipping and Adam are a few operations instead of a few for each layer.
    params, unravel = ravel_pytree(weights.params)
    optimizer = _optimizer(hyper)

    def gradient_step(carry: PyTree, indices: jax.Array) -> tuple[PyTree, PyTree]:
        params, optimizer_state, active = carry

        def minibatch_loss(tree: PyTree) -> tuple[jax.Array, Metrics]:
            surrogate = SURROGATES[settings.algorithm]
            return loss(
                weights.replace(params=tree), _take(batch, indices), hyper, agent, surrogate
            )

        gradients, metrics = jax.grad(minibatch_loss, has_aux=True)(unravel(params))
        gradient, metrics = across.average((ravel_pytree(gradients)[0], metrics))
        change, stepped_state = optimizer.update(gradient, optimizer_state)
        stepped, goes_on = (params + change, stepped_state), active
        if hyper.target_kl is not None:
            goes_on = active & (metrics["approx_kl"] <= hyper.target_kl)
            stepped = optax.tree.where(goes_on, stepped, (params, optimizer_state))
        metrics["gradient_norm"] = jnp.linalg.norm(gradient)
        return (*stepped, goes_on), (metrics, active)

    per_env = settings.rollout_steps // settings.sequence_length
    num_envs = batch.log_prob.shape[1] // per_env
    indices = minibatch_indices(key, per_env, num_envs, settings.epochs, settings.minibatches)
    start = params, optimizer_state, jnp.ones_like(params[0], bool)
    (params, optimizer_state, _), (metrics, counted) = jax.lax.scan(gradient_step, start, indices)
    metrics = {name: values.mean(where=counted) for name, values in metrics.items()}
    return unravel(params), optimizer_state, {**metrics, "parameter_norm": jnp.linalg.norm(params)}


def make_batch(rows: Rows, targets: Targets, settings: Settings) -> Batch:
    """Cut rows [T, B] into sequences [L, N], each with the memory that it started from."""
    length = settings.sequence_length

    def cut(array: jax.Array) -> jax.Array:
        pieces = array.reshape(-1, length, *array.shape[1:]).swapaxes(0, 1)
        return pieces.reshape(length, -1, *array.shape[2:])

    advantage = targets.advantage
    # Over the whole rollout, so that even a minibatch of one row keeps its signal.
    if settings.normalize_advantages and advantage.size * across.devices() > 1:
        mean, variance = across.flat_moments(advantage, rows.context.deciding)
        targets = targets.replace(advantage=(advantage - mean) / (jnp.sqrt(variance) + 1e-8))
    batch = Batch(context=rows.context, sample=rows.sample, log_prob=rows.log_prob, targets=targets)
    batch = jax.tree.map(cut, batch)
    return _with_memory(batch, jax.tree.map(lambda x: x[0], batch.context.memory))


def _take(batch: Batch, indices: jax.Array) -> Batch:
    def take(tree: PyTree, axis: int) -> PyTree:
        return jax.tree.map(lambda x: jnp.take(x, indices, axis, mode="clip"), tree)

    return _with_memory(take(_with_memory(batch, None), 1), take(batch.context.memory, 0))


def _with_memory(batch: Batch, memory: PyTree) -> Batch:
    return batch.replace(context=batch.context.replace(memory=memory))
