"""From `env.report` and `[constraints]` to what a run measures."""

from jaxgae.config import Config
from jaxgae.core.types import MeasureKind
from jaxgae.envs.driver import Driver
from jaxgae.envs.simulators.driver import SimulatorDriver
from jaxgae.learners.constraints import Constraint
from jaxgae.learners.measures import Measure, Measures

_KINDS: dict[str, tuple[MeasureKind, ...]] = {
    "time": ("rate", "time_mean"),
    "episode": ("sum", "last"),
    "decision": ("mean",),
}


def constraints_of(config: Config) -> list[Constraint]:
    return [
        Constraint(Measure(key, _kind(limit.per, config.env.report.get(key))), side, bound)
        for key, limit in config.constraints.items()
        for side, bound in (("at_most", limit.at_most), ("at_least", limit.at_least))
        if bound is not None
    ]


def watched_measures(config: Config, driver: Driver) -> Measures:
    """Return the figures by their names in a log, and have simulators pass their keys on."""
    limited = {own.name: own.measure for own in constraints_of(config)}
    reported = {own.key: own for own in limited.values()}
    reported |= {key: Measure(key, kind) for key, kind in config.env.report.items()}
    if reported and isinstance(driver, SimulatorDriver):
        used = *reported.values(), *limited.values()
        driver.expose_info(list(reported), [own.key for own in used if own.kind in ("sum", "rate")])
    return {f"info.{key}": measure for key, measure in reported.items()} | limited


def _kind(per: str | None, reported: MeasureKind | None) -> MeasureKind:
    """A limit is per unit of time, unless its figure is reported as one that has no rate."""
    if per is None:
        return reported if reported in ("time_mean", "mean", "last") else "rate"
    return reported if reported in _KINDS[per] else _KINDS[per][0]
