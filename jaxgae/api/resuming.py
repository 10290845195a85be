"""Picking a run up from its folder, which is not changed until nothing can be refused."""

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxgae.api.launching import check_loggers, compiled_run, new_journal, opened, tracking
from jaxgae.api.parts import KEYS, Parts
from jaxgae.api.stored import given_parts, stored_config
from jaxgae.config import Config
from jaxgae.config.sources import with_values
from jaxgae.core import backend
from jaxgae.core.errors import ConfigError
from jaxgae.learners.algorithm import Algorithm
from jaxgae.storage import checkpoints, store
from jaxgae.storage.checkpoints import Checkpoint
from jaxgae.storage.folder import RunFolder, write_json
from jaxgae.training import machines
from jaxgae.training.placement import grid
from jaxgae.training.results import Callback, Result


def resume_run(
    folder: RunFolder,
    parts: Parts,
    total_steps: int | None = None,
    max_devices: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
    tolerant: bool = False,
) -> Result:
    with contextlib.ExitStack() as stack:
        with machines.together():
            folder.read_config()  # Before the lock, which would create a folder that is not there.
            if machines.is_writer():
                stack.enter_context(folder.locked())
            stored = folder.read_config()
            config = _config(stored, parts, total_steps, max_devices)
            check_loggers(config, folder)
            checkpoint = _checkpoint(folder, config)
            config, parts = _with_matching_parts(stored, config, parts, checkpoint)
            earlier = _history(folder, config, checkpoint) if checkpoint else {}
        conventions = checkpoint.architecture.conventions if checkpoint else None
        algorithm = stack.enter_context(opened(config, parts, conventions=conventions))
        compiled = algorithm.driver.compiled
        if max_devices is None and compiled:
            _warn_of_fewer_devices(stored, algorithm, config.num_seeds)
        own = folder if machines.is_writer() else None
        journal = new_journal(config, parts, algorithm, own, **earlier)
        restore = functools.partial(checkpoint.states, episodes=compiled) if checkpoint else None
        run = compiled_run(config, algorithm, [journal], restore, tolerant)
        with machines.together():
            if journal.folder:
                changes = {
                    "format_version": store.FORMAT_VERSION,
                    "total_steps": config.total_steps,
                }
                folder.rewind(journal.saved_step, journal.rows)
                write_json(folder.config, {**stored, **changes})
                stack.enter_context(tracking(journal, stored))
        run.train(callbacks, progress)
        return run.finish()[0]


def _config(
    stored: dict[str, Any], parts: Parts, total_steps: int | None, max_devices: int | None
) -> Config:
    changes = {"total_steps": total_steps, "max_devices": max_devices}
    if max_devices is None:
        changes["max_devices"] = _cpu_devices(stored)
    given = {key: value for key, value in changes.items() if value is not None}
    return stored_config({**stored, **given}, env=parts.env)


def _with_matching_parts(
    stored: dict[str, Any], config: Config, parts: Parts, checkpoint: Checkpoint | None
) -> tuple[Config, Parts]:
    """Refuse parts that the run did not have, and the lack of any that it had."""
    needed = set(given_parts(stored))
    if checkpoint:
        # The origin has done its work, and may be gone by now.
        needed.discard("start_from")
        config = Config.checked(with_values(config, {"start_from": None}))
        parts = dataclasses.replace(parts, start_from=None)
    # Format 1 records an own network only in its checkpoints.
    for name in KEYS.keys() - ({"network"} if "given_parts" not in stored else set()):
        stored_name, default = map(operator.attrgetter(KEYS[name]), (config, Config()))
        given = getattr(parts, name)
        if name in needed and given is None:
            raise ConfigError(f"this run was trained with its own {name}: pass {name}= again")
        if name not in needed and given not in (None, stored_name) and stored_name == default:
            raise ConfigError(
                f"this run was trained without a {name} of its own: leave {name}= out"
            )
    if checkpoint:
        complete = parts.completed(config)
        checkpoint.check_parts(complete.network, complete.model)
    return config, parts


def _cpu_devices(stored: dict[str, Any]) -> int | None:
    """The command and a script split one CPU differently, which changes the rounding."""
    if machines.several() or not stored.get("device") == jax.devices()[0].device_kind == "cpu":
        return None
    return min(filter(None, (stored.get("max_devices"), stored.get("num_devices"))), default=None)


def _warn_of_fewer_devices(stored: dict[str, Any], algorithm: Algorithm, seeds: int) -> None:
    before, _, _ = grid(algorithm, seeds, _cpu_devices(stored) or 1, backend.CPU.least_rows)
    if before > jax.device_count():
        _tell(
            f"the run started with {before} CPU devices and now has {jax.device_count()}, which "
            "may change its rounding. To keep it exact, start with "
            f'jax.config.update("jax_num_cpu_devices", {before})'
        )


def _checkpoint(folder: RunFolder, config: Config) -> Checkpoint | None:
    if not store.checkpoints(folder):
        # Both are written only after a checkpoint.
        if folder.summary.exists() or folder.curves.exists():
            raise ConfigError(f"the checkpoints of {folder.path} are gone, so it cannot be resumed")
        _tell("the run stopped before its first checkpoint, so it starts again")
        return None
    checkpoint = checkpoints.last_good(folder)
    if checkpoint.step > config.iterations * config.env.num_envs * config.learner.rollout_steps:
        raise ConfigError(
            f"total_steps is {config.total_steps:,}, but the run is already at {checkpoint.step:,}"
        )
    return checkpoint


def _history(folder: RunFolder, config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what the run's journal held at the checkpoint."""
    step, rows = checkpoint.step, folder.read_metrics(checkpoint.step)
    failures = {seed: why for seed, why in enumerate(checkpoint.failures, config.seed) if why}
    for seed, why in failures.items():
        _tell(f"seed {seed} failed earlier, and stays at its last good state: {why}")
    if folder.has_rows_after(rows):
        _tell(f"the run went on past its last good checkpoint, so it resumes from step {step:,}")
    logged = rows[-1]["step"] if rows else 0
    if logged < step and len(failures) < config.num_seeds:
        _tell(f"the log lacks steps {logged:,} to {step:,}, so its times will be too small")
    return {"rows": rows, "failures": failures, "saved_step": step}


def _tell(text: str) -> None:
    warnings.warn(text, stacklevel=5)
