"""Loads the compiled ops, after making sure that they were built for this torch."""

import importlib
import shlex
import sys
from pathlib import Path
from types import ModuleType

import torch

_PACKAGE = Path(__file__).parent
_STAMP = _PACKAGE / "_built_for.txt"  # torch's version, then any reason for having no CUDA kernels.


def rebuild_instructions() -> str:
    pip_install = f"{shlex.quote(sys.executable)} -m pip install"
    is_checkout = (_PACKAGE / "csrc").is_dir()
    source = f"-e {shlex.quote(str(_PACKAGE.parent))}" if is_checkout else "<source>"
    tools = "'setuptools>=77' ninja"
    # As in setup.py. Without it, a rebuild would lose the kernels that a fetched nvcc had built.
    if sys.platform == "linux" and int((torch.version.cuda or "0").split(".")[0]) >= 13:
        tools += f" 'cuda-toolkit[nvcc,cccl]=={torch.version.cuda}.*'"
    return (
        f"Build it for this torch with:\n  {pip_install} {tools}\n"
        f"  {pip_install} --no-build-isolation --no-deps --no-cache-dir --force-reinstall {source}"
        + ("" if is_checkout else "\nwhere <source> is torch_qdq's checkout, git URL or sdist.")
    )


def why_no_cuda() -> str | None:
    """A sentence with the reason and the cure, or None if the CUDA kernels are built."""
    if native.has_cuda:
        return None
    reason = _STAMP.read_text(encoding="utf-8").partition("\n")[2]
    reason = reason or "the build left them out; rebuild with TORCH_QDQ_CUDA=1"
    return f"torch_qdq has no CUDA kernels because {reason}."


def _load() -> ModuleType:
    if not _STAMP.exists():
        raise ImportError(f"torch_qdq in {_PACKAGE} is not compiled. {rebuild_instructions()}")
    # torch's C++ interface changes between releases, and a mismatch may load and then misbehave.
    built_for = _STAMP.read_text(encoding="utf-8").partition("\n")[0]
    if built_for != str(torch.__version__):
        raise ImportError(
            f"torch_qdq was built for torch {built_for}, but torch {torch.__version__} "
            f"is installed. {rebuild_instructions()}"
        )
    return importlib.import_module("torch_qdq._C")


native = _load()
