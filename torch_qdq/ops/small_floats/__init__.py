"""Fake quantization to small floats: FP8, the MX formats and NVFP4."""

from torch_qdq.ops.small_floats.fake_quantize import fake_quantize_float
from torch_qdq.ops.small_floats.formats import (
    FLOAT_FORMATS,
    MICROSCALED_FORMATS,
    FloatFormat,
    MicroscaledFormat,
)
from torch_qdq.ops.small_floats.microscaled import fake_quantize_microscaled
from torch_qdq.ops.small_floats.scales import block_scale, observed_scale

__all__ = [
    "FLOAT_FORMATS",
    "MICROSCALED_FORMATS",
    "FloatFormat",
    "MicroscaledFormat",
    "block_scale",
    "fake_quantize_float",
    "fake_quantize_microscaled",
    "observed_scale",
]
