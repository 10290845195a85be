"""The command's process: JAX's settings, messages and exit codes. The library sets none of them."""

import atexit
import contextlib
import gc
import os
import shlex
import signal
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import typer

from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.training import resources

_MOST_CPU_DEVICES = 8
_CACHE_BYTES = 10**9
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@contextlib.contextmanager
def plain_messages(run_dir: Path | None = None) -> Iterator[None]:
    """Show expected errors and all warnings as a line of text."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            yield
        except (ConfigError, TrainingError, OSError) as error:
            from jaxgae.training.machines import MachineLost  # Slow to import.

            typer.echo(f"error: {error}", err=True)
            if isinstance(error, MachineLost):
                os._exit(1)  # All is saved and closed, and at exit JAX would wait for that machine.
            raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None
        except (KeyboardInterrupt, SystemExit) as stop:
            if isinstance(stop, SystemExit) and stop.code != 128 + signal.SIGTERM:
                typer.echo(f"error: the environment called sys.exit({stop.code!r})", err=True)
                raise typer.Exit(1) from None
            place = shlex.quote(str(run_dir and run_dir.absolute()))
            if run_dir and (run_dir / "config.json").exists():
                typer.echo(f"stopped; to go on: jaxgae resume {place}", err=True)
            elif run_dir and (run_dir / "plan.json").exists():
                typer.echo(f"stopped; to go on, repeat the command with --out {place}", err=True)
            raise


def tune_cpu_backend() -> None:
    # A simulator waits for every action, so handing the policy to a thread only costs.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # A device for each core: XLA's own threads gain little on small networks.
    chosen = jax.config.values["jax_num_cpu_devices"] >= 0
    if not chosen and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", min(resources.cores(), _MOST_CPU_DEVICES))


def collect_garbage_less() -> None:
    """Imports and tracing make a million objects that stay, and Python searches them repeatedly."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxgae")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _drop_unfinished_entries(folder)
    except (OSError, RuntimeError):  # A read-only home only makes starts slower.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _drop_unfinished_entries(folder: Path) -> None:
    """JAX adds nothing more to a cache once an entry lacks the file with its time of last use."""
    for entry in folder.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)


def join_machines(
    coordinator: str | None, num_processes: int | None, process_id: int | None
) -> None:
    """JAX finds what is None in a Slurm job, an MPI launch or a TPU pod."""
    # That service swallows SIGTERM, for a program that asks it later.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, num_processes, process_id)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"cannot join the other machines: {error} Outside Slurm, MPI and TPU pods, give "
            "--coordinator, --num-processes and --process-id"
        ) from None
