"""How a policy is described and its arrays are named, in checkpoints and in saved policies alike.

A saved policy is a ZIP of JSON and NumPy arrays, as in docs/architecture.md. Changing a name
needs a new version of both formats, and readers for the old ones.
"""

import dataclasses
import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from jaxgae.core import files, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.keys import key_shape
from jaxgae.core.names import Names
from jaxgae.core.records import as_keys, is_key, misfit
from jaxgae.core.types import PyTree, Tree
from jaxgae.models.agent import Agent, Discounting, Weights
from jaxgae.models.architecture import Architecture, Conventions
from jaxgae.models.encoder import Moments
from jaxgae.models.kinds import KindsAgent
from jaxgae.models.modules import Module

Arrays = dict[str, np.ndarray]
Contents = dict[str, PyTree]
Description = dict[str, Any]
Join = Callable[[Sequence[str]], str]


FORMAT, FORMAT_VERSION = "jaxgae policy", 1
_DESCRIPTION, _ZIP_SIGNATURE = "policy.json", b"PK\x03\x04"
_STATIC = "lam_per", "use_durations"


class ForeignFile(ConfigError):
    """A file is no saved policy, whole or damaged."""


def write(
    path: str | os.PathLike[str], agent: Agent, weights: Weights, discounting: Discounting | None
) -> None:
    description = {"format": FORMAT, "format_version": FORMAT_VERSION}
    description |= describe(agent, discounting)
    members = {_DESCRIPTION: files.as_json(description).encode()}
    for name, array in named({**policy_contents(weights), "discounting": discounting}).items():
        # NumPy's format has no bfloat16 or its like, all of which float32 holds exactly.
        plain = array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
        np.save(buffer := io.BytesIO(), plain, allow_pickle=False)
        members[f"{name}.npy"] = buffer.getvalue()
    with zipfile.ZipFile(whole := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            # A ZipInfo has no time of writing, so that equal policies give equal files.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    files.write_bytes(path, whole.getvalue())


def read(
    path: str | os.PathLike[str], network: Module, model: Module
) -> tuple[Agent, Weights, Discounting | None]:
    try:
        description, arrays = _unpacked(path)
        check_parts(description, network, model, "policy")
        agent = agent_of(description, network, model)
        part = "model" if agent.has_own_model else "network"
        weights = weights_of(agent, arrays, f"{path} does not fit this {part}")
        return agent, weights, discounting_of(description, arrays)
    except ConfigError:
        raise
    except Exception as error:  # zipfile, zlib, json and NumPy each have errors of their own.
        raise ConfigError(
            f"the saved policy {path} is damaged or cut short ({type(error).__name__}: {error}): "
            "restore a copy, or save it again"
        ) from error


def policy_contents(weights: Weights) -> Contents:
    def as_dict(moments: Moments) -> Contents:
        return {"mean": moments.mean, "variance": moments.variance, "batches": moments.batches}

    return {
        "params": weights.params,
        "statistics": jax.tree.map(
            as_dict, weights.statistics, is_leaf=lambda x: type(x) is Moments
        ),
        "value_units": {"scale": weights.units.scale, "offset": weights.units.offset},
    }


def describe(agent: Agent, discounting: Discounting | None = None) -> Description:
    return {
        "observation_space": spaces.to_json(agent.observation_space),
        "action_space": spaces.to_json(agent.actions.space),
        "architecture": dataclasses.asdict(agent.architecture),
        "own_network": agent.has_own_network,
        "own_model": agent.has_own_model,
        **{f"{whole}_names": named for whole, named in vars(agent.names).items() if named},
        **(_describe_kinds(agent) if isinstance(agent, KindsAgent) else {}),
        **({"discounting": {x: getattr(discounting, x) for x in _STATIC}} if discounting else {}),
    }


def discounting_of(description: Description, arrays: Arrays) -> Discounting | None:
    """Earlier releases did not store it."""
    if "discounting" not in description:
        return None
    own = (name for name in arrays if name.startswith("discounting."))
    rates: Description = {name.partition(".")[2]: arrays[name] for name in own}
    return Discounting(**rates, **description["discounting"])


def _describe_kinds(agent: KindsAgent) -> Description:
    """A kind's description is that of an ordinary agent, with the names of its members."""
    names = agent.roster.names
    kinds = [
        {"names": [names[place] for place in kind.places], **describe(kind.agent)}
        for kind in agent.kinds
    ]
    return {"names": list(names), "kinds": kinds}


def stored_kinds(description: Description) -> list[list[str]] | None:
    return [kind["names"] for kind in description.get("kinds", ())] or None


def architecture_of(description: Description) -> Architecture:
    """A field that was added since the description was written takes its default."""
    fields = dict(description["architecture"])
    conventions = _record(Conventions, fields.pop("conventions", {}))
    return _record(Architecture, {**fields, "conventions": conventions})


def check_parts(description: Description, network: Module, model: Module, owner: str) -> None:
    for name, given in (("network", network), ("model", model)):
        if description[f"own_{name}"] != (given is not None):
            raise ConfigError(
                f"this {owner} was trained with its own {name}: pass it as {name}="
                if given is None
                else f"this {owner} was trained with the built-in {name}: leave {name}= out"
            )


def agent_of(description: Description, network: Module, model: Module) -> Agent:
    if kinds := stored_kinds(description):
        agents = [agent_of(kind, network, model) for kind in description["kinds"]]
        return KindsAgent.of(description["names"], kinds, agents)
    seen, taken = (spaces.from_json(description[f"{x}_space"]) for x in ("observation", "action"))
    given = description.get("observation_names"), description.get("action_names")
    names = Names.fitting(seen, taken, *given)
    return Agent(seen, taken, architecture_of(description), network, model, names)


def joined(parts: Sequence[str]) -> str:
    # The names become paths inside a store, and users choose the keys of Dict spaces.
    return ".".join(quote(part, safe="").replace(".", "%2E") for part in parts)


def named(contents: Contents) -> Arrays:
    return {
        _name(path, joined): np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(contents)
        if leaf.size  # Orbax refuses empty arrays.
    }


def weights_of(agent: Agent, arrays: Arrays, intro: str, join: Join = joined) -> Weights:
    template = jax.eval_shape(agent.init, key_shape())
    return filled(template, policy_contents, arrays, intro, join)


def filled(
    template: Tree, contents: Callable[[Tree], Contents], arrays: Arrays, intro: str, join: Join
) -> Tree:
    """Replace the leaves that `contents` names. `intro` opens the error for arrays that differ."""
    leaves, structure = jax.tree.flatten(template)
    sections = contents(jax.tree.unflatten(structure, range(len(leaves))))
    places = {_name(path, join): index for path, index in jax.tree.leaves_with_path(sections)}
    found = {name: x for name, x in arrays.items() if name.partition(".")[0] in sections}
    for name, index in places.items():
        if not (like := leaves[index]).size:
            found[name] = np.zeros(like.shape, like.dtype)
        elif name in found and is_key(like):
            found[name] = as_keys(found[name], like)  # type: ignore[assignment]
    if fault := misfit(found, {name: leaves[index] for name, index in places.items()}):
        raise ConfigError(f"{intro}: {fault}")
    for name, index in places.items():
        like, array = leaves[index], found[name]
        leaves[index] = array if is_key(like) else jax.device_put(array.astype(like.dtype))
    return jax.tree.unflatten(structure, leaves)


def _name(path: jax.tree_util.KeyPath, join: Join) -> str:
    return join([jax.tree_util.keystr((key,), simple=True) for key in path])


def _record(kind: type, fields: Mapping[str, Any]) -> Any:
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise ConfigError(f"the stored architecture has {min(unknown)!r}, and needs a newer jaxgae")
    return kind(**{name: _hashable(value) for name, value in fields.items()})


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _unpacked(path: str | os.PathLike[str]) -> tuple[Description, Arrays]:
    foreign = ForeignFile(f"{path} is not a file that policy.save wrote")
    try:
        file = files.local(path).expanduser().open("rb")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    with file:
        if not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))):
            raise foreign
        archive = zipfile.ZipFile(file)
        if _DESCRIPTION not in archive.namelist():
            raise foreign
        # Reading a member whole checks its CRC.
        description = json.loads(archive.read(_DESCRIPTION))
        if not isinstance(description, dict) or description.get("format") != FORMAT:
            raise foreign
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise ConfigError(f"{path} has format version {version}, and needs a newer jaxgae")
        return description, {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
            if name != _DESCRIPTION
        }
