"""What `tune_rule` and `tune` share: the ranges of a search, and asking Optuna what to try."""

import contextlib
import dataclasses
import itertools
import math
import numbers
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxgae.api.limits import MOST_COMBINATIONS, check_limit
from jaxgae.config.sources import parse_axis
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.files import as_json
from jaxgae.reports import searches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Settings: TypeAlias = dict[str, Any]
# As a user gives them: (low, high), (low, high, "log") or a list of choices, by name.
Ranges: TypeAlias = Mapping[str, Any]
# What Optuna sees of some settings, with each choice as its index.
_Point: TypeAlias = tuple[float, ...]

# Optuna draws this many trials at random, before it looks at any score.
BLIND_TRIALS = 10
# Where Optuna repeats itself, it is asked this often, and then points are drawn at random.
_ASKS, _DRAWS = 6, 100_000
_FORMS = '(low, high), (low, high, "log") or a list of choices in square brackets'
_NUMBER = r"\s*[-+]?(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?\s*"


@dataclasses.dataclass(frozen=True)
class Range:
    """From `low` to `high`, both included. With `choices`, those are the first and last index."""

    low: float
    high: float
    log: bool = False
    choices: tuple = ()

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.is_whole or self.low == self.high else math.inf

    @property
    def extremes(self) -> Sequence[Any]:
        """Both ends, or every choice: what to check before a search starts."""
        return self.choices or (self.low, self.high)

    def value(self, place: float) -> Any:
        return self.choices[int(place)] if self.choices else place

    def place(self, value: Any) -> float | None:
        """Undo `value`, or return None if it lies outside. It may have been stored as JSON."""
        if self.choices:
            same = (i for i, x in enumerate(self.choices) if x is value)
            equal = (i for i, x in enumerate(self.choices) if as_json(x) == as_json(value))
            return next(itertools.chain(same, equal), None)
        if _is_number(value) and self.low <= value <= self.high:
            return float(value) if not self.is_whole else None if value % 1 else int(value)
        return None


def read_ranges(ranges: Ranges) -> dict[str, Range]:
    if not (isinstance(ranges, Mapping) and ranges and all(isinstance(x, str) for x in ranges)):
        raise ConfigError(f"a search needs a dict by name, each with {_FORMS}, not {ranges!r}")
    return {name: _read(name, given) for name, given in ranges.items()}


def parse_ranges(arguments: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """Read KEY=LOW:HIGH, KEY=LOW:HIGH:log and KEY=A,B,C. Also return any other KEY=VALUE as is."""
    ranges: dict[str, Any] = {}
    fixed, keys = [], set()
    for argument in arguments:
        key, values = parse_axis(argument)
        text = argument.partition("=")[2].strip()
        if key in keys:
            raise ConfigError(f"{key} is given twice")
        keys.add(key)
        if ends := re.fullmatch(rf"({_NUMBER}):({_NUMBER})(?::(log))?", text):
            ranges[key] = (*map(_number, ends.groups()[:2]), *filter(None, [ends[3]]))
        elif re.match(rf"{_NUMBER}(:|,.*:|(\.\.|-){_NUMBER}(:|$))", text):
            raise ConfigError(
                f"cannot read {argument}: write a range as {key}=1:8, {key}=0.5:2.0 or "
                f"{key}=1e-4:1e-2:log, and choices as {key}=A,B,C"
            )
        elif "" in values and values[1:]:
            raise ConfigError(f"{argument} has an empty choice: remove a comma")
        elif values[1:]:
            ranges[key] = values
        else:
            fixed.append(argument)
    return ranges, fixed


class Search:
    """Proposes up to `trials` settings, and none twice. Higher scores are better.

    The same seed and scores give the same proposals, and several may await their scores at once.
    Where `trials` covers every combination, all are proposed in order. `first` goes ahead of the
    others, if it lies within the ranges.
    """

    def __init__(
        self, ranges: Mapping[str, Range], trials: int, seed: int, first: Settings | None = None
    ) -> None:
        for name, value, least in ("trials", trials, 1), ("seed", seed, 0):
            if not (_is_number(value) and isinstance(value, numbers.Integral) and value >= least):
                raise ConfigError(f"{name} must be a whole number from {least} up, not {value!r}")
        check_limit(trials, MOST_COMBINATIONS, "trials", "search with fewer")
        with warnings.catch_warnings():  # In a notebook it asks for widgets, for a bar that is off.
            warnings.filterwarnings("ignore", module="tqdm")
            self._optuna = optuna = require("optuna", "tune")
        self._ranges, size = ranges, math.prod(each.size for each in ranges.values())
        self.trials = int(min(trials, size))
        self._waiting: dict[_Point, Any] = {}
        self._met: set[_Point] = set()
        self._distributions = {name: self._distribution(each) for name, each in ranges.items()}
        axes = ([x.low + i for i in range(int(x.size))] for x in ranges.values())
        grid = itertools.product(*axes) if size <= trials else ()
        self._planned = itertools.chain(filter(None, [self._point(first) if first else None]), grid)
        with self._quiet():
            seed, samplers = int(seed) % 2**32, optuna.samplers
            self._random = samplers.RandomSampler(seed=(seed + 1) % 2**32)
            sampler = samplers.TPESampler(
                seed=seed, n_startup_trials=BLIND_TRIALS, multivariate=True, constant_liar=True
            )
            self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self) -> Settings | None:
        """Return the next settings to try, or None once there are no more."""
        if len(self._met) >= self.trials:
            return None
        with self._quiet():
            point = self._first_new(self._planned) or self._proposed() or self._drawn()
            if point is None:
                return None
            self._begin(point)
        return {
            name: x.value(at) for (name, x), at in zip(self._ranges.items(), point, strict=True)
        }

    def tell(
        self,
        settings: Settings,
        score: float | None,
        *,
        shortfall: float = 0.0,
        stopped_at: int | None = None,
    ) -> None:
        """Report on a trial, which may also be one from an earlier process.

        Best are finished trials. Then come those that were `stopped_at` a stage from 0 up, the
        later the better, those with a `shortfall` on their constraints, and those with no score.
        """
        if (point := self._point(settings)) is None:
            raise ConfigError(f"the trial {settings} lies outside the ranges of this search")
        with self._quiet():
            self._begin(point)
            trial = self._waiting.pop(point)
            if score is not None and math.isfinite(score):
                if not shortfall and stopped_at is None:
                    self._study.tell(trial, score)
                    return
                # Optuna ranks pruned trials by their last step, and then by its value.
                trial.report(*((-shortfall, 0) if shortfall else (score, 1 + (stopped_at or 0))))
            self._study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)

    def survivors(self, scores: Sequence[float], percent: float) -> list[int]:
        """Return the indices of those that Optuna does not prune, of trials at the same stage."""
        optuna = self._optuna
        with self._quiet():
            study = optuna.create_study(direction="maximize")
            for score in scores:
                trial = optuna.trial.create_trial(value=score, intermediate_values={0: score})
                study.add_trial(trial)
            pruner = optuna.pruners.PercentilePruner(percent, n_startup_trials=0)
            return [trial.number for trial in study.trials if not pruner.prune(study, trial)]

    def _proposed(self) -> _Point | None:
        """Optuna steers away from a repeat for as long as that seems to be running."""
        repeats, found = list[Any](), None
        while found is None and len(repeats) < _ASKS:
            trial = self._study.ask(self._distributions)
            if (point := tuple(trial.params[name] for name in self._ranges)) in self._met:
                repeats.append(trial)
            else:
                self._waiting[found := point] = trial
        for trial in repeats:
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        return found

    def _drawn(self) -> _Point | None:
        draw, pairs = self._random.sample_independent, self._distributions.items()
        return self._first_new(
            tuple(draw(self._study, None, *pair) for pair in pairs) for _ in range(_DRAWS)
        )

    def _first_new(self, points: Iterator[_Point]) -> _Point | None:
        return next((point for point in points if point not in self._met), None)

    def _begin(self, point: _Point) -> None:
        self._met.add(point)
        if point not in self._waiting:
            self._study.enqueue_trial(dict(zip(self._ranges, point, strict=True)))
            self._waiting[point] = self._study.ask(self._distributions)

    def _point(self, settings: Settings) -> _Point | None:
        places: Any = tuple(each.place(settings[name]) for name, each in self._ranges.items())
        return None if None in places else places

    def _distribution(self, given: Range) -> Any:
        kinds, choices = self._optuna.distributions, given.choices
        # Numbers in order keep it, so that a trial says something of its neighbours.
        if not (all(map(_is_number, choices)) and [*choices] == sorted(choices)):
            return kinds.CategoricalDistribution(range(len(choices)))
        kind = kinds.IntDistribution if given.is_whole else kinds.FloatDistribution
        return kind(given.low, given.high, log=given.log)

    @contextlib.contextmanager
    def _quiet(self) -> Iterator[None]:
        """A user's own studies stay as talkative as they were."""
        logging = self._optuna.logging
        level = logging.get_verbosity()
        logging.set_verbosity(logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", self._optuna.exceptions.ExperimentalWarning)
                yield
        finally:
            logging.set_verbosity(level)


def plot_search(
    table: Sequence[Mapping[str, Any]], ranges: Mapping[str, Range], measure: str
) -> "Figure":
    """Draw each trial's score against its number, and against each setting that varied.

    The winner's row comes first. A row has its `trial` number, `settings` and `mean`, and may say
    that it was `stopped` early or has `unmet` constraints.
    """
    axes = {
        name: searches.Axis(
            [each.place(row["settings"][name]) for row in table],
            each.is_whole,
            each.log,
            each.choices,
        )
        for name, each in ranges.items()
        if each.size > 1
    }
    return searches.plot(table, axes, measure)


def _read(name: str, given: Any) -> Range:
    if isinstance(given, list | range) or (isinstance(given, np.ndarray) and given.ndim):
        check_limit(len(given), MOST_COMBINATIONS, f"choices of {name}", "give it as (low, high)")
        if not len(given):
            raise ConfigError(f"{name} has no choices")
        plain = [x.item() if isinstance(x, np.generic) else x for x in given]
        if len(plain) == 3 and all(map(_is_number, plain[:2])) and str(plain[2]) == "log":
            raise ConfigError(f"{name} is a list of choices: write a range as {tuple(plain)}")
        once = {(type(x), x if np.isscalar(x) else id(x)): x for x in plain}
        return Range(0, len(once) - 1, choices=tuple(once.values()))
    is_range = isinstance(given, tuple) and len(given) > 1 and all(map(_is_number, given[:2]))
    if not (is_range and [*map(str, given[2:])] in ([], ["log"])):
        raise ConfigError(f"{name} must be {_FORMS}, not {given!r}")
    kind = int if all(isinstance(end, numbers.Integral) for end in given[:2]) else float
    low, high, log = kind(given[0]), kind(given[1]), len(given) > 2
    if not (abs(high - low) < 2**53 if kind is int else math.isfinite(high - low)):
        raise ConfigError(f"{name} needs finite ends that are not so far apart, not {given!r}")
    if low > high:
        raise ConfigError(f"{name} runs from {low} down to {high}: put the lower end first")
    if log and low <= 0:
        raise ConfigError(f'{name} is searched on a "log" scale, so it must start above 0')
    return Range(low, high, log)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _number(text: str) -> float:
    text = text.replace("_", "")
    return float(text) if re.search("[.eE]", text) else int(text)
