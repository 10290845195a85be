"""Training, loading and evaluating from Python."""

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax

from jaxgae import spaces
from jaxgae.build.algorithms import build_algorithm
from jaxgae.build.environments import make_envs
from jaxgae.config import Config, ConfigSource, load_config
from jaxgae.envs.batched import Environments
from jaxgae.envs.host.batch import HostEnvs
from jaxgae.errors import ConfigError
from jaxgae.learn.algorithm import Algorithm
from jaxgae.learn.trajectory import Transform
from jaxgae.networks.agent import Agent
from jaxgae.records import Team
from jaxgae.run import checkpoints
from jaxgae.run.evaluation import Evaluation, Evaluator
from jaxgae.run.folder import RunFolder
from jaxgae.run.host_runner import HostRunner
from jaxgae.run.loop import Callback, Result, Run, evaluation_key
from jaxgae.run.policy import Explore, Policy, exploration_of
from jaxgae.run.runner import Runner

_LOG_ROWS = 100
_LONGEST_CHUNK_STEPS = 2**18


def train(
    config: ConfigSource,
    *,
    env: Any = None,
    network: nn.Module | None = None,
    transform: Transform | None = None,
    out: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
) -> Result:
    """Train `num_seeds` policies, then evaluate each greedily.

    Args:
        config: A TOML path, a shipped config's name, a nested dict or a `Config`.
        env: In place of `env.id`: a JAX, gymnax, Gymnasium, vector or PettingZoo environment, or
            a function that makes one.
        network: A Flax module from encoded observations [N, ...] to features [N, F], in place of
            the built-in CNN and MLP.
        transform: A pure function that rewrites each rollout's trajectory inside the update.
        out: A new or empty folder for the run's files. With None, nothing is written.
        callbacks: Called with a report after every chunk; one that returns True stops the run.
        progress: Whether to show progress. By default, only in a terminal or a notebook.
    """
    config = load_config(config)
    folder = None if out is None else RunFolder(out)
    if folder:
        folder.check_unused()
    with contextlib.closing(make_envs(config.env, env)) as envs:
        config = _fitted(config, envs)
        algorithm = build_algorithm(config, envs, network, transform)
        run = Run(_runner(config, algorithm), config.iterations, folder)
        if folder:
            folder.create(
                _resolved(config if env is None else load_config(config, ["env.id=null"]))
            )
        run.train(callbacks, progress)
        return run.finish(
            Evaluator(envs, algorithm.agent, config.eval.episodes, config.eval.max_steps)
        )


def make_algorithm(
    config: ConfigSource,
    *,
    env: Any = None,
    network: nn.Module | None = None,
    transform: Transform | None = None,
) -> Algorithm:
    """Return the pure core: `init(key) -> state` and `step(state) -> (state, metrics)`."""
    config = load_config(config)
    envs = make_envs(config.env, env)
    return build_algorithm(_fitted(config, envs), envs, network, transform)


def load_policy(
    run_dir: str | os.PathLike[str], *, seed_index: int = 0, network: nn.Module | None = None
) -> Policy:
    """Load one seed's policy from a run's newest checkpoint. This needs no environment."""
    return checkpoints.load_policy(RunFolder(run_dir), seed_index, network)


def evaluate(
    policy: Policy,
    config: ConfigSource | None = None,
    *,
    env: Any = None,
    explore: Explore = False,
    seed: int = 0,
) -> Evaluation:
    """Score a policy on fresh episodes, as the `[env]` and `[eval]` sections of `config` say.

    The same `seed` gives every policy the same start states. `explore` is as in `Policy.act`.
    """
    config = load_config({} if config is None else config)
    agent, exploration = policy._agent, exploration_of(explore)
    with contextlib.closing(make_envs(config.env, env)) as envs:
        for name in ("observation_space", "action_space"):
            own, given = getattr(policy, name), getattr(envs, name)
            if not spaces.interchangeable(own, given):
                raise ConfigError(f"the policy's {name} is {own}, but the environment's is {given}")
        agent = _for_team(agent, envs.team)
        evaluator = Evaluator(envs, agent, config.eval.episodes, config.eval.max_steps, exploration)
        return evaluator(policy._weights, evaluation_key(seed))


def _for_team(agent: Agent, team: Team | None) -> Agent:
    """Members act on their own views, so a policy also serves a team of another size."""
    if (team is None) != (agent.architecture.members is None):
        kinds = ("one agent", "a team") if team else ("a team", "one agent")
        raise ConfigError(f"the policy is for {kinds[0]}, but the environment is for {kinds[1]}")
    return agent.resized(team.members) if team else agent


def _fitted(config: Config, envs: Environments) -> Config:
    """A ready-made vector environment brings its own size."""
    return load_config(config, [f"env.num_envs={envs.num_envs}"])


def _runner(config: Config, algorithm: Algorithm) -> Runner | HostRunner:
    seeds = range(config.seed, config.seed + config.num_seeds)
    if isinstance(algorithm.envs, HostEnvs):
        return HostRunner(algorithm, seeds, _chunk(config), algorithm.envs)
    return Runner(algorithm, seeds, _chunk(config), jax.local_devices()[: config.max_devices])


def _chunk(config: Config) -> int:
    steps = config.log_every or min(config.total_steps // _LOG_ROWS, _LONGEST_CHUNK_STEPS)
    iterations = steps // (config.env.num_envs * config.learner.rollout_steps)
    return min(max(iterations, 1), config.iterations)


def _resolved(config: Config) -> dict[str, Any]:
    packages = ("jaxgae", "jax", "flax", "optax", "orbax-checkpoint", "gymnasium", "numpy")
    versions = {name: _version(name) for name in packages}
    return {
        "format_version": checkpoints.FORMAT_VERSION,
        **config.model_dump(),
        "versions": {"python": platform.python_version(), **versions},
        "device": jax.devices()[0].device_kind,
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
