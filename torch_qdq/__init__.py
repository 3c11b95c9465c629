"""The quantize, dequantize, table and verify ops of integer runtimes, bit for bit."""

from torch_qdq import _stored, nn, output_cache, targets, testing
from torch_qdq.algorithms.calibration.calibrate import calibrate
from torch_qdq.algorithms.refinement.refine import refine
from torch_qdq.algorithms.sensitivity.choose import choose_precision
from torch_qdq.algorithms.sensitivity.measure import report
from torch_qdq.algorithms.sensitivity.report import Report
from torch_qdq.export.compressed_tensors.writer import export_compressed_tensors
from torch_qdq.export.gguf.writer import export_gguf
from torch_qdq.export.litert.writer import export_litert
from torch_qdq.export.onnx.writer import export_onnx
from torch_qdq.integer.convert import convert
from torch_qdq.integer.model import IntegerModel
from torch_qdq.integrations import adapters, pretrained
from torch_qdq.nn import register_layer
from torch_qdq.nn.settings import ActivationSpec, WeightSpec
from torch_qdq.ops.affine import (
    dequantize_affine,
    fake_quantize_affine,
    fake_quantize_dynamic,
    quantize_affine,
)
from torch_qdq.ops.codebook import fake_quantize_codebook
from torch_qdq.ops.min_max import dequantize, quantize
from torch_qdq.ops.numeric_verify import numeric_verify
from torch_qdq.ops.onnx_options import onnx_translation_table, onnx_without_nan
from torch_qdq.ops.packed import pack_codes, packed_linear, unpack_codes
from torch_qdq.ops.quantize_and_dequantize import quantize_and_dequantize
from torch_qdq.ops.requantize import requantize
from torch_qdq.ops.small_floats import fake_quantize_float, fake_quantize_microscaled
from torch_qdq.ops.table import make_table, table
from torch_qdq.preparation import (
    fold_batch_norm,
    prepare,
    prepare_graph,
)
from torch_qdq.targets import register_pattern, register_target

_stored.register_old_names()
pretrained.register_with_transformers(prepare)
adapters.let_peft_train_packed_modules()

__version__ = "0.3.0.dev0"

__all__ = [
    "ActivationSpec",
    "IntegerModel",
    "Report",
    "WeightSpec",
    "calibrate",
    "choose_precision",
    "convert",
    "dequantize",
    "dequantize_affine",
    "export_compressed_tensors",
    "export_gguf",
    "export_litert",
    "export_onnx",
    "fake_quantize_affine",
    "fake_quantize_codebook",
    "fake_quantize_dynamic",
    "fake_quantize_float",
    "fake_quantize_microscaled",
    "fold_batch_norm",
    "make_table",
    "nn",
    "numeric_verify",
    "onnx_translation_table",
    "onnx_without_nan",
    "output_cache",
    "pack_codes",
    "packed_linear",
    "prepare",
    "prepare_graph",
    "quantize",
    "quantize_affine",
    "quantize_and_dequantize",
    "refine",
    "register_layer",
    "register_pattern",
    "register_target",
    "report",
    "requantize",
    "table",
    "targets",
    "testing",
    "unpack_codes",
]
