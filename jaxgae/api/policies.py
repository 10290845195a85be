"""Loading, evaluating and plotting what a run made."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import flax.linen as nn

from jaxgae.api.environments import make_driver, make_rendering_driver
from jaxgae.api.parts import as_module
from jaxgae.api.sizes import check_evaluation_memory
from jaxgae.api.stored import stored_config
from jaxgae.config import Config, ConfigSource
from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.spec import Spec
from jaxgae.core.types import EnvSource
from jaxgae.evaluation.filming import film
from jaxgae.evaluation.scoring import Evaluation, Evaluator, evaluation_key
from jaxgae.learners.strays import describe_stray
from jaxgae.models.agent import Agent
from jaxgae.policies.policy import Explore, Policy, exploration_of
from jaxgae.reports import plots
from jaxgae.storage import checkpoints
from jaxgae.storage.folder import RunFolder
from jaxgae.training.results import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Plottable = str | os.PathLike[str] | Report


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    seed_index: int = 0,
    network: nn.Module | None = None,
    model: nn.Module | None = None,
) -> Policy:
    """Load one seed's policy from a run's last good checkpoint.

    This needs no environment and imports nothing that the folder names, so give it the `network`
    or `model` of a run that had its own.

    >>> import tempfile, jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=131072", "eval.max_steps=100")
    >>> run_dir = jaxgae.train(config, out=tempfile.mkdtemp()).run_dir
    >>> jaxgae.load_policy(run_dir).act([0, 1, 2])[0]
    array([1, 0, 0])
    """
    checkpoint = checkpoints.last_good(RunFolder(run_dir))
    policy = checkpoint.policy(seed_index, as_module("network", network), as_module("model", model))
    if failure := checkpoint.failures[seed_index]:
        warnings.warn(f"this is the last good state of a seed that failed: {failure}", stacklevel=2)
    return policy


def evaluate(
    policy: Policy,
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    explore: Explore = False,
    seed: int = 0,
    gif: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Score a policy on fresh episodes, as the `[env]` and `[eval]` sections of `config` say.

    `config` may be a run folder. The same `seed` gives every policy the same start states.
    `explore` is as in `Policy.act`. With `gif`, one more episode is rendered to that file.

    >>> import jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=131072", "eval.max_steps=100")
    >>> round(jaxgae.evaluate(jaxgae.train(config).policy(), config).reward_rate, 1)
    1.3
    """
    if isinstance(config, str | os.PathLike) and (folder := RunFolder(config)).config.is_file():
        config = stored_config(folder.read_config(), env=env)
    config = Config.load({} if config is None else config)
    return evaluate_alike([policy], config, env, explore, seed, gif)[0]


def evaluate_alike(
    policies: Sequence[Policy],
    config: Config,
    env: EnvSource,
    explore: Explore,
    seed: int,
    gif: str | os.PathLike[str] | None,
) -> list[Evaluation]:
    """Score policies of one architecture with one compiled program. The first is filmed."""
    check_evaluation_memory(config)
    first, exploration = policies[0], exploration_of(explore)
    if gif is not None:
        with contextlib.closing(make_rendering_driver(config.env, env)) as driver:
            agent = _agent_for(first, driver.spec)
            film(driver, agent, first._weights, exploration, evaluation_key(seed), Path(gif))
    with contextlib.closing(make_driver(config.env, env)) as driver:
        limits = config.eval.episodes, config.eval.max_steps
        score = Evaluator(driver, _agent_for(first, driver.spec), *limits, exploration)
        scores = [score(own._weights, driver.parameters, evaluation_key(seed)) for own in policies]
    for part in score.stray_parts:
        warnings.warn(describe_stray(first.observation_space, part), stacklevel=3)
    return scores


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
    >>> config = jaxgae.Config.load("job_selection", "total_steps=131072", "eval.max_steps=100")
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


def _agent_for(policy: Policy, spec: Spec) -> Agent:
    """Members act on their own views, so a policy also serves a team of another size."""
    for name in ("observation_space", "action_space"):
        own, given = getattr(policy, name), getattr(spec, name)
        if not spaces.interchangeable(own, given):
            raise ConfigError(f"the policy's {name} is {own}, but the environment's is {given}")
    if difference := spaces.first_difference(policy.action_space, spec.action_space, "action"):
        warnings.warn(f"{difference}, but the policy keeps to the first", stacklevel=4)
    if policy._agent.architecture.masked and not spec.masked:
        warnings.warn(
            "the policy was trained with action masks, but this environment gives none",
            stacklevel=4,
        )
    agent, team = policy._agent, spec.members
    if (team is None) != (agent.architecture.members is None):
        kinds = ("one agent", "a team") if team else ("a team", "one agent")
        raise ConfigError(f"the policy is for {kinds[0]}, but the environment is for {kinds[1]}")
    return agent.resized(team) if team else agent
