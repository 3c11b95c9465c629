"""Loads the compiled ops, after making sure that they were built for this torch."""

import importlib
import shlex
import sys
from pathlib import Path
from types import ModuleType

import torch

_PACKAGE = Path(__file__).parent


def rebuild_instructions() -> str:
    pip_install = f"{shlex.quote(sys.executable)} -m pip install"
    is_checkout = (_PACKAGE / "csrc").is_dir()
    source = f"-e {shlex.quote(str(_PACKAGE.parent))}" if is_checkout else "<source>"
    return (
        f"Build it for this torch with:\n  {pip_install} 'setuptools>=77' ninja\n"
        f"  {pip_install} --no-build-isolation --no-deps --no-cache-dir --force-reinstall {source}"
        + ("" if is_checkout else "\nwhere <source> is torch_qdq's checkout, git URL or sdist.")
    )


def _load() -> ModuleType:
    stamp = _PACKAGE / "_built_for.txt"
    if not stamp.exists():
        raise ImportError(f"torch_qdq in {_PACKAGE} is not compiled. {rebuild_instructions()}")
    # torch's C++ interface changes between releases, and a mismatch may load and then misbehave.
    built_for = stamp.read_text()
    if built_for != str(torch.__version__):
        raise ImportError(
            f"torch_qdq was built for torch {built_for}, but torch {torch.__version__} "
            f"is installed. {rebuild_instructions()}"
        )
    return importlib.import_module("torch_qdq._C")


native = _load()
