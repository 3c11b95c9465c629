"""How each runtime's integer kernels round. docs/integer-models.md has the rules as formulas."""

import platform

from torch_qdq.integer.arithmetic.arm import ArmOnnxRuntime, ArmXnnpack
from torch_qdq.integer.arithmetic.base import Arithmetic
from torch_qdq.integer.arithmetic.micro import Micro
from torch_qdq.integer.arithmetic.onnxruntime import OnnxRuntime
from torch_qdq.integer.arithmetic.reference import Reference
from torch_qdq.integer.arithmetic.xnnpack import Xnnpack

__all__ = ["ARITHMETIC", "CPUS", "Arithmetic", "arithmetic_on", "builds_of", "this_cpu"]

CPUS = "x86_64", "arm64"
ARITHMETIC: dict[str, Arithmetic] = {
    "onnxruntime": OnnxRuntime(),
    "xnnpack": Xnnpack(),
    "litert-reference": Reference(),
    "litert-micro": Micro(),
}
_ON_ARM: dict[str, Arithmetic] = {"onnxruntime": ArmOnnxRuntime(), "xnnpack": ArmXnnpack()}


def this_cpu() -> str:
    return "arm64" if platform.machine().lower() in ("arm64", "aarch64") else "x86_64"


def arithmetic_on(cpu: str, name: str) -> Arithmetic:
    return _ON_ARM.get(name, ARITHMETIC[name]) if cpu == "arm64" else ARITHMETIC[name]


def builds_of(arithmetic: Arithmetic) -> dict[str, Arithmetic]:
    """That of the same runtime on each CPU."""
    names = [name for name in _ON_ARM if isinstance(arithmetic, type(ARITHMETIC[name]))]
    return {cpu: arithmetic_on(cpu, names[0]) if names else arithmetic for cpu in CPUS}
