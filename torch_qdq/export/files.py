"""Writes an export so that a failure leaves an existing file as it was."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a path, but got {type(path).__name__}")
    destination = Path(path).expanduser().resolve()
    if destination.is_dir() or not destination.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, but got {str(path)!r}")
    return destination


@contextlib.contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yields a path to write to. If all goes well, it and the files beside it are moved."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        yield Path(folder, destination.name)
        for written in sorted(filter(Path.is_file, Path(folder).iterdir()), reverse=True):
            written.replace(destination.with_name(written.name))
