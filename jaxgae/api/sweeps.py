"""Training many combinations of settings in as few programs as can be, and ranking them."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxgae
from jaxgae.api.environments import make_driver
from jaxgae.api.launch import Call, check_loggers, launch, relaunch
from jaxgae.api.limits import MOST_COMBINATIONS, check_limit
from jaxgae.api.logged_decisions import digest, is_log
from jaxgae.api.parts import KEYS, Origin, Parts
from jaxgae.api.plan import Plan, env_arguments, opened
from jaxgae.api.resumption import past_of_folder
from jaxgae.api.run_config import with_earlier_defaults
from jaxgae.api.survey import Survey
from jaxgae.config import Config, ConfigSource
from jaxgae.config.fields import DISCOUNT_KEYS
from jaxgae.config.sources import dotted
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.files import as_json
from jaxgae.core.types import EnvSource
from jaxgae.envs.driver import Driver
from jaxgae.evaluation.scores import mean_and_half_width
from jaxgae.evaluation.verdicts import MEASURES, usual_measure
from jaxgae.learners.learner import LearnerFactory
from jaxgae.learners.optimizer import OptimizerFactory
from jaxgae.learners.ppo.loss import Loss
from jaxgae.learners.state import Hyperparameters
from jaxgae.learners.trajectory import Transform
from jaxgae.models.modules import Module
from jaxgae.policies.policy import Policy
from jaxgae.reports import plots, tables
from jaxgae.storage.folder import RunFolder, write_json
from jaxgae.training import machines
from jaxgae.training.results import Report, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CURVES = 10
# Of a survey. Folders store them in this order.
_SIGNS = "duration", "reward", "rewarded", "terminates", "has_goal"
# Values by dotted key, of which every combination is tried, or a list of such combinations.
Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
# As in a run's summary.json.
Summary = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """`table` and `results` have an entry for each combination, the best first.

    A row of the table holds the combination's `settings`, the `mean` over seeds of the evaluation
    named by `ranked_by` with the `half_width` of its 95% interval, the `scores` of each seed, the
    numbers of `failed_seeds` and of `unmet_seeds`, which miss a constraint, and the name of its run
    `folder`.
    """

    ranked_by: str
    table: list[dict[str, Any]]
    results: list[Result]

    def __repr__(self) -> str:
        return tables.ranking(self.ranked_by, self.table)

    def to_pandas(self) -> Any:
        """Return the table as a DataFrame, with a column for each swept key."""
        rows = [{**row["settings"], **row} for row in self.table]
        return require("pandas", "notebook").DataFrame(rows).drop(columns="settings")

    def plot(self) -> "Figure":
        """Draw the learning curves of the ten best combinations."""
        logs = {
            ", ".join(f"{key}={value}" for key, value in row["settings"].items()): result.metrics
            for row, result in zip(self.table[:_MOST_CURVES], self.results, strict=False)
            if result.metrics
        }
        return plots.compare(logs, None if self.ranked_by == "return" else self.ranked_by, "step")


def sweep(
    config: ConfigSource | None,
    grid: Grid,
    *,
    env: EnvSource = None,
    network: Module = None,
    model: Module = None,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    transform: Transform | None = None,
    learner: LearnerFactory | None = None,
    start_from: Origin | None = None,
    out: str | os.PathLike[str] | None = None,
    rank_by: str | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Train `num_seeds` seeds for every combination in `grid`, such as {"time.lam": [0.9, 1]}.

    `grid` may also list the points to try, as [{"time.lam": 0.8}, {"learner.clip": 0.1}] does.
    Those that differ only in `seed`, scalars, a learner's numeric kwargs and a JAX environment's
    real-valued parameters train together as one compiled program.
    `rank_by` is "return" or "reward_rate"; by default as in `compare`. `out` gets
    a run folder for each combination; if it holds this same sweep, that is finished. The
    other arguments are as in `train`.

    >>> import jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=65536", "eval.max_steps=100")
    >>> jaxgae.sweep(config, {"learner.learning_rate": [0, 1e-3]}).table[0]["settings"]
    {'learner.learning_rate': 0.001}
    """
    combinations = _combinations(grid)
    configs = [Config.load({} if config is None else config, settings) for settings in combinations]
    parts = Parts(env, network, model, optimizer, loss, transform, learner, start_from)
    check_ranking(configs, {key for each in combinations for key in each}, parts, rank_by)
    root = None if out is None else RunFolder(out)
    if (begun_as := root and stored_plan(root)) and "version" not in begun_as:
        configs = list(map(with_earlier_defaults, configs))
    digits = len(str(len(configs) - 1))
    folders = [
        root and RunFolder(root.path / f"{i:0{digits}}", in_held_sweep=True)
        for i in range(len(configs))
    ]
    call = Call((), progress, tolerant=True)

    def ranking() -> Sweep:
        done = sorted(call.results)
        return _ranked([combinations[i] for i in done], [call.results[i] for i in done], rank_by)

    with call.recoverable(ranking), contextlib.ExitStack() as stack, contextlib.ExitStack() as last:
        for each in configs:
            check_loggers(each, root)
        # A mistake in the last must not wait for the others to train.
        groups, plan = _rehearsed(configs, parts, last)
        environment = signs_for(root, plan) if root else {}
        with machines.together():
            if root and machines.is_writer():
                stack.enter_context(claimed(root, configs, parts, environment))
            begun = {i: each for i, each in enumerate(folders) if each and each.config.exists()}
        if begun or len(groups) > 1:
            last.close()
        for index, folder in begun.items():
            with past_of_folder(folder, parts, {}) as past:
                relaunch(call, past, folder, index)
        for group in filter(None, ([i for i in group if i not in begun] for group in groups)):
            with last:
                if len(group) < len(configs):
                    plan = last.enter_context(opened([configs[i] for i in group], parts))
                launch(call, plan, {i: folders[i] for i in group})
        ranked = ranking()
        if root and machines.is_writer():
            _write(ranked, root.path)
    return ranked


def check_ranking(
    configs: Sequence[Config], varied: Collection[str], parts: Parts, rank_by: str | None
) -> None:
    if rank_by not in (None, *MEASURES):
        raise ConfigError(f'rank_by must be "return" or "reward_rate", not {rank_by!r}')
    if any(own.eval.episodes == 0 for own in configs):
        raise ConfigError("settings are ranked by evaluation, which eval.episodes = 0 would skip")
    for name, key in KEYS.items():
        if key in varied and getattr(parts, name) is not None:
            raise ConfigError(f"{key} is swept, but {name}= would override it")


def _rehearsed(
    configs: Sequence[Config], parts: Parts, last: contextlib.ExitStack
) -> tuple[list[list[int]], Plan]:
    """Return the configs' indices by program, and the plan of the last, which `last` holds open."""
    groups, waiting = [], by_program(configs, parts.env)
    while waiting:
        last.close()
        group = waiting.pop(0)
        plan = last.enter_context(opened([configs[i] for i in group], parts))
        alike = _grouped(range(len(group)), plan.constants)
        if len(alike) > 1:
            waiting += [[group[place] for place in places] for places in alike]
            continue
        plan.rehearse()
        groups.append(group)
    return groups, plan


def by_program(configs: Sequence[Config], env: EnvSource) -> list[list[int]]:
    """Return the configs' indices in groups that differ only in numbers that may be traced."""
    found = []
    for group in _grouped(range(len(configs)), lambda index: _static_settings(configs[index])):
        by_arguments = _grouped(group, lambda index: env_arguments(configs[index]))
        found += by_arguments if len(by_arguments) == 1 else _merged(by_arguments, configs, env)
    return found


def _static_settings(config: Config) -> Hashable:
    scalars = {field.name for field in dataclasses.fields(Hyperparameters)}
    left_out: Any = {
        "seed": True,
        "learner": scalars,
        "time": {"lam", *DISCOUNT_KEYS},
        "env": {"kwargs"},
    }
    given = config.model_dump(exclude=left_out, exclude_unset=True)
    kwargs = jax.tree.map(lambda x: 0 if type(x) in (int, float) else x, config.learner.kwargs)
    return repr(({key: value for key, value in given.items() if value != {}}, kwargs))


def _merged(groups: list[list[int]], configs: Sequence[Config], env: EnvSource) -> list[list[int]]:
    """Join the groups whose environments differ only in the values of their parameters."""
    merged: list[tuple[Driver, list[int]]] = []
    for group in groups:
        with contextlib.closing(make_driver(configs[group[0]].env, env)) as driver:
            if not (driver.compiled and driver.identity):
                return groups
        twins = (
            x for old, x in merged if (old.identity, old.spec) == (driver.identity, driver.spec)
        )
        if twin := next(twins, None):
            twin += group
        else:
            merged.append((driver, list(group)))
    return [sorted(indices) for _, indices in merged]


def _grouped(indices: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[key(index)].append(index)
    return list(groups.values())


def signs_for(root: RunFolder, plan: Plan, kind: str = "sweep") -> dict[str, list[float]]:
    """Return the signs of the plan's environment, unless the folder was begun on another."""
    signs = _signs(plan)
    if _is_another(signs, (stored_plan(root) or {}).get("environment", {}), plan):
        raise ConfigError(
            f"{root.path} holds a {kind} on another environment: choose another folder, or if "
            'it is the same one, delete "environment" from its plan.json'
        )
    return signs


def _signs(plan: Plan) -> dict[str, list[float]]:
    """Tell an environment by what it does, since its name says nothing of a closure or a file."""
    parameters = plan.starts[0].env_parameters
    steps = Survey(plan.configs[0], plan.algorithm.driver)(parameters)
    # Other versions and devices may take other steps.
    where = f"{jaxgae.__version__}, JAX {jax.__version__}, {jax.devices()[0].device_kind}"
    found = [getattr(steps, name) for name in _SIGNS] if steps else []
    signs = {**parameters, f"random steps in {where}": found}
    return {name: np.ravel(x).astype(float).tolist() for name, x in signs.items()}


def _is_another(signs: dict[str, list[float]], stored: dict[str, list[float]], plan: Plan) -> bool:
    def differ(other: dict[str, list[float]]) -> bool:
        pairs = ((signs[name], other[name]) for name in signs.keys() & other.keys())
        return not all(len(a) == len(b) and np.allclose(a, b, 1e-5, 0, True) for a, b in pairs)

    # A simulator that does not repeat its own steps proves nothing by them.
    return differ(stored) and not differ(_signs(plan))


@contextlib.contextmanager
def claimed(
    root: RunFolder,
    configs: list[Config],
    parts: Parts,
    environment: dict[str, list[float]],
    search: dict[str, Any] | None = None,
) -> Iterator[None]:
    """Hold a new folder, or that of this very sweep, or of this very `search` from one config."""
    # The plans of format 1 know these three, by their kind alone.
    given: dict[str, Any]
    given = {name: _kind(getattr(parts, name)) for name in ("env", "network", "transform")}
    given |= {name: _details(getattr(parts, name)) for name in parts.objects if name not in given}
    given |= {name: _kind(x) for name, x in vars(parts).items() if name not in given and x}
    kind, given = ("search", given | {"search": search}) if search else ("sweep", given)
    settings = [config.model_dump(exclude_unset=True) for config in configs]
    text = as_json({**given, "configs": settings, "version": 2, "environment": environment})
    # An object's address differs in every process.
    plan = json.loads(re.sub(r" at 0x[0-9a-f]+", "", text))
    if not root.sweep_plan.exists():
        root.check_unused()
    with root.locked():
        if (stored := stored_plan(root)) is None:
            write_json(root.sweep_plan, plan)
        elif _spelled_out(stored) != _spelled_out(plan):
            raise ConfigError(f"{root.path} holds a different {kind}: choose another folder")
        else:
            warnings.warn(f"{root.path} holds this {kind} already, so it goes on", stacklevel=5)
        yield


def _spelled_out(plan: dict[str, Any]) -> dict[str, Any]:
    """Plans without a version are from when the defaults were the same for every environment."""
    read = Config.load if "version" in plan else with_earlier_defaults
    configs = [read(own).model_dump() for own in plan.get("configs", ())]
    return {**plan, "configs": configs, "version": None, "environment": None}


def stored_plan(root: RunFolder) -> dict[str, Any] | None:
    if not root.sweep_plan.exists():
        return None
    try:
        plan = dict(json.loads(root.sweep_plan.read_bytes()))
        signs = dict(plan.get("environment", {}))
        return plan | {"environment": {name: [*map(float, x)] for name, x in signs.items()}}
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{root.sweep_plan} is damaged: {error}") from None


def _details(part: object) -> str:
    if isinstance(part, Report):
        return ", ".join(_details(part.policy(index)) for index in range(len(part._slots)))
    if isinstance(part, Policy):
        return hashlib.sha256(np.asarray(ravel_pytree(part.params)[0]).tobytes()).hexdigest()
    return digest(part) if is_log(part) else repr(part)


def _kind(given: object) -> str | None:
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return getattr(given, "__qualname__", type(given).__qualname__)


def _combinations(grid: Grid) -> list[dict[str, Any]]:
    if not isinstance(grid, Mapping):
        points = (
            list(itertools.islice(grid, MOST_COMBINATIONS + 1))
            if isinstance(grid, Iterable)
            else []
        )
        if not points or not all(isinstance(point, Mapping) for point in points):
            raise ConfigError(
                'a sweep needs a grid, such as {"time.lam": [0.8, 0.9]}, or a list of points, such '
                f'as [{{"time.lam": 0.8}}], not {grid!r}'
            )
        check_limit(len(points), MOST_COMBINATIONS, "points", "sweep fewer at a time")
        return [{key: _plain(x) for key, x in dotted(point).items()} for point in points]
    axes = []
    for key, values in grid.items():
        listed = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        axes.append(list(map(_plain, values)) if listed else [])
        if not axes[-1]:
            raise ConfigError(f"grid[{key!r}] must be a list of values, not {values!r}")
    count = math.prod(map(len, axes))
    check_limit(count, MOST_COMBINATIONS, "combinations", "sweep fewer values at a time")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _ranked(combinations: list[dict[str, Any]], results: list[Result], by: str | None) -> Sweep:
    by = by or measure_for([result.summary for result in results])
    order = sorted(range(len(results)), key=lambda index: badness(results[index].summary, by))
    table = [
        {
            "settings": combinations[index],
            **over_seeds(results[index].summary, by),
            "folder": (folder := results[index].run_dir) and folder.name,
        }
        for index in order
    ]
    return Sweep(by, table, [results[index] for index in order])


def measure_for(summaries: Sequence[Summary]) -> str:
    return usual_measure(
        [
            {key: x[index] for key, x in summary["eval"].items() if not key.startswith("info")}
            for summary in summaries
            for index in range(len(summary["failures"]))
        ]
    )


def over_seeds(summary: Summary, by: str) -> dict[str, Any]:
    """Return a run's part of a row of a ranking."""
    mean, half_width = mean_and_half_width(scores := summary["eval"][by])
    return {"mean": mean, "half_width": half_width, "scores": scores, **_faults(summary)}


def badness(summary: Summary, by: str) -> tuple[float, ...]:
    """A mean over the seeds that survive, or that settle, would flatter settings that diverge."""
    faults, scores = _faults(summary), summary["eval"]["earned" if by == "return" else by]
    known = [score for score in scores if score is not None]
    return (
        faults["failed_seeds"],
        len(scores) - len(known),
        faults["broken_seeds"],
        faults["unmet_seeds"],
        -sum(known) / len(known) if known else math.inf,
    )


def _faults(summary: Summary) -> dict[str, int]:
    return {
        "failed_seeds": sum(map(bool, summary["failures"])),
        "unmet_seeds": _seeds_with(summary, "met", False),
        "broken_seeds": _seeds_with(summary, "verdict", "broken"),
    }


def _seeds_with(summary: Summary, name: str, value: object) -> int:
    """Count the seeds for which some constraint's summary has that value."""
    verdicts = [own[name] for own in summary.get("constraints", {}).values()]
    return sum(value in seed for seed in zip(*verdicts, strict=True))


def _write(ranked: Sweep, path: Path) -> None:
    write_json(path / "sweep.json", {"ranked_by": ranked.ranked_by, "table": ranked.table})
    if any(result.metrics for result in ranked.results[:_MOST_CURVES]):
        plots.save(ranked.plot(), path / "sweep.png", through_link=False)
