"""What a resumed run takes over from its folder or its result, and what it must refuse."""

import contextlib
import dataclasses
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxgae.api.limits import check_actions
from jaxgae.api.parts import KEYS, Parts
from jaxgae.api.run_config import anchored, given_parts, runnable, stored_config
from jaxgae.api.trust import CODE_KEYS, check_trusted
from jaxgae.config import Config
from jaxgae.config.sources import updated, with_values
from jaxgae.core import backend, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.state import State
from jaxgae.models.architecture import Architecture
from jaxgae.models.kinds import check_same_kinds
from jaxgae.storage import checkpoints, store
from jaxgae.storage.checkpoints import Checkpoint, best_rows
from jaxgae.storage.folder import Row, RunFolder
from jaxgae.training import machines
from jaxgae.training.placement import grid
from jaxgae.training.results import Best, Result
from jaxgae.training.runner import Restore

Changes = Mapping[str, int | None]


@dataclasses.dataclass(frozen=True)
class Past:
    """A run as it was left. `stored` is its config.json, and `history` what its journal held."""

    config: Config
    parts: Parts
    stored: dict[str, Any]
    checkpoint: Checkpoint | None
    history: dict[str, Any]
    changes: Changes

    @property
    def architecture(self) -> Architecture | None:
        return self.checkpoint.architecture if self.checkpoint else None

    @property
    def hardware(self) -> tuple[int | None, int | None]:
        """The run's own numbers of devices and cores, which decide its rounding, unless changed."""
        if "max_devices" in self.changes:
            return None, None
        return _cpu_devices(self.stored), self.stored.get("num_cores")

    def description(self, config: Config) -> dict[str, Any]:
        """Return the config.json of from now on."""
        env = {**self.stored["env"], "num_envs": config.env.num_envs}
        changed = {"format_version": store.FORMAT_VERSION, "total_steps": config.total_steps}
        return {**self.stored, **changed, "env": env}

    def restore(self, config: Config, algorithm: Algorithm) -> Restore | None:
        if "max_devices" not in self.changes and algorithm.driver.compiled:
            _warn_of_fewer_devices(self.stored, algorithm, config.num_seeds)
        return _restore(self.checkpoint, config, algorithm) if self.checkpoint else None


@contextlib.contextmanager
def past_of_folder(folder: RunFolder, parts: Parts, changes: Changes) -> Iterator[Past]:
    """Hold the folder's lock. `changes` are config keys that the run takes from now on."""
    with contextlib.ExitStack() as stack:
        with machines.together():
            folder.read_config()  # Before the lock, which would create a folder that is not there.
            if machines.is_writer():
                stack.enter_context(folder.locked())
            stored = folder.read_config()
            config = stored_config(with_values(stored, changes), env=parts.env)
            checkpoint = _checkpoint(folder)
            given = {"start_from": True} if checkpoint else {}
            named = [x for name, x in CODE_KEYS.items() if (vars(parts) | given)[name] is None]
            check_trusted(folder, config, named)
            config, parts = _with_matching_parts(stored, config, parts, checkpoint)
            history = _history(folder, config, checkpoint) if checkpoint else {}
            history["best"] = _bests(folder, config, parts, history.get("rows", []))
        yield Past(config, parts, stored, checkpoint, history, changes)


def past_of_result(result: Result, parts: Parts, changes: Changes) -> Past:
    """The result itself stays as it is, so it can be resumed again."""
    config = runnable(Config.load(anchored(result._config, result._directory), changes), parts.env)
    stored, seeds = {"given_parts": result._objects}, result.summary["seeds"]
    states = result._states, result._slots, result._failures
    checkpoint = checkpoints.taken(result.steps, result._agent, *states)
    config, parts = _with_matching_parts(stored, config, parts, checkpoint)
    history = {
        "rows": list(result.metrics),
        "failures": _failures(config, checkpoint),
        "saved_step": result.steps,
        "best": {seed: best for seed, best in zip(seeds, result._best, strict=True) if best},
    }
    return Past(config, parts, stored, checkpoint, history, changes)


def _restore(checkpoint: Checkpoint, config: Config, algorithm: Algorithm) -> Restore:
    """Refuse an environment on which the stored weights would mean something else."""
    spec, each = algorithm.driver.spec, algorithm.steps_per_iteration
    for kind, new in (("observation", spec.observation_space), ("action", spec.action_space)):
        if not spaces.interchangeable(old := checkpoint.space(kind), new):
            raise ConfigError(
                f"the checkpoint does not fit this run: its {kind} space is {old}, but the "
                f"environment's is {new}"
            )
        if kind == "action":
            check_actions(old, checkpoint.architecture, spec, "the run")
        elif difference := spaces.first_difference(old, new, kind):
            raise ConfigError(
                f"{difference}, so this is another environment: begin a new run with start_from"
            )
    check_same_kinds(checkpoint.kinds, algorithm.agent, "the checkpoint")
    if checkpoint.step >= config.total_steps + max(
        each, checkpoint.num_envs * config.learner.rollout_steps
    ):
        raise ConfigError(
            f"total_steps is {config.total_steps:,}, but the run is already at {checkpoint.step:,}"
        )
    same_size = checkpoint.num_envs == config.env.num_envs
    episodes = same_size and algorithm.driver.compiled

    def fill(template: State) -> State:
        states = checkpoint.states(template, episodes)
        # Schedules count iterations, which now have another length.
        done = np.full(config.num_seeds, checkpoint.step // each, np.int32)
        return states if same_size else states.replace(iteration=done)

    return Restore(fill, episodes)


def _with_matching_parts(
    stored: dict[str, Any], config: Config, parts: Parts, checkpoint: Checkpoint | None
) -> tuple[Config, Parts]:
    """Refuse parts that the run did not have, and the lack of any that it had."""
    needed = set(given_parts(stored))
    if checkpoint:
        # The origin has done its work, and may be gone by now.
        needed.discard("start_from")
        config = updated(config, {"start_from": None})
        parts = dataclasses.replace(parts, start_from=None)
    # Format 1 records an own network only in its checkpoints.
    for name in KEYS.keys() - ({"network"} if "given_parts" not in stored else set()):
        stored_name, default = map(operator.attrgetter(KEYS[name]), (config, Config()))
        given = getattr(parts, name)
        if name in needed and given is None:
            raise ConfigError(f"this run was trained with its own {name}: pass {name}= again")
        is_new = given is not None and not (isinstance(given, str) and given == stored_name)
        if name not in needed and is_new and stored_name == default:
            raise ConfigError(
                f"this run was trained without a {name} of its own: leave {name}= out"
            )
        if isinstance(given, str) and name not in needed and given != stored_name:
            raise ConfigError(f"this run was trained with the {name} {stored_name}, not {given}")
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


def _checkpoint(folder: RunFolder) -> Checkpoint | None:
    if not store.checkpoints(folder):
        # Both are written only after a checkpoint.
        if folder.summary.exists() or folder.curves.exists():
            raise ConfigError(f"the checkpoints of {folder.path} are gone, so it cannot be resumed")
        _tell("the run stopped before its first checkpoint, so it starts again")
        return None
    return checkpoints.last_good(folder)


def _history(folder: RunFolder, config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return what the run's journal held at the checkpoint."""
    step, rows = checkpoint.step, folder.read_metrics(checkpoint.step)
    failures = _failures(config, checkpoint)
    if folder.has_rows_after(rows):
        _tell(f"the run went on past its last good checkpoint, so it resumes from step {step:,}")
    logged = rows[-1]["step"] if rows else 0
    if logged < step and len(failures) < config.num_seeds:
        _tell(f"the log lacks steps {logged:,} to {step:,}, so its times will be too small")
    return {"rows": rows, "failures": failures, "saved_step": step}


def _failures(config: Config, checkpoint: Checkpoint) -> dict[int, str]:
    failures = {seed: why for seed, why in enumerate(checkpoint.failures, config.seed) if why}
    for seed, why in failures.items():
        _tell(f"seed {seed} failed earlier, and stays at its last good state: {why}")
    return failures


def _bests(folder: RunFolder, config: Config, parts: Parts, rows: list[Row]) -> dict[int, Best]:
    found = {}
    for seed, row in best_rows(rows).items():
        own = parts.completed(config)
        try:
            stored = checkpoints.at(folder, row["step"])
        except ConfigError as error:
            _tell(f"the best policy of seed {seed} is lost, so a new one is sought: {error}")
            continue
        policy = stored.policy(seed - config.seed, own.network, own.model)
        found[seed] = Best(row["step"], row, policy._weights, policy._discounting)
    return found


def _tell(text: str) -> None:
    warnings.warn(text, stacklevel=5)
