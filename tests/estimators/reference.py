"""Random rollouts, and the estimators as explicit float64 sums that share no code with jaxgae."""

import numpy as np


def random_rollout(shape, seed=0):
    """Return the array arguments of `gae`, with both kinds of ending and some durations of 0."""
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, *shape)).astype(np.float32)
    durations = rng.exponential(size=shape) * (rng.random(shape) > 0.15)
    return {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "durations": durations.astype(np.float32),
        "terminated": rng.random(shape) < 0.15,
        "truncated": rng.random(shape) < 0.15,
    }


def without(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}


def residuals(rollout, gamma, reward_at="start"):
    durations = np.asarray(rollout["durations"], np.float64)
    discounts = gamma**durations
    weights = {"start": 1.0, "end": discounts}.get(reward_at)
    if reward_at == "spread":
        weights = np.vectorize(mean_discount)(gamma, durations)
    future = np.where(rollout["terminated"], 0, discounts * rollout["next_values"])
    return weights * rollout["rewards"] + future - rollout["values"]


def mean_discount(gamma, duration):
    if gamma == 1 or duration == 0:
        return 1.0
    if gamma == 0:
        return 0.0
    log_discount = duration * np.log(gamma)
    return np.expm1(log_discount) / log_discount


def advantages(rollout, gamma, lam, lam_per="time", reward_at="start"):
    """Sum each later residual of the episode, weighted by the time that passes until it."""
    errors = residuals(rollout, gamma, reward_at)
    ends = rollout["terminated"] | rollout["truncated"]
    totals = np.zeros_like(errors)
    for start, *column in np.ndindex(errors.shape):
        elapsed = 0.0
        for row in range(start, len(errors)):
            trace_age = elapsed if lam_per == "time" else row - start
            totals[start, *column] += gamma**elapsed * lam**trace_age * errors[row, *column]
            if ends[row, *column]:
                break
            elapsed += float(rollout["durations"][row, *column])
    return totals
