"""Checkpoints: named arrays stored by Orbax, beside a JSON description of the agent.

docs/runs.md specifies the format. Changing a name in it needs a new FORMAT_VERSION and a migration.
"""

import dataclasses
import json
import shutil
import tempfile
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
from jaxgae.records import PyTree
from jaxgae.run.folder import RunFolder, write_json
from jaxgae.run.policy import Policy

FORMAT_VERSION = 1

Arrays = dict[str, np.ndarray]


def save(folder: RunFolder, step: int, agent: Agent, states: TrainState) -> None:
    """Write `checkpoints/<step>`, which appears only once it is whole."""
    units = states.rewards.units(states.hyperparameters.discount_rate)
    arrays = {**_flatten(states, "state"), **_flatten(units, "value_units")}
    partial = folder.path / ".partial-checkpoint"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    # Orbax finds its parts by a glob, and silently loses them where the path has a [.
    with tempfile.TemporaryDirectory(dir=None if "[" in str(partial) else partial) as staging:
        _checkpointer().save(Path(staging, "arrays"), arrays)
        shutil.move(Path(staging, "arrays"), partial)
    description = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "num_seeds": len(states.iteration),
        "observation_space": spaces.to_json(agent.observation_space),
        "action_space": spaces.to_json(agent.actions.space),
        "architecture": dataclasses.asdict(agent.architecture),
        "own_network": agent.has_own_torso,
    }
    write_json(partial / "agent.json", description)
    partial.rename(folder.checkpoints / str(step))


def newest(folder: RunFolder) -> Path:
    found = [path for path in folder.checkpoints.glob("*") if path.name.isdecimal()]
    if not found:
        raise ConfigError(f"{folder.path} is not a run folder with a checkpoint")
    return max(found, key=lambda path: int(path.name))


def read(checkpoint: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        description = json.loads((checkpoint / "agent.json").read_text(encoding="utf-8"))
        if (version := description["format_version"]) <= FORMAT_VERSION:
            return description, _checkpointer().restore(checkpoint / "arrays")
    except Exception as error:  # Orbax and TensorStore raise plain Exception too.
        raise ConfigError(f"the checkpoint {checkpoint} is damaged: {error}") from error
    raise ConfigError(f"{checkpoint} has format version {version}, and needs a newer jaxgae")


def load_policy(folder: RunFolder, seed_index: int, network: nn.Module | None) -> Policy:
    description, arrays = read(newest(folder))
    if description["own_network"] != (network is not None):
        trained = "its own" if description["own_network"] else "the built-in"
        raise ConfigError(f"this run was trained with {trained} network: network= must match")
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
    arrays = {name: array[seed_index] for name, array in arrays.items()}
    weights = unflatten(arrays, "state.weights", jax.eval_shape(agent.init, jax.random.key(0)))
    units = ValueUnits(scale=jnp.float32(1), offset=jnp.float32(0))
    return Policy(agent, weights, unflatten(arrays, "value_units", units))


def unflatten(arrays: Arrays, prefix: str, template: PyTree) -> PyTree:
    """Fill a tree shaped like `template` from named arrays, refusing any that do not fit it."""
    unused = {name for name in arrays if name.startswith(f"{prefix}.")}

    def fill(path: Any, leaf: Any) -> jax.Array:
        if not leaf.size:
            return jnp.zeros(leaf.shape, leaf.dtype)
        name = _name(prefix, path)
        unused.discard(name)
        if name not in arrays:
            raise ConfigError(f"the checkpoint does not fit this agent: it lacks {name}")
        array: Any = arrays[name]
        array = jax.random.wrap_key_data(array) if _is_key(leaf) else array
        if array.shape != leaf.shape:
            raise ConfigError(
                f"the checkpoint does not fit this agent: {name} has shape {array.shape} "
                f"instead of {leaf.shape}"
            )
        return jnp.asarray(array, leaf.dtype)

    tree = jax.tree.map_with_path(fill, template)
    if unused:
        raise ConfigError(f"the checkpoint does not fit this agent, which lacks {min(unused)}")
    return tree


def _flatten(tree: PyTree, prefix: str) -> Arrays:
    return {
        _name(prefix, path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.size  # Orbax refuses empty arrays.
    }


def _name(prefix: str, path: Any) -> str:
    # The names become paths inside Orbax's store, and users choose the keys of Dict spaces.
    return quote(f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}", safe="")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # A second of start-up that runs without a folder never need.

    return ocp.PyTreeCheckpointer()
