"""Checkpoints: named arrays stored by Orbax, beside a JSON description of the agent.

docs/runs.md specifies the format. Changing a name in it needs a new FORMAT_VERSION and a migration.
"""

import dataclasses
import hashlib
import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxgae import spaces
from jaxgae.errors import ConfigError
from jaxgae.learn.algorithm import TrainState
from jaxgae.learn.rewards import ValueUnits
from jaxgae.networks.agent import Agent
from jaxgae.networks.architecture import Architecture
from jaxgae.records import PyTree, is_key
from jaxgae.run.folder import RunFolder, replacing, write_json
from jaxgae.run.policy import Policy

FORMAT_VERSION = 1

Arrays = dict[str, np.ndarray]


def save(
    folder: RunFolder,
    step: int,
    agent: Agent,
    states: TrainState,
    slots: range,
    failures: list[str | None],
) -> None:
    """Write the states in `slots` as `checkpoints/<step>`, which appears only once it is whole."""
    rewards, rate = jax.device_get((states.rewards, states.hyperparameters.discount_rate))
    with np.errstate(all="ignore"):
        arrays = {**_flatten(states, "state"), **_flatten(rewards.units(rate), "value_units")}
    arrays = {name: array[slots.start : slots.stop] for name, array in arrays.items()}
    description = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "num_seeds": len(slots),
        "observation_space": spaces.to_json(agent.observation_space),
        "action_space": spaces.to_json(agent.actions.space),
        "architecture": dataclasses.asdict(agent.architecture),
        "own_network": agent.has_own_torso,
        "failures": failures,
    }
    description["sha256"] = _digest(description, arrays)
    with replacing(folder.checkpoints / str(step), folder.path / ".partial-checkpoint") as partial:
        partial.mkdir()
        # Orbax finds its parts by a glob, and silently loses them where the path has a [.
        with tempfile.TemporaryDirectory(dir=None if "[" in str(partial) else partial) as staging:
            try:
                _checkpointer().save(Path(staging, "arrays"), arrays)
            except Exception as error:  # TensorStore reports a full disk as a ValueError.
                raise OSError(_first_line(error)) from error
            shutil.move(Path(staging, "arrays"), partial)
        write_json(partial / "agent.json", description)


def prune(folder: RunFolder, keep: int | None) -> None:
    for old in folder.list_checkpoints()[keep:] if keep else ():
        shutil.rmtree(old.rename(folder.path / ".partial-checkpoint"))


def last_good(folder: RunFolder) -> "Checkpoint":
    """Return the newest checkpoint that is whole, with a warning for each newer one."""
    problems = []
    for path in folder.list_checkpoints():
        try:
            checkpoint = _read(path)
        except ConfigError:
            raise
        except Exception as error:  # Orbax and TensorStore raise plain Exception too.
            problems.append(f"the checkpoint {path} is damaged ({_first_line(error)})")
            continue
        for problem in problems:
            warnings.warn(f"{problem}, so that of step {checkpoint.step:,} is used", stacklevel=3)
        return checkpoint
    if problems:
        raise ConfigError(
            f"{problems[0]}, and there is no good one before it: restore a copy, or train "
            f"again in a new folder"
        )
    raise ConfigError(f"{folder.path} is not a run folder with a checkpoint")


def _read(path: Path) -> "Checkpoint":
    description = json.loads((path / "agent.json").read_text(encoding="utf-8"))
    if (version := description["format_version"]) > FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {version}, and needs a newer jaxgae")
    arrays = _checkpointer().restore(path / "arrays")
    expected = description.pop("sha256", None)
    if expected is not None and expected != _digest(description, arrays):
        raise ValueError("its checksum does not match")
    return Checkpoint(description, arrays)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    description: dict[str, Any]
    arrays: Arrays

    @property
    def step(self) -> int:
        return self.description["step"]

    @property
    def failures(self) -> list[str | None]:
        """Why each seed stopped early, or None."""
        return self.description.get("failures") or [None] * self.description["num_seeds"]

    def check_network(self, has_own: bool) -> None:
        if self.description["own_network"] != has_own:
            trained = "the built-in" if has_own else "its own"
            raise ConfigError(f"this run was trained with {trained} network: network= must match")

    def states(self, template: TrainState) -> TrainState:
        return _unflatten(self.arrays, "state", template)

    def policy(self, seed_index: int, network: nn.Module | None) -> Policy:
        self.check_network(network is not None)
        description = self.description
        if not 0 <= seed_index < description["num_seeds"]:
            raise ConfigError(
                f"seed_index is {seed_index}, but the run has {description['num_seeds']} seed(s)"
            )
        architecture: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in description["architecture"].items()
        }
        agent = Agent(
            spaces.from_json(description["observation_space"]),
            spaces.from_json(description["action_space"]),
            Architecture(**architecture),
            network,
        )
        arrays = {name: array[seed_index] for name, array in self.arrays.items()}
        weights = _unflatten(arrays, "state.weights", jax.eval_shape(agent.init, jax.random.key(0)))
        units = ValueUnits(scale=jnp.float32(1), offset=jnp.float32(0))
        return Policy(agent, weights, _unflatten(arrays, "value_units", units))


def _unflatten(arrays: Arrays, prefix: str, template: PyTree) -> PyTree:
    """Fill a tree shaped like `template` from named arrays, refusing any that do not fit it."""
    unused = {name for name in arrays if name.startswith(f"{prefix}.")}

    def fill(path: Any, leaf: Any) -> jax.Array:
        if not leaf.size:
            return jnp.zeros(leaf.shape, leaf.dtype)
        name = _name(prefix, path)
        unused.discard(name)
        if name not in arrays:
            raise ConfigError(f"the checkpoint does not fit this run: it lacks {name}")
        array: Any = arrays[name]
        array = jax.random.wrap_key_data(array) if is_key(leaf) else array
        if array.shape != leaf.shape:
            raise ConfigError(
                f"the checkpoint does not fit this run: {name} has shape {array.shape} "
                f"instead of {leaf.shape}"
            )
        return array if is_key(leaf) else jax.device_put(array.astype(leaf.dtype))

    tree = jax.tree.map_with_path(fill, template)
    if unused:
        raise ConfigError(f"the checkpoint does not fit this agent, which lacks {min(unused)}")
    return tree


def _flatten(tree: PyTree, prefix: str) -> Arrays:
    return {
        _name(prefix, path): np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.size  # Orbax refuses empty arrays.
    }


def _name(prefix: str, path: Any) -> str:
    # The names become paths inside Orbax's store, and users choose the keys of Dict spaces.
    return quote(f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}", safe="")


def _digest(description: dict[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()


def _first_line(error: Exception) -> str:
    """TensorStore follows its messages with pages of detail in square brackets."""
    return str(error).partition("\n")[0].partition(" [source locations")[0] or repr(error)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # A second of start-up that runs without a folder never need.

    # The arrays are whole and on this host, so there is no other process to wait for.
    index = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
