"""Has this machine pass for an Arm one, with the aarch64 builds of the runtimes under qemu."""

import atexit
import contextlib
import functools
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from remote import OtherPython
from support import ROOT
from torch_qdq.integer.arithmetic import this_cpu

ARM_ROOT = ROOT / ".venv" / "arm64"  # `make arm-root` fills it.
ENTRIES = {
    "ai_edge_litert.interpreter": ["Interpreter"],
    "onnxruntime": ["InferenceSession", "SessionOptions"],
}


@functools.cache
def arm_python():
    if not ARM_ROOT.exists():
        pytest.skip("needs `make arm-root`, on Debian")
    core = os.environ.get("QEMU_CPU", "neoverse-n1")
    command = ["qemu-aarch64", "-cpu", core, "-L", ARM_ROOT, ARM_ROOT / "usr/bin/python3"]
    python = OtherPython(command)
    atexit.register(python.process.communicate)
    return python


@contextlib.contextmanager
def as_arm_host():
    """Does nothing on one. torch stays this machine's."""
    with contextlib.ExitStack() as patches:
        if this_cpu() != "arm64":
            for module, names in ENTRIES.items():
                theirs = {name: getattr(arm_python().module(module), name) for name in names}
                patches.enter_context(mock.patch.multiple(module, **theirs))
            machine = SimpleNamespace(machine=lambda: "aarch64")
            patches.enter_context(mock.patch("torch_qdq.integer.arithmetic.platform", machine))
        yield
