"""What an iteration reports about its rollout. Rewards and times here are always the real ones."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Metrics, PerStep, PyTree, Tree
from jaxgae.learners.transition import Rollout

EPISODE_METRICS = ("return", "episode_steps", "episode_time")
# Every run logs these itself.
_TAKEN = {
    *EPISODE_METRICS,
    *("episodes", "terminations", "reward", "duration", "reward_rate", "elapsed"),
    *("fault", "stray_part"),
    *("learning_rate", "parameter_norm", "step", "seed", "time", "wall_time", "steps_per_second"),
}
_TAKEN_STARTS = "info.", "eval.", "constraint.", "multiplier.", "_"


def initial_totals(num_envs: int) -> Metrics:
    return {name: jnp.zeros(num_envs, jnp.float32) for name in EPISODE_METRICS}


def episode_metrics(totals: Metrics, rollout: Rollout) -> tuple[Metrics, Metrics]:
    """Carry each episode's totals on, and average those that ended (NaN where none did)."""
    rewards, durations, done = rollout.total_reward, rollout.timestep.duration, rollout.done
    amounts = dict(zip(EPISODE_METRICS, (rewards, rollout.step_counts, durations), strict=True))
    totals, so_far = running_totals({name: totals[name] for name in amounts}, amounts, done)
    sums = {name: values.sum(where=done) for name, values in so_far.items()}
    counts = [x.sum(dtype=jnp.int32) for x in (done, rollout.timestep.terminated)]
    sums, (episodes, terminations) = collectives.total((sums, counts))
    reward, duration = (collectives.mean(x, rollout.context.real) for x in (rewards, durations))
    return totals, {
        **{name: value / episodes for name, value in sums.items()},
        "episodes": episodes,
        "terminations": terminations,
        "reward": reward,
        "duration": duration,
        "reward_rate": reward / duration,
        "elapsed": collectives.total(durations.sum()),
    }


def running_totals(
    start: Tree, amounts: Tree, done: PerStep, discounts: PerStep | None = None
) -> tuple[Tree, Tree]:
    """Add up amounts [T, B] within each episode. Return the carry [B] and the totals [T, B]."""

    def add(carry: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        amount, ended, discount = row
        totals = jax.tree.map(jnp.add, carry, amount)
        kept = totals if discount is None else discount * totals
        return jax.tree.map(lambda total: jnp.where(ended, 0, total), kept), totals

    return jax.lax.scan(add, start, (amounts, done, discounts))


def as_terms(part: str, terms: object) -> Metrics:
    """Check what a user's part wants logged."""
    if not isinstance(terms, Mapping):
        raise ConfigError(f"{part} must give its terms as a dict of scalars, not {terms!r}")
    for name, value in terms.items():
        if not isinstance(name, str) or name in _TAKEN or name.startswith(_TAKEN_STARTS):
            raise ConfigError(f"{part} cannot log a term as {name!r}: choose another name")
        if not jnp.isscalar(value) or isinstance(value, str):
            found = getattr(value, "shape", value)
            raise ConfigError(f"{part}'s term {name!r} must be a scalar, not {found!r}")
    return {name: jnp.asarray(value, jnp.float32) for name, value in terms.items()}
