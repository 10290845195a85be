"""A policy as one file: a ZIP of JSON and NumPy arrays. docs/policies.md specifies the format."""

import io
import json
import os
import zipfile

import flax.linen as nn
import numpy as np

from jaxgae.core import files
from jaxgae.core.errors import ConfigError
from jaxgae.models.agent import Agent, Weights
from jaxgae.policies import naming

FORMAT, FORMAT_VERSION = "jaxgae policy", 1
_DESCRIPTION, _ZIP_SIGNATURE = "policy.json", b"PK\x03\x04"


def write(path: str | os.PathLike[str], agent: Agent, weights: Weights) -> None:
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, **naming.describe(agent)}
    members = {_DESCRIPTION: files.as_json(description).encode()}
    for name, array in naming.named(naming.policy_contents(weights)).items():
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
    path: str | os.PathLike[str], network: nn.Module | None, model: nn.Module | None
) -> tuple[Agent, Weights]:
    try:
        description, arrays = _unpacked(path)
        naming.check_parts(description, network, model, "policy")
        agent = naming.agent_of(description, network, model)
        own = "model" if agent.has_own_model else "network"
        return agent, naming.weights_of(agent, arrays, f"{path} does not fit this {own}")
    except ConfigError:
        raise
    except Exception as error:  # zipfile, zlib, json and NumPy each have errors of their own.
        raise ConfigError(
            f"the saved policy {path} is damaged or cut short ({type(error).__name__}: {error}): "
            "restore a copy, or save it again"
        ) from error


def _unpacked(path: str | os.PathLike[str]) -> tuple[naming.Description, naming.Arrays]:
    foreign = ConfigError(f"{path} is not a file that policy.save wrote")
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
