"""From the layouts that other agents keep their data in to the rows that the estimators take."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.estimators import checks
from jaxgae.estimators.checks import Numbers


def shift_values(values: Numbers, last_value: Numbers, *, time_axis: int = 0) -> jax.Array:
    """Return [T, ...] `next_values`: V'_t = V_{t+1}, and `last_value` on the last row.

    After a truncation V_{t+1} belongs to the next episode. Put the value of the final observation
    on those rows: `jnp.where(truncated, final_values, shift_values(values, last_value))`.

    Args:
        values: [T, ...] the value of the state where each decision was taken.
        last_value: [...] the value of the state after the last row.
        time_axis: The axis of length T.

    Here the second row is truncated in a state of value 8:

    >>> import jax.numpy as jnp
    >>> from jaxgae import shift_values
    >>> shifted = shift_values([1, 2, 4], last_value=6)
    >>> shifted.tolist()
    [2, 4, 6]
    >>> jnp.where(jnp.array([False, True, False]), 8, shifted).tolist()
    [2, 8, 6]
    """
    rows, last = checks.as_array("values", values), checks.as_array("last_value", last_value)
    axis = checks.checked_time_axis(time_axis, "values", rows)
    row_shape = rows.shape[:axis] + rows.shape[axis + 1 :]
    checks.check_shape("last_value", last, "one row of values", row_shape)
    extended = jnp.concatenate([rows, jnp.expand_dims(last, axis)], axis)
    return jax.lax.slice_in_dim(extended, 1, None, axis=axis)


@dataclasses.dataclass(frozen=True, eq=False)
class JoinedEpisodes:
    """Episodes laid end to end on axis 0.

    Attributes:
        arrays: Keyword arguments for `gae`: `rewards`, `values`, `next_values`, `durations`,
            `terminated` and `truncated`, as NumPy arrays.
        lengths: The number of steps in each episode.
    """

    arrays: dict[str, np.ndarray]
    lengths: tuple[int, ...]

    def split(self, result: Numbers) -> list[np.ndarray]:
        """Cut a [sum(lengths), ...] array into one NumPy array per episode."""
        if isinstance(result, tuple):
            raise ValueError("result must be one array: split advantages and targets separately")
        rows = _host_array("result", result)
        if rows.shape[:1] != (sum(self.lengths),):
            raise ValueError(f"result must have {sum(self.lengths)} rows, got shape {rows.shape}")
        bounds = itertools.accumulate(self.lengths, initial=0)
        return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]


def join_episodes(
    rewards: Sequence[Numbers],
    values: Sequence[Numbers],
    *,
    terminated: Numbers,
    durations: Sequence[Numbers] | None = None,
) -> JoinedEpisodes:
    """Lay episodes of unequal length end to end, on the host, for one call of an estimator.

    Args:
        rewards: For each episode, its [T, ...] rewards.
        values: For each episode, [T + 1, ...] values. The last is that of the final state, and is
            ignored if the episode terminated.
        terminated: For each episode, True if it terminated, and False if it was truncated or is
            still running.
        durations: For each episode, [T, ...] durations or a scalar. None means 1.

    Returns:
        The joined `arrays`, and a `split` method that cuts results back into episodes.

    The first episode terminated, so its last value, 8, is ignored. The second bootstraps from 6:

    >>> from jaxgae import gae, join_episodes
    >>> joined = join_episodes(
    ...     rewards=[[1, 3], [3]],
    ...     values=[[1, 2, 8], [4, 6]],
    ...     durations=[[2, 1], [3]],
    ...     terminated=[True, False],
    ... )
    >>> advantages, _ = gae(**joined.arrays, gamma=0.5, lam=0.5)
    >>> [[round(x, 4) for x in episode.tolist()] for episode in joined.split(advantages)]
    [[0.5625, 1.0], [-0.25]]
    """
    count = len(rewards)
    if count == 0:
        raise ValueError("rewards must hold at least one episode")
    durations = [1] * count if durations is None else durations
    for name, given in (("values", values), ("durations", durations)):
        if not hasattr(given, "__len__") or len(given) != count:
            raise ValueError(f"{name} must have one entry for each of the {count} episodes")
    endings = np.asarray(checks.as_flags("terminated", terminated))
    checks.check_shape("terminated", endings, "the number of episodes", (count,))

    episodes = [
        _episode_rows(index, *episode)
        for index, episode in enumerate(zip(rewards, values, durations, endings, strict=True))
    ]
    row_shape = episodes[0]["rewards"].shape[1:]
    for index, episode in enumerate(episodes):
        shape = (len(episode["rewards"]), *row_shape)
        checks.check_shape(f"rewards[{index}]", episode["rewards"], "rewards[0]", shape)
    return JoinedEpisodes(
        arrays={name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]},
        lengths=tuple(len(episode["rewards"]) for episode in episodes),
    )


def _episode_rows(
    index: int, rewards: Numbers, values: Numbers, durations: Numbers, terminated: bool
) -> dict[str, np.ndarray]:
    rewards = _host_array(f"rewards[{index}]", rewards)
    values = _host_array(f"values[{index}]", values)
    durations = _host_array(f"durations[{index}]", durations)
    checks.checked_time_axis(0, f"rewards[{index}]", rewards)
    one_more = (len(rewards) + 1, *rewards.shape[1:])
    checks.check_shape(f"values[{index}]", values, f"rewards[{index}] plus a final state", one_more)
    if durations.ndim:
        checks.check_shape(f"durations[{index}]", durations, f"rewards[{index}]", rewards.shape)
    checks.check_durations(f"durations[{index}]", durations)

    is_last = np.zeros(rewards.shape, bool)
    is_last[-1:] = True
    return {
        "rewards": rewards,
        "values": values[:-1],
        "next_values": values[1:],
        "durations": np.broadcast_to(durations, rewards.shape),
        "terminated": is_last & terminated,
        "truncated": is_last & (not terminated),
    }


def _host_array(name: str, numbers: Numbers) -> np.ndarray:
    return np.asarray(checks.as_array(name, numbers))
