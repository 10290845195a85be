"""What an iteration reports about its rollout. Rewards and times here are always the real ones."""

import jax
import jax.numpy as jnp

from jaxgae import across
from jaxgae.learn.advantages import Targets
from jaxgae.learn.rewards import running_totals
from jaxgae.learn.rollout import Rows

Metrics = dict[str, jax.Array]

EPISODE_METRICS = ("return", "episode_steps", "episode_time")


def initial_totals(num_envs: int) -> Metrics:
    return {name: jnp.zeros(num_envs, jnp.float32) for name in EPISODE_METRICS}


def episode_metrics(totals: Metrics, rows: Rows) -> tuple[Metrics, Metrics]:
    """Carry each episode's totals on, and average those that ended (NaN where none did)."""
    rewards, durations = rows.total_reward, rows.timestep.duration
    amounts = dict(zip(EPISODE_METRICS, (rewards, rows.step_counts, durations), strict=True))
    totals, so_far = running_totals(totals, amounts, rows.done)
    sums = {name: values.sum(where=rows.done) for name, values in so_far.items()}
    sums, episodes = across.total((sums, rows.done.sum(dtype=jnp.int32)))
    reward, duration = across.mean(rewards, rows.real), across.mean(durations, rows.real)
    return totals, {
        **{name: value / episodes for name, value in sums.items()},
        "episodes": episodes,
        "reward": reward,
        "duration": duration,
        "reward_rate": reward / duration,
        "elapsed": across.total(durations.sum()),
    }


def explained_variance(targets: Targets, present: jax.Array | None) -> jax.Array:
    """Return 1 - Var(target - V) / Var(target), or NaN where the targets are all equal."""
    counted = targets.counted(present)
    _, variance = across.flat_moments(targets.value_target, counted)
    _, unexplained = across.flat_moments(targets.value_target - targets.value, counted)
    return jnp.where(variance > 0, 1 - unexplained / variance, jnp.nan)
