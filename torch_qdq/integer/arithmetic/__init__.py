"""How each runtime's integer kernels round. docs/integer-models.md has the rules as formulas."""

from torch_qdq.integer.arithmetic.base import Arithmetic
from torch_qdq.integer.arithmetic.onnxruntime import OnnxRuntime
from torch_qdq.integer.arithmetic.reference import Reference
from torch_qdq.integer.arithmetic.xnnpack import Xnnpack

__all__ = ["ARITHMETIC", "Arithmetic"]

ARITHMETIC: dict[str, Arithmetic] = {
    "onnxruntime": OnnxRuntime(),
    "xnnpack": Xnnpack(),
    "litert-reference": Reference(),
}
