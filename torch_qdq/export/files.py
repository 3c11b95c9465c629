"""Writes an export so that a failure leaves an existing file as it was."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a path, but got {type(path).__name__}")
    destination = Path(path).expanduser().resolve()
    if destination.is_dir() or not destination.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, but got {str(path)!r}")
    _check_is_regular(Path(path).expanduser())  # A link to an unnamed pipe resolves to nothing.
    return destination


@contextlib.contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yields a path to write to. If all goes well, it and the files beside it are moved."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        yield Path(folder, destination.name)
        files = sorted(filter(Path.is_file, Path(folder).iterdir()), reverse=True)
        for written in files:
            old = destination.with_name(written.name)
            _check_is_regular(old)
            # A new file of weights is as private as the model that held them.
            if (like := old if old.exists() else destination).exists():
                with contextlib.suppress(OSError):  # Only root may give a file away.
                    shutil.chown(written, group=like.stat().st_gid)
                    shutil.chown(written, like.stat().st_uid)
                shutil.copymode(like, written)
        for written in files:
            written.replace(destination.with_name(written.name))


def _check_is_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(
            f"path must name a regular file, but the export would replace {str(path)!r}, which is "
            "none. To write to a pipe or a device, export to a file and copy that"
        )
