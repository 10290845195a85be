"""Training and resuming."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax

from jaxgae.api.launching import Launch, check_loggers, fitted, new_journal, tracking
from jaxgae.api.stored import stored_config
from jaxgae.build.algorithms import build_algorithm
from jaxgae.build.environments import make_envs
from jaxgae.config import Config, ConfigSource, load_config
from jaxgae.errors import ConfigError
from jaxgae.learn.algorithm import Algorithm
from jaxgae.learn.trajectory import Transform
from jaxgae.run import checkpoints, hosts
from jaxgae.run.folder import RunFolder, write_json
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
    folder = RunFolder(run_dir)
    folder.read_config()  # Before the lock, which would create a folder that is not there.
    writer = hosts.is_writer()
    with folder.locked() if writer else contextlib.nullcontext():
        stored = folder.read_config()
        config = _resumed_config(stored, env is not None, total_steps, max_devices)
        check_loggers(config, folder)
        if stored.get("own_transform", transform is not None) != (transform is not None):
            trained = "with" if stored["own_transform"] else "without"
            raise ConfigError(f"this run was trained {trained} a transform: transform= must match")
        checkpoint = checkpoints.last_good(folder) if folder.list_checkpoints() else None
        step = checkpoint.step if checkpoint else 0
        if step > config.iterations * config.env.num_envs * config.learner.rollout_steps:
            raise ConfigError(
                f"total_steps is {config.total_steps:,}, but the run is already at {step:,}"
            )
        rows = folder.read_metrics(step)
        _tell_of_losses(step, folder.has_rows_after(rows))

        launch = Launch(env, network, transform, callbacks, progress)
        with launch.algorithm(config) as algorithm, contextlib.ExitStack() as stack:
            if checkpoint:
                checkpoint.check_network(network is not None)
            failures = checkpoint.failures if checkpoint else {}
            journal = new_journal(
                config, folder if writer else None, rows=rows, failures=failures, saved_step=step
            )

            def begin() -> None:
                if writer:
                    folder.rewind(step, rows)
                    write_json(folder.config, {**stored, "total_steps": config.total_steps})
                    stack.enter_context(tracking(journal, stored))

            return launch.run(
                config, algorithm, [journal], checkpoint.states if checkpoint else None, begin
            )[0]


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


def _resumed_config(
    stored: dict[str, Any], has_env: bool, total_steps: int | None, max_devices: int | None
) -> Config:
    if (
        max_devices is None
        and stored.get("device") == jax.devices()[0].device_kind == "cpu"
        and not hosts.several()
    ):
        # The command and a script see one CPU as different numbers of devices, which changes
        # the rounding.
        limits = filter(None, (stored.get("max_devices"), stored.get("num_devices")))
        max_devices = min(limits, default=None)
    changes = {"total_steps": total_steps, "max_devices": max_devices}
    given = {key: value for key, value in changes.items() if value is not None}
    return stored_config({**stored, **given}, has_env=has_env)


def _tell_of_losses(step: int, went_further: bool) -> None:
    if not step:
        warnings.warn(
            "the run stopped before its first checkpoint, so it starts again", stacklevel=3
        )
    elif went_further:
        warnings.warn(
            f"the run went on past its last good checkpoint, so it resumes from step {step:,}",
            stacklevel=3,
        )
