"""Loading, evaluating and plotting what a run made."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flax.linen as nn

from jaxgae import spaces
from jaxgae.api.stored import stored_config
from jaxgae.build.environments import make_envs, make_rendering_env
from jaxgae.build.sizes import check_evaluation_memory
from jaxgae.config import Config, ConfigSource, load_config
from jaxgae.envs.batched import Environments
from jaxgae.errors import ConfigError
from jaxgae.networks.agent import Agent
from jaxgae.run import checkpoints, plots
from jaxgae.run.evaluation import Evaluation, Evaluator, evaluation_key
from jaxgae.run.filming import film
from jaxgae.run.folder import RunFolder
from jaxgae.run.policy import Explore, Policy, exploration_of
from jaxgae.run.results import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Plottable = str | os.PathLike[str] | Report


def load_policy(
    run_dir: str | os.PathLike[str], *, seed_index: int = 0, network: nn.Module | None = None
) -> Policy:
    """Load one seed's policy from a run's last good checkpoint. This needs no environment."""
    checkpoint = checkpoints.last_good(RunFolder(run_dir))
    policy = checkpoint.policy(seed_index, network)
    if failure := checkpoint.failures[seed_index]:
        warnings.warn(f"this is the last good state of a seed that failed: {failure}", stacklevel=2)
    return policy


def evaluate(
    policy: Policy,
    config: ConfigSource | None = None,
    *,
    env: Any = None,
    explore: Explore = False,
    seed: int = 0,
    gif: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Score a policy on fresh episodes, as the `[env]` and `[eval]` sections of `config` say.

    `config` may be a run folder. The same `seed` gives every policy the same start states.
    `explore` is as in `Policy.act`. With `gif`, one more episode is rendered to that file.
    """
    if isinstance(config, str | os.PathLike) and (folder := RunFolder(config)).config.is_file():
        config = stored_config(folder.read_config(), env=env)
    config = load_config({} if config is None else config)
    return evaluate_alike([policy], config, env, explore, seed, gif)[0]


def evaluate_alike(
    policies: Sequence[Policy],
    config: Config,
    env: Any,
    explore: Explore,
    seed: int,
    gif: str | os.PathLike[str] | None,
) -> list[Evaluation]:
    """Score policies of one architecture with one compiled program. The first is filmed."""
    check_evaluation_memory(config)
    first, exploration = policies[0], exploration_of(explore)
    if gif is not None:
        with contextlib.closing(make_rendering_env(config.env, env)) as envs:
            agent = _agent_for(first, envs)
            film(envs, agent, first._weights, exploration, evaluation_key(seed), Path(gif))
    with contextlib.closing(make_envs(config.env, env)) as envs:
        limits = config.eval.episodes, config.eval.max_steps
        evaluator = Evaluator(envs, _agent_for(first, envs), *limits, exploration)
        return [evaluator(policy._weights, evaluation_key(seed)) for policy in policies]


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


def _agent_for(policy: Policy, envs: Environments) -> Agent:
    """Members act on their own views, so a policy also serves a team of another size."""
    for name in ("observation_space", "action_space"):
        own, given = getattr(policy, name), getattr(envs, name)
        if not spaces.interchangeable(own, given):
            raise ConfigError(f"the policy's {name} is {own}, but the environment's is {given}")
    agent, team = policy._agent, envs.team
    if (team is None) != (agent.architecture.members is None):
        kinds = ("one agent", "a team") if team else ("a team", "one agent")
        raise ConfigError(f"the policy is for {kinds[0]}, but the environment is for {kinds[1]}")
    return agent.resized(team.members) if team else agent
