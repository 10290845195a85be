"""Writing a file so that it appears whole or not at all."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxgae.core.errors import ConfigError

PARTIAL = ".partial-"


def local(path: str | os.PathLike[str]) -> Path:
    """Refuse a URL, which would become a folder named after its scheme. A Path has lost a slash."""
    if url := re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(path)):
        raise ConfigError(
            f"{url[0][:-1]}// is a URL, but files must be on a local or mounted file system: "
            "mount the bucket, or copy the folder to it afterwards"
        )
    return Path(path)


@contextlib.contextmanager
def replacing(path: Path, through_link: bool = True) -> Iterator[Path]:
    """Yield a temporary file that becomes `path` only once it has been written whole.

    A link in a run folder is not followed, since anyone may have made the folder.
    """
    if local(path).exists() and not path.is_file():
        raise ConfigError(f"{path} is a folder or a device, not a file to write")
    path = Path(os.path.realpath(path)) if through_link else path
    old = path.stat() if path.exists() and not path.is_symlink() else None
    partial = path.with_name(PARTIAL + secrets.token_hex(8))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.touch(0o600 if old else 0o666)
        yield partial
        flush_to_disk(partial)
        if old:
            with contextlib.suppress(AttributeError, OSError):  # Windows has no owners to set.
                os.chown(partial, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            with contextlib.suppress(OSError):  # Nor have some mounted file systems any modes.
                partial.chmod(old.st_mode)
        partial.replace(path)
    finally:
        remove(partial)


def flush_to_disk(path: Path) -> None:
    """Make a file, or all in a folder, outlast a power cut."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("r+b") as opened:
            os.fsync(opened)


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def as_json(data: Any) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return json.dumps(data, indent=2, default=plain, skipkeys=True) + "\n"


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file that a user named."""
    try:
        with replacing(local(path).expanduser()) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
