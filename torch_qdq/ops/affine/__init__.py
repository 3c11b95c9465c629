"""`real = (code - zero_point) * scale`, as in ONNX, LiteRT and PyTorch."""

from torch_qdq.ops.affine.dequantize import dequantize_affine
from torch_qdq.ops.affine.fake_quantize import fake_quantize_affine
from torch_qdq.ops.affine.quantize import quantize_affine

__all__ = ["dequantize_affine", "fake_quantize_affine", "quantize_affine"]
