"""Loading and plotting what a run made."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxgae.config import Config
from jaxgae.config.schema import Time
from jaxgae.core.errors import ConfigError
from jaxgae.estimators.decay import rate_of
from jaxgae.models.agent import Discounting
from jaxgae.models.modules import Module, as_module
from jaxgae.policies.policy import Policy, read_policy
from jaxgae.reports import plots
from jaxgae.storage.checkpoints import Step, chosen
from jaxgae.storage.folder import RunFolder
from jaxgae.training.results import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Plottable = str | os.PathLike[str] | Report


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    seed_index: int = 0,
    step: Step = None,
    network: Module = None,
    model: Module = None,
) -> Policy:
    """Load one seed's policy from a run folder, or the policy in a file that `policy.save` wrote.

    `step` is that of a checkpoint, or "best" for the seed's best evaluation under `eval.every`; by
    default it is the last good one. This needs no environment and imports nothing that the folder
    names, so give it the `network` or `model` of a run that had its own.

    >>> import tempfile, jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=65536", "eval.max_steps=100")
    >>> run_dir = jaxgae.train(config, out=tempfile.mkdtemp()).run_dir
    >>> jaxgae.load_policy(run_dir).act([0, 1, 2])[0]
    array([1, 0, 0])
    """
    modules = as_module("network", network), as_module("model", model)
    if (folder := RunFolder(run_dir)).path.is_file():
        if step is not None or seed_index:
            raise ConfigError(f"{run_dir} holds one policy, so it has no other step or seed_index")
        return read_policy(folder.path, *modules)
    checkpoint = chosen(folder, step, seed_index)
    policy = checkpoint.policy(seed_index, *modules)
    # An earlier release's checkpoint leaves this to the config, which acting can do without.
    with contextlib.suppress(ConfigError, KeyError):
        policy._discounting = policy._discounting or discounting_in(
            Config.load({"time": folder.read_config()["time"]}).time
        )
    if failure := checkpoint.failures[seed_index]:
        warnings.warn(f"this is the last good state of a seed that failed: {failure}", stacklevel=2)
    return policy


def discounting_in(time: Time) -> Discounting | None:
    """Return None unless the discount is written out. A horizon or a reward rate is measured."""
    if time.objective == "average" or time.horizon_decisions or not time.has_discount:
        return None
    return Discounting(
        discount_rate=np.float32(time.beta),
        trace_rate=np.float32(rate_of(time.lam)),
        lam_per=time.lam_per,
        use_durations=time.use_durations,
    )


def plot(
    runs: Plottable | Sequence[Plottable] | Mapping[str, Plottable],
    *,
    metric: str | None = None,
    x: str = "step",
    out: str | os.PathLike[str] | None = None,
) -> "Figure":
    """Draw each run's mean over its seeds, with a 95% band.

    Args:
        runs: A run folder, sweep folder or result, a list of them, or a dict of them by label.
        metric: A key of the log. By default "return", or "reward_rate" where no episode ends.
        x: "step", "time" (simulated) or "wall_time".
        out: An image file to write.

    >>> import jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=65536", "eval.max_steps=100")
    >>> jaxgae.plot(jaxgae.train(config), metric="entropy").axes[0].get_ylabel()
    'entropy'
    """
    if isinstance(runs, str | os.PathLike | Report):
        runs = [runs]
    if not isinstance(runs, Mapping):
        runs = [member for run in runs for member in _members(run)]
        runs = {_label(run, index, runs): run for index, run in enumerate(runs)}
    logs = {}
    for label, run in runs.items():
        logs[str(label)] = run.metrics if isinstance(run, Report) else RunFolder(run).read_metrics()
        if not logs[str(label)]:
            raise ConfigError(f"{run} is not a run folder with a log")
    figure = plots.compare(logs, metric, x)
    if out is not None:
        plots.save(figure, Path(out))
    return figure


def _members(run: Plottable) -> list[Plottable]:
    """A sweep's folder stands for those of its runs that have a log."""
    if isinstance(run, Report) or not RunFolder(run).sweep_plan.exists():
        return [run]
    return [log.parent for log in sorted(Path(run).glob("*/metrics.jsonl")) if log.stat().st_size]


def _label(run: Plottable, index: int, runs: Sequence[Plottable]) -> str:
    def path_of(run: Plottable) -> Path:
        given = getattr(run, "run_dir", None) if isinstance(run, Report) else run
        return Path(given or f"run {index}")

    name = path_of(run).name
    is_unique = sum(path_of(other).name == name for other in runs) == 1
    return name if name and is_unique else str(path_of(run))
