"""Picking a run up from its folder, which is not changed until nothing can be refused."""

import contextlib
import warnings
from typing import Any

import jax

from jaxgae.api.launching import LEAST_CPU_ROWS, Launch, check_loggers, new_journal, tracking
from jaxgae.api.stored import stored_config
from jaxgae.config import Config
from jaxgae.errors import ConfigError
from jaxgae.learn.algorithm import Algorithm
from jaxgae.learn.placement import grid
from jaxgae.run import checkpoints, hosts
from jaxgae.run.checkpoints import Checkpoint
from jaxgae.run.folder import RunFolder, write_json
from jaxgae.run.journal import Journal
from jaxgae.run.results import Result


def resume_run(
    launch: Launch,
    folder: RunFolder,
    total_steps: int | None = None,
    max_devices: int | None = None,
    tolerant: bool = False,
) -> Result:
    with contextlib.ExitStack() as stack:
        with hosts.together():
            folder.read_config()  # Before the lock, which would create a folder that is not there.
            if hosts.is_writer():
                stack.enter_context(folder.locked())
            stored = folder.read_config()
            config = _config(stored, launch, total_steps, max_devices)
            check_loggers(config, folder)
            checkpoint = _checkpoint(folder, config, launch)
            journal = _journal(folder, config, checkpoint)
        algorithm = stack.enter_context(launch.algorithm(config))
        if max_devices is None and not algorithm.envs.on_host:
            _warn_of_fewer_devices(stored, algorithm, config.num_seeds)

        def begin() -> None:
            if journal.folder:
                folder.rewind(journal.saved_step, journal.rows)
                write_json(folder.config, {**stored, "total_steps": config.total_steps})
                stack.enter_context(tracking(journal, stored))

        restore = checkpoint.states if checkpoint else None
        return launch.run(config, algorithm, [journal], restore, begin, tolerant)[0]


def _config(
    stored: dict[str, Any], launch: Launch, total_steps: int | None, max_devices: int | None
) -> Config:
    has_transform = launch.transform is not None
    if stored.get("own_transform", has_transform) != has_transform:
        trained = "without" if has_transform else "with"
        raise ConfigError(f"this run was trained {trained} a transform: transform= must match")
    changes = {"total_steps": total_steps, "max_devices": max_devices}
    if max_devices is None:
        changes["max_devices"] = _cpu_devices(stored)
    given = {key: value for key, value in changes.items() if value is not None}
    return stored_config({**stored, **given}, env=launch.env)


def _cpu_devices(stored: dict[str, Any]) -> int | None:
    """The command and a script split one CPU differently, which changes the rounding."""
    if hosts.several() or not stored.get("device") == jax.devices()[0].device_kind == "cpu":
        return None
    return min(filter(None, (stored.get("max_devices"), stored.get("num_devices"))), default=None)


def _warn_of_fewer_devices(stored: dict[str, Any], algorithm: Algorithm, seeds: int) -> None:
    before, _, _ = grid(algorithm, seeds, _cpu_devices(stored) or 1, LEAST_CPU_ROWS)
    if before > jax.device_count():
        _tell(
            f"the run started with {before} CPU devices and now has {jax.device_count()}, which "
            "may change its rounding. To keep it exact, start with "
            f'jax.config.update("jax_num_cpu_devices", {before})'
        )


def _checkpoint(folder: RunFolder, config: Config, launch: Launch) -> Checkpoint | None:
    if not folder.list_checkpoints():
        # Both are written only after a checkpoint.
        if folder.summary.exists() or folder.curves.exists():
            raise ConfigError(f"the checkpoints of {folder.path} are gone, so it cannot be resumed")
        _tell("the run stopped before its first checkpoint, so it starts again")
        return None
    checkpoint = checkpoints.last_good(folder)
    checkpoint.check_network(launch.network is not None)
    if checkpoint.step > config.iterations * config.env.num_envs * config.learner.rollout_steps:
        raise ConfigError(
            f"total_steps is {config.total_steps:,}, but the run is already at {checkpoint.step:,}"
        )
    return checkpoint


def _journal(folder: RunFolder, config: Config, checkpoint: Checkpoint | None) -> Journal:
    own = folder if hosts.is_writer() else None
    if checkpoint is None:
        return new_journal(config, own)
    step, rows = checkpoint.step, folder.read_metrics(checkpoint.step)
    failures = {seed: why for seed, why in enumerate(checkpoint.failures, config.seed) if why}
    for seed, why in failures.items():
        _tell(f"seed {seed} failed earlier, and stays at its last good state: {why}")
    if folder.has_rows_after(rows):
        _tell(f"the run went on past its last good checkpoint, so it resumes from step {step:,}")
    logged = rows[-1]["step"] if rows else 0
    if logged < step and len(failures) < config.num_seeds:
        _tell(f"the log lacks steps {logged:,} to {step:,}, so its times will be too small")
    return new_journal(config, own, rows=rows, failures=failures, saved_step=step)


def _tell(text: str) -> None:
    warnings.warn(text, stacklevel=5)
