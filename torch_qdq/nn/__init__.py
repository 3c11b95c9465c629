"""Modules that simulate quantization. A forward pass changes the state of none of them."""

from torch_qdq.nn.codebook import FakeQuantizeCodebook
from torch_qdq.nn.fake_quantize import FakeQuantize
from torch_qdq.nn.layer import QuantizedLayer
from torch_qdq.nn.layer_types import register_layer
from torch_qdq.nn.numeric_verify import NumericVerify
from torch_qdq.nn.quantize_and_dequantize import QuantizeAndDequantize
from torch_qdq.nn.quantized_tensor import QuantizedTensor
from torch_qdq.nn.quantizer import Quantizer
from torch_qdq.nn.small_floats import FakeQuantizeFloat, FakeQuantizeMicroscaled
from torch_qdq.nn.table import Table

__all__ = [
    "FakeQuantize",
    "FakeQuantizeCodebook",
    "FakeQuantizeFloat",
    "FakeQuantizeMicroscaled",
    "NumericVerify",
    "QuantizeAndDequantize",
    "QuantizedLayer",
    "QuantizedTensor",
    "Quantizer",
    "Table",
    "register_layer",
]
