"""The one loss: a policy surrogate, a value regression and an entropy bonus."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.records import Record, static
from jaxgae.core.types import (
    Action,
    Flags,
    Heads,
    Info,
    Metrics,
    Numbers,
    Observation,
    Params,
    PerDecision,
    PyTree,
    Scalar,
    Tree,
)
from jaxgae.learners.state import Hyperparameters
from jaxgae.learners.transition import local_row_mean

Surrogate = Callable[[PerDecision, PerDecision, Scalar], PerDecision]


class Minibatch(Record):
    """N sequences of L decisions, with L = 1 where there is no memory.

    Arrays are [L, N], and for a team [L, N, A]; trees start with those axes. Only a team's `info`
    is as the environment gave it, after [L, N]. Values are in the critic's scaled units.

    Attributes:
        log_ratio: ln(pi(action) / pi_old(action)).
        advantage: Normalised over the rollout, unless `learner.normalize_advantages` is off.
        entropy, value, policy, extras, baseline: The model's outputs now.
        value_target: The lambda-return.
        old_value, old_baseline: The critic's outputs before the update. Only POCA has baselines.
        observation, action, reward, duration, next_observation, info: The step, untransformed.
        params: The model's parameters now.
        hyperparameters: As scheduled.
        decided, valued: Where a decision was made, and where a value counts; None is everywhere.
    """

    log_ratio: PerDecision
    advantage: PerDecision
    entropy: PerDecision
    value: PerDecision
    value_target: PerDecision
    old_value: PerDecision
    baseline: Numbers
    old_baseline: Numbers
    policy: Heads
    extras: dict[str, PyTree]
    observation: Observation
    action: Action
    reward: PerDecision
    duration: PerDecision
    next_observation: Observation
    info: Info
    params: Params
    hyperparameters: Hyperparameters
    decided: Flags
    valued: Flags
    surrogate: Surrogate = static()

    def mean(self, x: Tree, where: Flags = None) -> Tree:
        """Average an array, or each in a dict, over the decisions on all devices.

        A member that is absent or still busy makes none. `where` chooses other rows instead.
        """
        chosen = self.decided if where is None else where
        return collectives.average(
            jax.tree.map(lambda x: local_row_mean(x, chosen, self.log_ratio), x)
        )


Loss = Callable[[Minibatch], tuple[Scalar, Metrics]]


def default_loss(minibatch: Minibatch) -> tuple[Scalar, Metrics]:
    """Return the algorithm's own loss and its terms, for a `loss=` to wrap.

        total = policy_loss + value_weight * value_loss - entropy_weight * entropy

    `policy_loss` is -mean(min(ratio * A, clip(ratio) * A)), or for A2C -mean(ln(ratio) * A), and
    `value_loss` is mean((V - target) ** 2) / 2. POCA adds baseline_weight * baseline_loss. Every
    decision counts equally, however long it lasted.

    >>> import jax, jaxgae
    >>> def with_kl_penalty(minibatch):
    ...     total, terms = jaxgae.default_loss(minibatch)
    ...     penalty = minibatch.mean(minibatch.log_ratio**2) / 2
    ...     return total + penalty, {**terms, "penalty": penalty}
    >>> algorithm = jaxgae.make_algorithm("cartpole", loss=with_kl_penalty)
    >>> state = jax.eval_shape(algorithm.init, jax.random.key(0))
    >>> state, metrics = jax.eval_shape(algorithm.step, state)
    >>> "penalty" in metrics
    True
    """
    rows, hyper = minibatch, minibatch.hyperparameters
    gain = rows.surrogate(rows.log_ratio, rows.advantage, hyper.clip)
    terms = rows.mean({"policy_loss": -gain, "entropy": rows.entropy})
    errors = _errors(rows.value, rows.old_value, rows.value_target, hyper.value_clip)
    terms["value_loss"] = rows.mean(errors, rows.valued)
    total = (
        terms["policy_loss"]
        + hyper.value_weight * terms["value_loss"]
        - hyper.entropy_weight * terms["entropy"]
    )
    if rows.baseline is not None:
        errors = _errors(rows.baseline, rows.old_baseline, rows.value_target, hyper.value_clip)
        terms["baseline_loss"] = rows.mean(errors)
        total += hyper.baseline_weight * terms["baseline_loss"]
    return total, terms


def critic_loss(minibatch: Minibatch) -> tuple[Scalar, Metrics]:
    """The default loss without its terms for the actor."""
    nothing = jnp.zeros_like(minibatch.log_ratio)
    return default_loss(minibatch.replace(log_ratio=nothing, advantage=nothing, entropy=nothing))


def clipped_surrogate(log_ratio: PerDecision, advantage: PerDecision, clip: Scalar) -> PerDecision:
    """PPO: min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A)."""
    ratio = jnp.exp(log_ratio)
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def policy_gradient(log_ratio: PerDecision, advantage: PerDecision, clip: Scalar) -> PerDecision:
    """A2C: log(pi) * A, up to a constant."""
    return log_ratio * advantage


def _errors(
    new: PerDecision, old: PerDecision, target: PerDecision, clip: Scalar | None
) -> PerDecision:
    """Half the squared error, or of the clipped estimate's if that is larger."""
    error = (new - target) ** 2
    if clip is not None:
        error = jnp.maximum(error, (jnp.clip(new, old - clip, old + clip) - target) ** 2)
    return error / 2
