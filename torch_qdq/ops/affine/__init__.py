"""`real = (code - zero_point) * scale`, as in ONNX, LiteRT and PyTorch."""

from torch_qdq.ops.affine.dequantize import dequantize_affine
from torch_qdq.ops.affine.dynamic import fake_quantize_dynamic
from torch_qdq.ops.affine.fake_quantize import fake_quantize_affine
from torch_qdq.ops.affine.quantize import quantize_affine

__all__ = ["dequantize_affine", "fake_quantize_affine", "fake_quantize_dynamic", "quantize_affine"]
