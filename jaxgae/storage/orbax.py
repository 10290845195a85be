"""Orbax writes, lists and removes checkpoints. It takes a second to import, so this loads late."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Container
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxgae.core.files import flush_to_disk

Arrays = dict[str, np.ndarray]


def save(path: Path, arrays: Arrays, write_others: Callable[[Path], object]) -> None:
    """Make a folder of `arrays/` and other files, which appears only once it is whole."""
    checkpointer = ocp.Checkpointer(_Handler(), multiprocessing_options=_alone())
    checkpointer.save(path, args=_Contents(arrays, write_others))


def restore(path: Path) -> Arrays:
    return _array_checkpointer().restore(path / "arrays")


def steps(checkpoints: Path) -> list[int]:
    """Return the steps of the checkpoints that were finished, the newest first."""
    found = ocp.step.standard_name_format().find_all(checkpoints) if checkpoints.is_dir() else ()
    return sorted((checkpoint.step for checkpoint in found), reverse=True)


def keep_newest(checkpoints: Path, count: int, spared: Container[int]) -> None:
    options = ocp.CheckpointManagerOptions(
        create=False,
        enable_async_checkpointing=False,
        lightweight_initialize=True,
        multiprocessing_options=_alone(),
    )
    with ocp.CheckpointManager(checkpoints, options=options) as manager:
        for step in sorted(manager.all_steps())[:-count]:
            if step not in spared:
                manager.delete(step)


class _Handler(ocp.CheckpointHandler):
    def save(self, directory: Path, args: "_Contents") -> None:
        directory = Path(directory)
        # Orbax finds its parts by a glob, and silently loses them where the path has a [.
        with tempfile.TemporaryDirectory(
            dir=None if "[" in str(directory) else directory
        ) as staging:
            _array_checkpointer().save(Path(staging, "arrays"), args.arrays)
            shutil.move(Path(staging, "arrays"), directory)
        args.write_others(directory)
        flush_to_disk(directory)

    def restore(self, directory: Path, args: None = None) -> Arrays:
        return restore(Path(directory))


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Contents(ocp.args.CheckpointArgs):
    arrays: Arrays
    write_others: Callable[[Path], object]


def _array_checkpointer() -> ocp.Checkpointer:
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
    return ocp.Checkpointer(handler, multiprocessing_options=_alone())


def _alone() -> ocp.options.MultiprocessingOptions:
    """The arrays are whole and on this machine, so there is no other process to wait for."""
    index = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
