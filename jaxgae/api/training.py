"""Training and resuming."""

import os
from collections.abc import Sequence
from typing import Any

import flax.linen as nn

from jaxgae.api.launching import Launch, fitted
from jaxgae.api.resuming import resume_run
from jaxgae.build.algorithms import build_algorithm
from jaxgae.build.environments import make_envs
from jaxgae.config import ConfigSource, load_config
from jaxgae.learn.algorithm import Algorithm
from jaxgae.learn.trajectory import Transform
from jaxgae.run.folder import RunFolder
from jaxgae.run.results import Callback, Result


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
    folder = None if out is None else RunFolder(out)
    launch = Launch(env, network, transform, callbacks, progress)
    return launch.fresh([load_config(config)], [folder])[0]


def resume(
    run_dir: str | os.PathLike[str],
    *,
    env: Any = None,
    network: nn.Module | None = None,
    transform: Transform | None = None,
    total_steps: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
    max_devices: int | None = None,
) -> Result:
    """Continue a run from its last good checkpoint, to its end or to a new `total_steps`.

    A run folder holds no code, so give the `env`, `network` and `transform` that `train` had.
    `max_devices` replaces the config's. The other arguments are as in `train`.
    """
    launch = Launch(env, network, transform, callbacks, progress)
    return resume_run(launch, RunFolder(run_dir), total_steps, max_devices)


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
    return build_algorithm(fitted(config, envs.num_envs), envs, network, transform)
