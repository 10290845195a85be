"""What an iteration reports: its episodes, and the figures of `info` with their limits."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxgae.core import collectives
from jaxgae.core.errors import ConfigError
from jaxgae.core.info_keys import HELD, REPEATED
from jaxgae.core.numbers import number
from jaxgae.core.records import Record, select, static
from jaxgae.core.types import Info, MeasureKind, Metrics, Numbers, PerEnv, PerStep, PyTree, Tree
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
# Beside a figure's metric: the two totals that it is the ratio of, and the steps that reported it.
AMOUNT, WEIGHT, COUNT = "_amount.", "_weight.", "_count."
# A policy sits on its limit, and so is always a little to one side of it.
_TOLERANCE = 0.05
_UNITS = {"sum": "episode", "last": "episode", "mean": "decision", "ratio": None}

Verdict: TypeAlias = Literal["met", "undecided", "broken"]


class Stacked(Record):
    """Metrics as one vector for each dtype. A loop would compile a kernel to log each of them."""

    vectors: dict[str, Numbers]
    places: tuple[tuple[str, str, int | range], ...] = static()

    @classmethod
    def of(cls, metrics: Metrics) -> Self:
        """Each metric is a scalar or a vector."""
        parts: dict[str, list[jax.Array]] = {}
        places = []
        for name, value in sorted(jax.tree.map(jnp.asarray, metrics).items()):
            earlier = parts.setdefault(value.dtype.name, [])
            start = sum(map(len, earlier))
            places.append(
                (name, value.dtype.name, range(start, start + len(value)) if value.ndim else start)
            )
            earlier.append(value.ravel())
        return cls(vectors={x: jnp.concatenate(parts[x]) for x in parts}, places=tuple(places))

    def by_name(self) -> dict[str, Numbers]:
        """The vectors may have gained leading axes, which each metric then has."""
        return {name: self.vectors[dtype][..., at] for name, dtype, at in self.places}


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


@dataclasses.dataclass(frozen=True)
class Measure:
    """A figure is sum(amount) / sum(weight). A step that gives NaN has not reported it."""

    key: str
    kind: MeasureKind | Literal["ratio"]

    @property
    def per_episode(self) -> bool:
        return self.kind in ("sum", "last")

    @property
    def at_start(self) -> float:
        """What an episode has before its first report."""
        return 0.0 if self.kind == "sum" else jnp.nan

    @property
    def repeated_key(self) -> str:
        """Where a SimPy step that reported several times has their number, or the last of them."""
        return f"{REPEATED}.{self.kind}.{self.key}"

    def reported(self, rollout: Rollout) -> PerStep:
        """Return each step's one number. A team's members may each give their own."""
        value = self._read(rollout.timestep.info, rollout.done.shape, rollout.log_prob.shape)
        if (repeated := rollout.timestep.info.get(self.repeated_key)) is not None:
            figure = value / repeated if self.kind == "mean" else repeated
            value = jnp.where(jnp.isnan(repeated), value, figure)
        real = rollout.context.real
        return value if real is None else jnp.where(real, value, jnp.nan)

    def shares(self, rollout: Rollout) -> tuple[PerStep, PerStep]:
        """Return each step's amount and weight. Those of a figure per episode say if it came."""
        value, duration = self.reported(rollout), rollout.timestep.duration
        given = ~jnp.isnan(value)
        value = select(given, value)
        if self.kind == "rate":
            return value, select(rollout.context.real, duration)
        weight = select(given, duration if self.kind == "time_mean" else jnp.ones_like(value))
        if self.kind == "mean" and self.repeated_key in rollout.timestep.info:
            weight *= jnp.nan_to_num(rollout.timestep.info[self.repeated_key], nan=1)
        return value * weight, weight

    def so_far(self, start: PerEnv, rollout: Rollout) -> tuple[PerEnv, PerStep, PerStep]:
        """Follow a figure per episode. Return its carry, and its value before and after a step."""

        def add(before: PerEnv, row: tuple[PerEnv, PerEnv]) -> tuple[PerEnv, tuple]:
            value, done = row
            after = before + value if self.kind == "sum" else value
            after = jnp.where(jnp.isnan(value), before, after)
            return jnp.where(done, self.at_start, after), (before, after)

        carry, (before, after) = jax.lax.scan(add, start, (self.reported(rollout), rollout.done))
        return carry, before, after

    def totals(self, start: PerEnv | None, rollout: Rollout) -> tuple[PerEnv | None, jax.Array]:
        """Return any carry, and [2] the amount and the weight of a rollout on all devices."""
        if start is None:
            shares = self.shares(rollout)
        else:
            start, _, after = self.so_far(start, rollout)
            shares = select(rollout.done & ~jnp.isnan(after), (after, jnp.ones_like(after)))
        return start, collectives.total(jnp.stack(shares).sum((1, 2)))

    def _read(self, info: Info, shape: tuple[int, ...], by_member: tuple[int, ...]) -> jax.Array:
        if isinstance(held := info.get(HELD), Mapping) and "duration" in held:
            ticks = held["duration"]
            return self._merged(self._read(held["info"], ticks.shape, ticks.shape), ticks)
        value = jnp.asarray(self._entry(info), jnp.float32)
        if value.shape in (shape, (*shape, 1)):
            return value.reshape(shape)
        if value.shape != by_member:
            raise ConfigError(
                f"info[{self.key!r}] must be one number, or one for each member of a team, but "
                f"has shape {value.shape[len(shape) :]}"
            )
        return self._merged(value, None)

    def _entry(self, info: Info) -> jax.Array:
        entries = {
            jax.tree_util.keystr(path, simple=True, separator="."): value
            for path, value in jax.tree.leaves_with_path(dict(info))
        }
        if self.key not in entries:
            raise ConfigError(
                f"env.report or constraints names {self.key!r}, but the environment's info has "
                f"{', '.join(map(repr, entries)) or 'nothing'}"
            )
        return entries[self.key]

    def _merged(self, values: jax.Array, durations: jax.Array | None) -> jax.Array:
        """Make one number of the last axis: of members, or of held steps with `durations`."""
        given = ~jnp.isnan(values)
        if self.kind in ("sum", "rate"):
            return jnp.where(given.any(-1), jnp.nansum(values, -1), jnp.nan)
        if durations is None or self.kind == "mean":
            return jnp.nanmean(values, -1)
        if self.kind == "last":
            latest = given.cumsum(-1).argmax(-1, keepdims=True)
            return jnp.take_along_axis(values, latest, -1)[..., 0]
        return jnp.nansum(values * durations, -1) / durations.sum(-1, where=given)


@dataclasses.dataclass(frozen=True)
class Quotient(Measure):
    """A user's ratio of two totals, which need not grow on the same steps. `key` is its name.

    A level's total is its integral over time.
    """

    numerator: Measure
    denominator: Measure

    def reported(self, rollout: Rollout) -> PerStep:
        """Only the numerator must be listened for: without a denominator there is no value."""
        return self.numerator.reported(rollout)

    def shares(self, rollout: Rollout) -> tuple[PerStep, PerStep]:
        return self.numerator.shares(rollout)[0], self.denominator.shares(rollout)[0]


Measures: TypeAlias = Mapping[str, Measure]


def sources_of(measures: Iterable[Measure]) -> list[Measure]:
    """Return those that read a key of `info`, with each ratio's two in its place."""
    each = ((x.numerator, x.denominator) if isinstance(x, Quotient) else (x,) for x in measures)
    return [source for own in each for source in own]


def initial_figures(measures: Measures, num_envs: int) -> Metrics:
    return {
        name: jnp.full(num_envs, measure.at_start, jnp.float32)
        for name, measure in measures.items()
        if measure.per_episode
    }


def figure_metrics(
    measures: Measures, carried: Metrics, rollout: Rollout
) -> tuple[Metrics, Metrics]:
    """Carry the figures per episode on, and return each figure of this rollout under its name."""
    carries: Metrics = {}
    metrics: Metrics = {}
    for name, measure in measures.items():
        carry, (amount, weight) = measure.totals(carried.get(name), rollout)
        carries |= {} if carry is None else {name: carry}
        count = collectives.total((~jnp.isnan(measure.reported(rollout))).sum(dtype=jnp.int32))
        metrics[name] = jnp.where(weight > 0, amount / weight, jnp.nan)
        metrics |= {AMOUNT + name: amount, WEIGHT + name: weight, COUNT + name: count}
    return carries, metrics


def describe_unreported(measure: Measure, when: str) -> str:
    key = sources_of([measure])[0].key
    return f"the environment's info had no {key!r} {when}: check its spelling"


def describe_undivided(measure: Quotient, when: str) -> str:
    return (
        f"{measure.key} has no value, as {measure.denominator.key!r} did not come to more than 0 "
        f"{when}: if it should have, check its spelling"
    )


@dataclasses.dataclass(frozen=True)
class Constraint:
    """`side` is "at_most" or "at_least"."""

    measure: Measure
    side: str
    limit: float

    @property
    def name(self) -> str:
        """That of its figure in a log."""
        return f"constraint.{self.measure.key}"

    @property
    def sign(self) -> int:
        return 1 if self.side == "at_most" else -1

    @property
    def per(self) -> str | None:
        return _UNITS.get(self.measure.kind, "time")

    @property
    def origin(self) -> Numbers:
        """What the limit's size is measured from: 95% in time is as strict as 5% late."""
        return 1.0 * (self.limit > 0.5) * (self.limit <= 1) * (self.measure.kind == "ratio")

    @property
    def size(self) -> Numbers:
        return abs(self.limit - self.origin)

    def excess(self, value: Numbers) -> Numbers:
        """Return how far a value is on the wrong side of the limit."""
        return self.sign * (value - self.limit)

    def shortfall(self, value: float | None) -> float:
        """Return 0 if a value keeps the limit, and otherwise how badly it misses."""
        if value is None:
            return float("inf")
        excess, size = self.excess(value), self.size
        return 0.0 if excess <= _TOLERANCE * size else excess / (size or 1)

    def verdict(self, value: float | None, half_width: float | None) -> Verdict:
        """A limit is met if all of an interval keeps it, and broken if none of it does."""
        if value is None or half_width is None:
            return "undecided"
        misses = [self.shortfall(end) != 0 for end in (value - half_width, value + half_width)]
        return "broken" if all(misses) else "undecided" if any(misses) else "met"

    def __str__(self) -> str:
        unit = "unit of time" if self.per == "time" else self.per
        per = "on average over time" if self.measure.kind == "time_mean" else f"per {unit}"
        limit = f"{self.measure.key} {self.side.replace('_', ' ')} {number(self.limit, 6)}"
        return f"{limit} {per}" if self.per else limit
