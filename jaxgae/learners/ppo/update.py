"""The one update loop: epochs of minibatches of sequences."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxgae.core import collectives
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import is_used_by, select, spread
from jaxgae.core.types import Memory, Metrics, Params, PyTree, Scalar
from jaxgae.learners.learner import Setup
from jaxgae.learners.metrics import Stacked, as_terms
from jaxgae.learners.ppo.advantages import Targets
from jaxgae.learners.ppo.loss import (
    Loss,
    Minibatch,
    Surrogate,
    clipped_surrogate,
    default_loss,
    policy_gradient,
)
from jaxgae.learners.state import State
from jaxgae.learners.transition import Rollout

# Sequences [L, N], and the memory [N] that each started from.
Sequences = tuple[tuple[Rollout, Targets], Memory]

_FORM = "loss(minibatch) -> (total, {name: scalar})"
# In the critic's units. Where every episode goes alike, advantages are only the critic's errors,
# and at full size those would walk a perfect policy off its path.
_LEAST_SPREAD = 0.03
_ROUNDS = 6


@dataclasses.dataclass(frozen=True)
class Update:
    """`users_loss` is any that takes the place of `loss`."""

    setup: Setup
    loss: Loss = default_loss
    users_loss: Loss | None = None

    @property
    def surrogate(self) -> Surrogate:
        return policy_gradient if self.setup.settings.algorithm == "a2c" else clipped_surrogate

    def __call__(self, state: State, rollout: Rollout, targets: Targets) -> tuple[State, Metrics]:
        """Return the new state, and metrics averaged over the minibatches."""
        settings, hyper = self.setup.settings, state.hyperparameters
        sequences = _cut(rollout, self._normalized(targets, rollout), settings.sequence_length)
        vector, unravel = ravel_pytree(state.params)

        def gradient_step(carry: PyTree, indices: jax.Array) -> tuple[PyTree, PyTree]:
            before, active = carry
            vector, optimizer = before
            now = state.replace(params=unravel(vector))
            gradients, terms = self.gradients(now, _take(sequences, indices))
            *stepped, metrics = self.setup.optimizer.step(
                gradients, terms, vector, optimizer, hyper
            )
            after, goes_on, kl = tuple(stepped), active, metrics.pop("_kl")
            if hyper.target_kl is not None:
                goes_on = active & (kl <= hyper.target_kl)
                after = optax.tree.where(goes_on, after, before)
            return (after, goes_on), (Stacked.of({"approx_kl": kl, **metrics}), active)

        per_env, num_envs = (
            settings.rollout_steps // settings.sequence_length,
            rollout.done.shape[1],
        )
        indices = minibatch_indices(
            state.key, per_env, num_envs, settings.epochs, settings.minibatches
        )
        start = (vector, state.optimizer), jnp.bool_(True)
        ((vector, optimizer), _), (metrics, counted) = jax.lax.scan(gradient_step, start, indices)
        means = jax.tree.map(lambda rows: rows.mean(0, where=counted[:, None]), metrics)
        return state.replace(params=unravel(vector), optimizer=optimizer), {
            "explained_variance": _explained_variance(targets),
            **means.by_name(),
        }

    def gradients(self, state: State, sequences: Sequences) -> tuple[Params, Metrics]:
        """Return this device's gradients of the loss on one minibatch, and its terms."""
        return jax.grad(self.objective, has_aux=True)(
            state.params, state, sequences, self.minibatch
        )

    def minibatch(self, state: State, sequences: Sequences) -> Minibatch:
        """Run the model again on some sequences, to give a loss what it reads."""
        (rows, targets), memory = sequences
        context, timestep, like = rows.context, rows.timestep, rows.log_prob
        outputs = self.setup.agent.unroll(
            state.weights, context.replace(memory=memory), rows.sample
        )
        valued = targets.valued
        if self.setup.spec.members and valued is None:
            valued = jnp.ones(like.shape, bool)
        return Minibatch(
            log_ratio=select(context.decided, outputs.log_prob - rows.log_prob),
            advantage=targets.advantage,
            entropy=outputs.entropy,
            value=spread(outputs.value, like),
            value_target=spread(targets.value_target, like),
            old_value=spread(targets.value, like),
            baseline=outputs.baseline,
            old_baseline=targets.baseline,
            policy=outputs.policy,
            extras=outputs.extras,
            observation=context.observation,
            action=rows.action,
            reward=timestep.reward,
            duration=spread(timestep.duration, like),
            next_observation=timestep.observation,
            info=timestep.info,
            params=state.params,
            hyperparameters=state.hyperparameters,
            decided=context.decided,
            valued=valued,
            surrogate=self.surrogate,
        )

    def _normalized(self, targets: Targets, rollout: Rollout) -> Targets:
        """Over the whole rollout, so that even a minibatch of one row keeps its signal."""
        advantage = targets.advantage
        if (
            not self.setup.settings.normalize_advantages
            or advantage.size * collectives.devices() == 1
        ):
            return targets
        mean, variance = collectives.flat_moments(advantage, rollout.context.decided)
        least = _LEAST_SPREAD * self.setup.settings.scale_rewards
        spread = jnp.maximum(jnp.sqrt(variance), least) + 1e-8
        return targets.replace(advantage=(advantage - mean) / spread)

    def objective(
        self, params: Params, state: State, sequences: Sequences, make: Callable[..., Minibatch]
    ) -> tuple[Scalar, Metrics]:
        """Return the loss, and its terms with those that every loss gets."""
        minibatch = make(state.replace(params=params), sequences)
        with blamed("loss", _FORM):
            result = (self.users_loss or self.loss)(minibatch)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"loss must return a pair: it is called as {_FORM}")
        total, terms = result
        if not jnp.isscalar(total):
            found = getattr(total, "shape", total)
            raise ConfigError(f"loss must return a scalar total, not {found}: use minibatch.mean")
        if self.users_loss and self.setup.spec.members:
            total += self._left_out(self.users_loss, minibatch)
        log_ratio, decided = minibatch.log_ratio, minibatch.decided
        change = jnp.expm1(log_ratio)
        clipped = jnp.abs(change) > minibatch.hyperparameters.clip
        return jnp.asarray(total, jnp.float32), {
            "clip_fraction": collectives.local_mean(clipped, decided),
            **as_terms("loss", terms),
            # Under a name of its own, since it stops the update whatever a loss logs as approx_kl.
            "_kl": collectives.local_mean(change - log_ratio, decided),
        }

    def _left_out(self, loss: Loss, minibatch: Minibatch) -> Scalar | float:
        """Return the default loss's term for a part of a team's critic that `loss` never reads.

        A loss that was written for one agent knows neither POCA's baseline nor busy members.
        """

        def uses(name: str) -> bool:
            return is_used_by(
                lambda x: loss(minibatch.replace(**{name: x})), getattr(minibatch, name)
            )

        architecture, hyper = self.setup.agent.architecture, minibatch.hyperparameters
        if architecture.critic == "counterfactual" and not uses("baseline"):
            return hyper.baseline_weight * default_loss(minibatch)[1]["baseline_loss"]
        if architecture.own_clocks and architecture.critic == "own" and not uses("valued"):
            return hyper.value_weight * default_loss(minibatch)[1]["value_loss"]
        return 0.0


def _cut(rollout: Rollout, targets: Targets, length: int) -> Sequences:
    def cut(array: jax.Array) -> jax.Array:
        (steps, num_envs), rest = array.shape[:2], array.shape[2:]
        pieces = array.reshape(steps // length, length, num_envs, *rest).swapaxes(0, 1)
        return pieces.reshape(length, steps // length * num_envs, *rest)

    memory = jax.tree.map(lambda x: cut(x)[0], rollout.context.memory)
    rollout = rollout.replace(
        context=rollout.context.replace(memory=None), next_memory=None, next_previous=None
    )
    return jax.tree.map(cut, (rollout, targets)), memory


def _take(sequences: Sequences, indices: jax.Array) -> Sequences:
    def take(tree: PyTree, axis: int) -> PyTree:
        return jax.tree.map(lambda x: jnp.take(x, indices, axis, mode="clip"), tree)

    return take(sequences[0], 1), take(sequences[1], 0)


def _explained_variance(targets: Targets) -> Scalar:
    """Return 1 - Var(target - V) / Var(target), or NaN where the targets are all equal."""
    _, variance = collectives.flat_moments(targets.value_target, targets.valued)
    _, unexplained = collectives.flat_moments(targets.value_target - targets.value, targets.valued)
    return jnp.where(variance > 0, 1 - unexplained / variance, jnp.nan)


# Sequences are dealt into minibatches without a sort, which on a CPU costs a third of an update.


def envs_per_group(sequences_per_env: int, minibatches: int) -> int:
    """Return the fewest environments whose sequences divide evenly among the minibatches."""
    return minibatches // math.gcd(sequences_per_env, minibatches)


def minibatch_indices(
    key: jax.Array, sequences_per_env: int, num_envs: int, epochs: int, minibatches: int
) -> jax.Array:
    """Return indices [epochs * minibatches, size] into sequences laid out as [time, environment].

    Each group of environments, usually one, is dealt on its own and gives every minibatch an equal
    share. So no row crosses between devices, and their number does not change the minibatches.
    """
    group_size = envs_per_group(sequences_per_env, minibatches)
    groups = num_envs // group_size
    words, counters = jax.random.key_data(key), jnp.arange(2 * _ROUNDS * epochs, dtype=jnp.uint32)
    secrets = _hash(_hash(counters ^ words[0]) ^ words[-1]).reshape(-1, epochs, 1, 1, 1)
    secrets = _hash(secrets ^ _hash(collectives.numbering(groups).astype(jnp.uint32)))
    dealt = _deal(secrets, minibatches, group_size * sequences_per_env // minibatches)
    times, members = (divide(dealt, jnp.int32(group_size)) for divide in (jax.lax.div, jax.lax.rem))
    envs = jnp.arange(groups, dtype=jnp.int32) * group_size + members
    return (times * num_envs + envs).reshape(epochs * minibatches, -1)


def _deal(secrets: jax.Array, rows: int, columns: int) -> jax.Array:
    """Permute the numbers below `rows * columns`, for each epoch and group: [E, rows, columns, G].

    This is a Feistel network on the pair (row, column): each half is shifted in turn by a keyed
    hash of the other. Every shift can be undone, so the whole is a bijection for any shape.
    """

    def shifted(half: jax.Array, by: jax.Array, size: int) -> jax.Array:
        return jax.lax.rem(half + jax.lax.rem(by, jnp.uint32(size)), jnp.uint32(size))

    def mix(pair: tuple[jax.Array, jax.Array], keys: jax.Array) -> tuple[tuple, None]:
        row, column = pair
        row = shifted(row, _hash(column ^ keys[0]), rows)
        return (row, shifted(column, _hash(row ^ keys[1]), columns)), None

    _, epochs, _, _, groups = secrets.shape
    _, row, column, _ = jnp.indices((epochs, rows, columns, groups), jnp.uint32)
    (row, column), _ = jax.lax.scan(mix, (row, column), secrets.reshape(-1, 2, *secrets.shape[1:]))
    return (column * rows + row).astype(jnp.int32)


def _hash(bits: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
