"""The quantize, dequantize, table and verify ops of integer runtimes, bit for bit."""

from torch_qdq import testing
from torch_qdq.ops.affine import dequantize_affine, fake_quantize_affine, quantize_affine
from torch_qdq.ops.min_max import dequantize, quantize
from torch_qdq.ops.numeric_verify import numeric_verify
from torch_qdq.ops.quantize_and_dequantize import quantize_and_dequantize
from torch_qdq.ops.table import make_table, table

__version__ = "0.1.0.dev0"

__all__ = [
    "dequantize",
    "dequantize_affine",
    "fake_quantize_affine",
    "make_table",
    "numeric_verify",
    "quantize",
    "quantize_affine",
    "quantize_and_dequantize",
    "table",
    "testing",
]
