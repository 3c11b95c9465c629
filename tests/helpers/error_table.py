"""Bad calls, each with its exception and the words that its message must have."""

import warnings

import numpy as np
import torch

import torch_qdq as qdq
from support import INF, NAN

x = torch.zeros(2, 3)
codes = x.to(torch.int8)
sums = x.int()
entries = torch.zeros(256, dtype=torch.int8)
round_trip, fake, verify = qdq.quantize_and_dequantize, qdq.fake_quantize_affine, qdq.numeric_verify
to_float, microscaled = qdq.fake_quantize_float, qdq.fake_quantize_microscaled
to_entries = qdq.fake_quantize_codebook
ops = torch.ops.torch_qdq
one = torch.tensor(1.0)


def make_table(fn=torch.exp, scale=1.0, zero_point=0, output_zero_point=0, **options):
    return qdq.make_table(fn, scale, zero_point, 1.0, output_zero_point, **options)


def quantize(dtype=torch.int8, **options):
    return qdq.quantize(x, -1, 1, dtype, **options)


def quantized_tensor():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates these.
        return torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)


BAD_VALUES = [
    ("Invalid range: input_min 1 > input_max 0", lambda: round_trip(x, 1, 0)),
    ("Invalid range: input_min 2 > input_max 1", lambda: round_trip(x, [0, 2], 1, axis=0)),
    ("input_min 1.0000001 > input_max 1", lambda: round_trip(x, 1.0000001, 1)),
    ("Invalid range: min_range 1 > max_range 0", lambda: qdq.quantize(x, 1, 0, torch.int8)),
    ("Invalid range: min_range 1 > max_range 0", lambda: qdq.dequantize(codes, 1, 0)),
    ("Invalid range", lambda: round_trip(x[:0], 1, 0)),
    ("input_min must be finite", lambda: round_trip(x, NAN, 1)),
    ("input_max must be finite", lambda: round_trip(x, 0, [1, INF], axis=0)),
    ("input_max must be finite in float32", lambda: round_trip(x, 0, 1e300)),
    ("min_range must be finite", lambda: qdq.quantize(x, -INF, 0, torch.int8)),
    ("max_range must be finite", lambda: qdq.dequantize(codes, 0, NAN)),
    ("input_max is None", lambda: round_trip(x, -1)),
    ("input_min is None", lambda: round_trip(x, range_given=True)),
    ("num_bits", lambda: round_trip(x, num_bits=0)),
    ("num_bits", lambda: round_trip(x, num_bits=62)),
    ("num_bits", lambda: round_trip(x, num_bits=63, signed_input=False)),
    ("num_bits", lambda: round_trip(x, num_bits=torch.tensor(-1))),
    ("num_bits", lambda: round_trip(x, num_bits=torch.tensor([8]))),
    ("round_mode", lambda: round_trip(x, round_mode="HALF_AWAY_FROM_ZERO")),
    ("round_mode", lambda: quantize(round_mode="HALF_TO_EVEN")),
    ("round_mode", lambda: quantize(mode="SCALED", round_mode="HALF_UP")),
    ("round_mode", lambda: fake(x, 1.0, round_mode="nearest")),
    ("'MIN_COMBINED', 'MIN_FIRST' or 'SCALED'", lambda: quantize(mode="scaled")),
    ("'MIN_COMBINED', 'MIN_FIRST' or 'SCALED'", lambda: qdq.dequantize(codes, 0, 1, mode="")),
    ("ensure_minimum_range", lambda: quantize(ensure_minimum_range=-1)),
    ("ensure_minimum_range", lambda: quantize(ensure_minimum_range=NAN)),
    ("axis", lambda: round_trip(x, axis=2)),
    ("axis", lambda: round_trip(x, axis=-3)),
    ("axis", lambda: round_trip(one, axis=0)),
    ("block_size", lambda: round_trip(x, block_size=2)),
    ("block_size", lambda: round_trip(x, axis=0, block_size=0)),
    ("scale", lambda: fake(x, [1, 1, 1])),
    ("scale", lambda: fake(x, [1, 1, 1], axis=0)),
    ("scale", lambda: fake(x, [[1], [1]], axis=0)),
    ("scale", lambda: fake(x, [1, 1], axis=1, block_size=2)),
    ("zero_point", lambda: fake(x, 1, [0], axis=1)),
    ("scale must be positive", lambda: fake(x, 0.0)),
    ("scale must be positive", lambda: fake(x, 1e-50)),
    ("scale must be positive", lambda: qdq.quantize_affine(x, [1, -1], axis=0)),
    ("scale must be positive", lambda: qdq.dequantize_affine(codes, NAN)),
    ("scale must be positive", lambda: verify(codes, x, INF)),
    ("scale must be positive", lambda: fake(torch.ones(2000), [1] * 1999 + [0], axis=0)),
    ("zero_point", lambda: qdq.quantize_affine(x, 1, 128)),
    ("but got 100000", lambda: qdq.quantize_affine(x, 1, 100_000)),
    ("zero_point", lambda: qdq.quantize_affine(x, 1, quant_min=1)),
    ("zero_point", lambda: fake(x, 1, [0, 8], quant_min=-8, quant_max=7, axis=0)),
    ("zero_point", lambda: qdq.dequantize_affine(codes.int(), 1, 2**31)),
    ("zero_point", lambda: verify(codes.byte(), x, 1, -1)),
    ("zero_point", lambda: fake(x, 1, 2**70)),
    ("zero_point", lambda: fake(x, 1, np.uint64(2**64 - 1))),
    ("quant_min", lambda: qdq.quantize_affine(x, 1, dtype=torch.uint8, quant_min=-1)),
    ("quant_max", lambda: fake(x, 1, quant_max=2**31)),
    ("quant_min", lambda: fake(x, 1, quant_min=5, quant_max=4)),
    ("codebook must be 1-d with 1 to 256 entries", lambda: to_entries(x, [], 1)),
    ("codebook must be 1-d with 1 to 256 entries", lambda: to_entries(x, np.arange(257), 1)),
    ("codebook must be 1-d", lambda: to_entries(x, 1.0, 1)),
    ("codebook must be 1-d", lambda: to_entries(x, [[0, 1]], 1)),
    ("codebook must be finite", lambda: to_entries(x, [0, NAN, 1], 1)),
    ("codebook must be finite", lambda: to_entries(x[:0], [-INF], 1)),
    ("codebook must be finite in float32", lambda: to_entries(x, [0, 1e39], 1)),
    ("scale must be finite", lambda: to_entries(x, [0, 1], [-1, NAN], axis=0)),
    ("scale must be finite in float32", lambda: to_entries(x, [0, 1], -1e39)),
    ("scale", lambda: to_entries(x, [0, 1], [1, 1], axis=1)),
    ("block_size", lambda: to_entries(x, [0, 1], 1, block_size=2)),
    ("format must be 'e4m3', 'e5m2'", lambda: to_float(x, format="mxfp4")),
    ("format must be 'mxfp8_e4m3'", lambda: microscaled(x, format="e4m3")),
    ("scale must be positive", lambda: to_float(x, [1, 0], axis=0)),
    ("scale must be positive and finite in float32", lambda: to_float(x.double(), 1e-50)),
    ("scale", lambda: to_float(x, [1, 1], axis=1)),
    ("block_size", lambda: to_float(x, block_size=2)),
    ("axis", lambda: microscaled(x, axis=2)),
    ("axis must be 0 or -1", lambda: microscaled(one, axis=1)),
    ("scale_rounding must be 'FLOOR' or 'RCEIL'", lambda: microscaled(x, scale_rounding="CEIL")),
    ("scale_rounding", lambda: microscaled(x, format="nvfp4", scale_rounding="RCEIL")),
    ("tensor_scale must be None for format 'mxfp4'", lambda: microscaled(x, 1.0)),
    ("tensor_scale must be positive", lambda: microscaled(x, 0.0, format="nvfp4")),
    ("tensor_scale must be a single value", lambda: microscaled(x, [[1], [1]], format="nvfp4")),
    ("scale must be finite in float64 and not negative", lambda: qdq.requantize(sums, -1e-300)),
    ("scale must be finite", lambda: qdq.requantize(sums, [1, NAN], axis=0)),
    ("scale must be finite", lambda: qdq.requantize(sums, INF, rounding="FLOAT64")),
    ("scale must be finite in float32", lambda: qdq.requantize(sums, 1e39, rounding="FLOAT32")),
    ("scale", lambda: qdq.requantize(sums, [1, 1], axis=1)),
    ("zero_point", lambda: qdq.requantize(sums, 1, -1, torch.uint8)),
    ("quant_max", lambda: qdq.requantize(sums, 1, quant_max=128)),
    ("rounding must be 'DOUBLE', 'SINGLE'", lambda: qdq.requantize(sums, 1, rounding="HALF_UP")),
    ("table", lambda: qdq.table(codes, entries[:255])),
    ("table", lambda: qdq.table(codes.short(), entries.short())),
    ("layout", lambda: qdq.table(codes, entries, layout="onnx")),
    ("layout", lambda: make_table(layout="onnx")),
    ("input_scale", lambda: make_table(scale=0)),
    ("input_scale", lambda: make_table(scale=[1, 2])),
    ("input_zero_point", lambda: make_table(zero_point=128)),
    ("output_zero_point", lambda: make_table(output_zero_point=1, dtype=torch.int16)),
    ("fn", lambda: make_table(torch.sum)),
    ("tolerance", lambda: verify(codes, x, tolerance=-1)),
    ("tolerance", lambda: verify(codes, x, tolerance=NAN)),
    ("reference", lambda: verify(codes, x.T)),
    ("grad", lambda: ops._quantize_and_dequantize_backward(x[0], x, one, one, None, None)),
    ("scale is on the meta device", lambda: fake(x, one.to("meta"))),
    ("atol", lambda: qdq.testing.assert_dequantized_close(codes, x, 1, atol=-1)),
    ("output_min", lambda: qdq.testing.table_tolerance(0, 1, 1, 0, torch.int8)),
]

BAD_TYPES = [
    ("input", lambda: round_trip(codes)),
    ("input", lambda: round_trip([1.0])),
    ("input", lambda: fake(x.cfloat(), 1)),
    ("input", lambda: fake(x.to_sparse(), 1)),
    ("input", lambda: qdq.dequantize(codes.long(), 0, 1)),
    ("input", lambda: qdq.dequantize_affine(x.bfloat16(), 1)),
    ("input", lambda: verify(x, x)),
    ("int_repr", lambda: qdq.dequantize(quantized_tensor(), 0, 1)),
    ("int_repr", lambda: qdq.dequantize_affine(quantized_tensor(), 1)),
    ("int_repr", lambda: quantize(torch.quint8)),
    ("dtype", lambda: quantize(np.int8)),
    ("dtype", lambda: qdq.quantize_affine(x, 1, 0, torch.float32)),
    ("dtype", lambda: qdq.dequantize_affine(codes, 1, dtype=torch.int8)),
    ("num_bits", lambda: round_trip(x, num_bits=torch.tensor(8.0))),
    ("scale", lambda: fake(x, "0.5")),
    ("scale", lambda: fake(x, None)),
    ("scale", lambda: fake(x, True)),
    ("scale", lambda: fake(x, 1j)),
    ("scale", lambda: fake(x, [[1], [1, 2]])),
    ("scale", lambda: fake(x, torch.tensor(True))),
    ("zero_point", lambda: fake(x, 1, 0.5)),
    ("zero_point", lambda: fake(x, 1, one)),
    ("input", lambda: to_float(x.to(torch.float8_e4m3fn))),
    ("input", lambda: to_entries(codes, [0, 1], 1)),
    ("codebook", lambda: to_entries(x, "nf4", 1)),
    ("codebook", lambda: to_entries(x, None, 1)),
    ("codebook", lambda: to_entries(x, torch.tensor([True]), 1)),
    ("scale", lambda: to_entries(x, [0, 1], None)),
    ("input", lambda: microscaled(codes)),
    ("tensor_scale", lambda: microscaled(x, "1", format="nvfp4")),
    ("input must be int32 or int64", lambda: qdq.requantize(codes, 1)),
    ("dtype", lambda: qdq.requantize(sums, 1, 0, torch.int64)),
    ("reference", lambda: verify(codes, codes)),
    ("table", lambda: qdq.table(codes, entries.byte())),
    ("input", lambda: qdq.table(codes.int(), entries.int())),
    ("tosa", lambda: qdq.table(codes.byte(), entries.byte(), layout="tosa")),
    ("tosa", lambda: make_table(dtype=torch.uint8, layout="tosa")),
    ("dtype", lambda: make_table(dtype=torch.int32)),
    ("input_zero_point", lambda: make_table(zero_point=one)),
    ("fn", lambda: make_table("exp")),
    ("fn", lambda: make_table(lambda points: 1.0)),
]

MISMATCHES = [
    ("^Mismatch", lambda: verify(codes + 7, torch.tensor([[3, 3, 0], [3, -9.25, 3]]), 0.5, 1)),
    ("^Mismatch", lambda: verify(x.half(), torch.tensor([[9, 0, 0], [0, 0, NAN]]), [1, 2], axis=0)),
    ("^Mismatch", lambda: ops.numeric_verify(torch.tensor(2**31 - 1).int(), one)),
]

ERRORS = [
    *((ValueError, *each) for each in BAD_VALUES),
    *((TypeError, *each) for each in BAD_TYPES),
    *((RuntimeError, *each) for each in MISMATCHES),
]
