"""Signatures, schemas and messages, word for word. EXPECTTEST_ACCEPT=1 rewrites them after a wanted change."""

import inspect

import pytest

import torch_qdq as qdq
from error_table import ERRORS
from op_table import OPS

expecttest = pytest.importorskip("expecttest", reason="snapshots need expecttest")
assert_expected_inline = expecttest.assert_expected_inline


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def test_signatures():
    lines = []
    for module in qdq, qdq.nn, qdq.output_cache, qdq.testing:
        for name in module.__all__:
            if callable(public := getattr(module, name)):
                lines.append(f"{module.__name__}.{name}{signature_of(public)}")
                members = vars(public).items() if inspect.isclass(public) else []
                methods = [(n, f) for n, f in members if inspect.isfunction(f) and n[0] != "_"]
                lines += (f"    {method}{signature_of(function)}" for method, function in methods)
    assert_expected_inline(
        "\n".join(lines),
        """\
torch_qdq.ActivationSpec(num_bits=8, per_token=False, symmetric=False, dynamic=False, *, format=None, scale_rounding='FLOOR', block_size=None)
torch_qdq.IntegerModel(signature, target_name)
    forward(self, *args, **kwargs)
    tensors(self, *args, **kwargs)
    visiting(self, visit)
    named_steps(self)
    add_step(self, name, step)
    add_state(self, name, tensor)
torch_qdq.Report(metric, damage, layers, skipped, quantized_share=None, bytes=None)
    rows(self)
    plot(self, top=30, axes=None)
torch_qdq.WeightSpec(num_bits=8, block_size=None, per_channel=True, symmetric=True, *, format=None, scale_rounding='FLOOR', full_range=False)
torch_qdq.calibrate(model, batches, *, method='minmax', forward=None, percentile=99.99, progress=None, across_ranks=True, group=None, mask=None, train_mode=False)
torch_qdq.choose_precision(model, batches, *, max_damage=None, max_bytes=None, forward=None, widths=(4, 8), packing='exported', metric=None, progress=None, mask=None)
torch_qdq.convert(model, *, cpu=None, inplace=False)
torch_qdq.dequantize(input, min_range, max_range, *, mode='MIN_COMBINED', narrow_range=None, axis=None, dtype=torch.float32, out=None)
torch_qdq.dequantize_affine(input, scale, zero_point=None, *, axis=None, block_size=None, dtype=torch.float32, out=None)
torch_qdq.export_compressed_tensors(quantized, folder, *, verify=True, progress=None)
torch_qdq.export_gguf(model, path, *, template, verify=True, progress=None)
torch_qdq.export_litert(model, example_args, path, *, verify=True, integer_io=False)
torch_qdq.export_onnx(model, example_args, path, *, verify=True, integer_io=False, portable=False, dynamic_shapes=None, cpu='any', weight_dtype=None, tolerance=0.001)
torch_qdq.fake_quantize_affine(input, scale, zero_point=None, *, quant_min=-128, quant_max=127, axis=None, block_size=None, round_mode='HALF_TO_EVEN', reciprocal=False, out=None)
torch_qdq.fake_quantize_codebook(input, codebook, scale, *, axis=None, block_size=None, out=None)
torch_qdq.fake_quantize_dynamic(input, gain=None, min_scale=None, *, quant_min=-128, quant_max=127, axis=None, block_size=None, round_mode='HALF_TO_EVEN', reciprocal=False, symmetric=False, out=None)
torch_qdq.fake_quantize_float(input, scale=None, *, format='e4m3', axis=None, block_size=None, out=None)
torch_qdq.fake_quantize_microscaled(input, tensor_scale=None, *, format='mxfp4', axis=-1, scale_rounding='FLOOR', out=None)
torch_qdq.fold_batch_norm(model, batch, *, forward=None, inplace=False)
torch_qdq.make_table(fn, input_scale, input_zero_point, output_scale, output_zero_point, dtype=torch.int8, *, layout='litert')
torch_qdq.numeric_verify(input, reference, scale=1.0, zero_point=0, *, tolerance=5.0, debug_mode=False, axis=None, out=None)
torch_qdq.onnx_translation_table(opset_version=18)
torch_qdq.onnx_without_nan()
torch_qdq.pack_codes(codes, num_bits)
torch_qdq.packed_linear(input, packed, scale, zero_point=None, bias=None, *, num_bits, block_size=None, codebook=None, input_range=None, input_scale=None, input_zero_point=None, input_block_size=None, quant_min=-128, quant_max=127, round_mode='HALF_TO_EVEN', reciprocal=False, symmetric=False)
torch_qdq.prepare(model, *, target='onnxruntime', weights=8, activations=8, learn_ranges=False, overrides=None, inplace=False, embeddings=False, all_weights=False, outputs=False, tables=False)
torch_qdq.prepare_graph(model, example_args, *, target='onnxruntime', weights=8, activations=8, learn_ranges=False, overrides=None, dynamic_shapes=None)
torch_qdq.quantize(input, min_range, max_range, dtype, *, mode='MIN_COMBINED', round_mode='HALF_AWAY_FROM_ZERO', narrow_range=None, axis=None, ensure_minimum_range=0.01, out=None)
torch_qdq.quantize_affine(input, scale, zero_point=None, dtype=torch.int8, *, axis=None, block_size=None, quant_min=None, quant_max=None, round_mode='HALF_TO_EVEN', reciprocal=False, out=None)
torch_qdq.quantize_and_dequantize(input, input_min=None, input_max=None, *, signed_input=True, num_bits=8, range_given=None, round_mode='HALF_TO_EVEN', narrow_range=False, axis=None, block_size=None, out=None)
torch_qdq.refine(model, batches, *, methods=None, forward=None, metric=None, mask=None, progress=None, reference=None, across_ranks=True, group=None)
torch_qdq.register_layer(cls, compute, *, channel_axis=0)
torch_qdq.register_pattern(target, pattern, kernel)
torch_qdq.register_target(name, target)
torch_qdq.report(model, batches, *, forward=None, metric=None, layers=None, progress=None, mask=None)
torch_qdq.requantize(input, scale, zero_point=None, dtype=torch.int8, *, axis=None, quant_min=None, quant_max=None, rounding='DOUBLE', out=None)
torch_qdq.table(input, table, *, layout='litert', out=None)
torch_qdq.unpack_codes(packed, num_bits, length=None)
torch_qdq.nn.FakeQuantize(num_bits=8, *, signed=True, symmetric=False, narrow_range=False, axis=None, block_size=None, range_shape=None, per_call=False, per_token=False, learn_range=False, round_mode='HALF_TO_EVEN', reciprocal=False, scale_dtype=None)
    forward(self, input, grid=None)
    fitted(self, input, min_scale=None)
    quantize(self, input, grid=None)
    grid(self, input=None)
    set_grid(self, scale, zero_point=0)
    step_sizes(self, input, grid=None)
torch_qdq.nn.FakeQuantizeCodebook(codebook, *, axis=None, block_size=None, range_shape=None, learn_range=False, scale_dtype=None)
    forward(self, input, grid=None)
    grid(self, input=None)
    nearest(self, ratios)
    step_sizes(self, input, grid=None)
torch_qdq.nn.FakeQuantizeFloat(format='e4m3', *, axis=None, block_size=None, range_shape=None, per_call=False, per_token=False, learn_range=False, scale_dtype=None)
    forward(self, input, grid=None)
    grid(self, input=None)
    fit_grid(self, low, high)
torch_qdq.nn.FakeQuantizeMicroscaled(format='mxfp4', *, axis=-1, scale_rounding='FLOOR', per_call=False)
    forward(self, input, grid=None)
    tensor_scale(self, input)
    grouping(self, input)
    grid(self, input=None)
    storable(self, scale, tensor_scale=None)
torch_qdq.nn.NumericVerify(quantizer=None, *, tolerance=5.0)
    forward(self, input, reference=None)
    difference(self, input, reference=None)
    extra_repr(self)
torch_qdq.nn.QuantizeAndDequantize(num_bits=8, *, signed_input=True, narrow_range=False, axis=None, block_size=None, range_shape=None, per_call=False, learn_range=False, round_mode='HALF_TO_EVEN')
    forward(self, input)
    bounds(self, input)
    step_sizes(self, input)
torch_qdq.nn.QuantizedLayer(alias=None)
    forward(self, *args, merge_adapters=None, **kwargs)
    simulated_parameters(self, merge_adapters=None)
    integer_parameters(self)
    placed_weights(self)
torch_qdq.nn.QuantizedTensor(codes, scale, zero_point, axis=None, block_size=None, groups=1, num_bits=0, symmetric=False, name='', codebook=None, tensor_scale=None)
    dequantize(self, dtype=torch.float32)
torch_qdq.nn.Quantizer(*, codes, symmetric, axis, block_size, range_shape, per_call, learn_range, per_token=False, scale_dtype=None)
    reset_parameters(self)
    set_range(self, low, high)
    freeze(self)
    fit_grid(self, low, high)
    storable(self, scale, tensor_scale=None)
    tensor_scale(self, input)
    grouping(self, input)
    step_sizes(self, input)
    take_name(self, name)
    located(self, error)
    state_dict(self, *args, **kwargs)
    extra_repr(self)
torch_qdq.nn.Table(fn, dtype=torch.int8, *, layout='litert', learn_range=False, round_mode='HALF_TO_EVEN', reciprocal=False)
    entries(self)
    forward(self, input)
    extra_repr(self)
torch_qdq.nn.register_layer(cls, compute, *, channel_axis=0)
torch_qdq.output_cache.empty()
torch_qdq.output_cache.limit()
torch_qdq.output_cache.set_limit(max_bytes)
torch_qdq.output_cache.size()
torch_qdq.testing.assert_dequantized_close(codes, expected, scale, zero_point=0, *, axis=None, atol=None)
torch_qdq.testing.table_tolerance(input_min, input_max, output_min, output_max, dtype)""",
    )


def test_schemas():
    schemas = [str(getattr(op.packet, name)._schema) for op in OPS for name in op.packet]
    assert_expected_inline(
        "\n".join(schemas),
        """\
torch_qdq::quantize_and_dequantize(Tensor input, Tensor? input_min=None, Tensor? input_max=None, *, bool signed_input=True, int num_bits=8, bool? range_given=None, str round_mode="HALF_TO_EVEN", bool narrow_range=False, int? axis=None, int? block_size=None) -> Tensor
torch_qdq::quantize_and_dequantize.out(Tensor input, Tensor? input_min=None, Tensor? input_max=None, *, bool signed_input=True, int num_bits=8, bool? range_given=None, str round_mode="HALF_TO_EVEN", bool narrow_range=False, int? axis=None, int? block_size=None, Tensor(a!) out) -> Tensor(a!)
torch_qdq::quantize_and_dequantize.tensor_bits(Tensor input, Tensor? input_min=None, Tensor? input_max=None, *, bool signed_input=True, Tensor num_bits, bool? range_given=None, str round_mode="HALF_TO_EVEN", bool narrow_range=False, int? axis=None, int? block_size=None) -> Tensor
torch_qdq::quantize_and_dequantize.tensor_bits_out(Tensor input, Tensor? input_min=None, Tensor? input_max=None, *, bool signed_input=True, Tensor num_bits, bool? range_given=None, str round_mode="HALF_TO_EVEN", bool narrow_range=False, int? axis=None, int? block_size=None, Tensor(a!) out) -> Tensor(a!)
torch_qdq::quantize(Tensor input, Tensor min_range, Tensor max_range, ScalarType dtype, *, str mode="MIN_COMBINED", str round_mode="HALF_AWAY_FROM_ZERO", bool? narrow_range=None, int? axis=None, float ensure_minimum_range=0.01) -> (Tensor codes, Tensor output_min, Tensor output_max)
torch_qdq::quantize.out(Tensor input, Tensor min_range, Tensor max_range, ScalarType dtype, *, str mode="MIN_COMBINED", str round_mode="HALF_AWAY_FROM_ZERO", bool? narrow_range=None, int? axis=None, float ensure_minimum_range=0.01, Tensor(a!) codes, Tensor(b!) output_min, Tensor(c!) output_max) -> (Tensor(a!), Tensor(b!), Tensor(c!))
torch_qdq::dequantize(Tensor input, Tensor min_range, Tensor max_range, *, str mode="MIN_COMBINED", bool? narrow_range=None, int? axis=None, ScalarType dtype=6) -> Tensor
torch_qdq::dequantize.out(Tensor input, Tensor min_range, Tensor max_range, *, str mode="MIN_COMBINED", bool? narrow_range=None, int? axis=None, ScalarType dtype=6, Tensor(a!) out) -> Tensor(a!)
torch_qdq::quantize_affine(Tensor input, Tensor scale, Tensor? zero_point=None, ScalarType dtype=1, *, int? axis=None, int? block_size=None, int? quant_min=None, int? quant_max=None, str round_mode="HALF_TO_EVEN", bool reciprocal=False) -> Tensor
torch_qdq::quantize_affine.out(Tensor input, Tensor scale, Tensor? zero_point=None, ScalarType dtype=1, *, int? axis=None, int? block_size=None, int? quant_min=None, int? quant_max=None, str round_mode="HALF_TO_EVEN", bool reciprocal=False, Tensor(a!) out) -> Tensor(a!)
torch_qdq::dequantize_affine(Tensor input, Tensor scale, Tensor? zero_point=None, *, int? axis=None, int? block_size=None, ScalarType dtype=6) -> Tensor
torch_qdq::dequantize_affine.out(Tensor input, Tensor scale, Tensor? zero_point=None, *, int? axis=None, int? block_size=None, ScalarType dtype=6, Tensor(a!) out) -> Tensor(a!)
torch_qdq::fake_quantize_affine(Tensor input, Tensor scale, Tensor? zero_point=None, *, int quant_min=-128, int quant_max=127, int? axis=None, int? block_size=None, str round_mode="HALF_TO_EVEN", bool reciprocal=False) -> Tensor
torch_qdq::fake_quantize_affine.out(Tensor input, Tensor scale, Tensor? zero_point=None, *, int quant_min=-128, int quant_max=127, int? axis=None, int? block_size=None, str round_mode="HALF_TO_EVEN", bool reciprocal=False, Tensor(a!) out) -> Tensor(a!)
torch_qdq::fake_quantize_codebook(Tensor input, Tensor codebook, Tensor scale, *, int? axis=None, int? block_size=None) -> Tensor
torch_qdq::fake_quantize_codebook.out(Tensor input, Tensor codebook, Tensor scale, *, int? axis=None, int? block_size=None, Tensor(a!) out) -> Tensor(a!)
torch_qdq::fake_quantize_dynamic(Tensor input, Tensor? gain=None, Tensor? min_scale=None, *, int quant_min=-128, int quant_max=127, int? axis=None, int? block_size=None, str round_mode="HALF_TO_EVEN", bool reciprocal=False, bool symmetric=False) -> (Tensor output, Tensor scale, Tensor zero_point)
torch_qdq::fake_quantize_dynamic.out(Tensor input, Tensor? gain=None, Tensor? min_scale=None, *, int quant_min=-128, int quant_max=127, int? axis=None, int? block_size=None, str round_mode="HALF_TO_EVEN", bool reciprocal=False, bool symmetric=False, Tensor(a!) output, Tensor(b!) scale, Tensor(c!) zero_point) -> (Tensor(a!), Tensor(b!), Tensor(c!))
torch_qdq::fake_quantize_float(Tensor input, Tensor? scale=None, *, str format="e4m3", int? axis=None, int? block_size=None) -> Tensor
torch_qdq::fake_quantize_float.out(Tensor input, Tensor? scale=None, *, str format="e4m3", int? axis=None, int? block_size=None, Tensor(a!) out) -> Tensor(a!)
torch_qdq::fake_quantize_microscaled(Tensor input, Tensor? tensor_scale=None, *, str format="mxfp4", int axis=-1, str scale_rounding="FLOOR") -> Tensor
torch_qdq::fake_quantize_microscaled.out(Tensor input, Tensor? tensor_scale=None, *, str format="mxfp4", int axis=-1, str scale_rounding="FLOOR", Tensor(a!) out) -> Tensor(a!)
torch_qdq::requantize(Tensor input, Tensor scale, Tensor? zero_point=None, ScalarType dtype=1, *, int? axis=None, int? quant_min=None, int? quant_max=None, str rounding="DOUBLE") -> Tensor
torch_qdq::requantize.out(Tensor input, Tensor scale, Tensor? zero_point=None, ScalarType dtype=1, *, int? axis=None, int? quant_min=None, int? quant_max=None, str rounding="DOUBLE", Tensor(a!) out) -> Tensor(a!)
torch_qdq::table(Tensor input, Tensor table, *, str layout="litert") -> Tensor
torch_qdq::table.out(Tensor input, Tensor table, *, str layout="litert", Tensor(a!) out) -> Tensor(a!)
torch_qdq::numeric_verify(Tensor input, Tensor reference, Tensor? scale=None, Tensor? zero_point=None, *, float tolerance=5., bool debug_mode=False, int? axis=None) -> Tensor
torch_qdq::numeric_verify.out(Tensor input, Tensor reference, Tensor? scale=None, Tensor? zero_point=None, *, float tolerance=5., bool debug_mode=False, int? axis=None, Tensor(a!) out) -> Tensor(a!)""",
    )


def test_error_messages():
    messages = []
    for exception, _, call in ERRORS:
        with pytest.raises(exception) as caught:
            call()
        messages.append(f"{exception.__name__}: {caught.value}")
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: Invalid range: input_min 1 > input_max 0. With range_given=False the range is observed instead
ValueError: Invalid range: input_min 2 > input_max 1. With range_given=False the range is observed instead
ValueError: Invalid range: input_min 1.0000001 > input_max 1. With range_given=False the range is observed instead
ValueError: Invalid range: min_range 1 > max_range 0
ValueError: Invalid range: min_range 1 > max_range 0
ValueError: Invalid range: input_min 1 > input_max 0. With range_given=False the range is observed instead
ValueError: Invalid range: input_min must be finite in float32, but got nan. With range_given=False the range is observed instead
ValueError: Invalid range: input_max must be finite in float32, but got inf. With range_given=False the range is observed instead
ValueError: Invalid range: input_max must be finite in float32, but got inf. With range_given=False the range is observed instead
ValueError: Invalid range: min_range must be finite in float32, but got -inf
ValueError: Invalid range: max_range must be finite in float32, but got nan
ValueError: a given range needs both input_min and input_max, but input_max is None. With range_given=False the range is observed instead
ValueError: a given range needs both input_min and input_max, but input_min is None. With range_given=False the range is observed instead
ValueError: num_bits must be in 1..61 when signed_input is True, but got 0
ValueError: num_bits must be in 1..61 when signed_input is True, but got 62
ValueError: num_bits must be in 1..62 when signed_input is False, but got 63
ValueError: num_bits must be in 1..61 when signed_input is True, but got -1
ValueError: num_bits must be 0-d, but got shape [1]
ValueError: round_mode must be 'HALF_TO_EVEN' or 'HALF_UP', but got 'HALF_AWAY_FROM_ZERO'
ValueError: round_mode must be 'HALF_AWAY_FROM_ZERO' for mode 'MIN_COMBINED', but got 'HALF_TO_EVEN'
ValueError: round_mode must be 'HALF_AWAY_FROM_ZERO' or 'HALF_TO_EVEN', but got 'HALF_UP'
ValueError: round_mode must be 'HALF_TO_EVEN', 'HALF_AWAY_FROM_ZERO' or 'HALF_UP', but got 'nearest'
ValueError: mode must be 'MIN_COMBINED', 'MIN_FIRST' or 'SCALED', but got 'scaled'
ValueError: mode must be 'MIN_COMBINED', 'MIN_FIRST' or 'SCALED', but got ''
ValueError: ensure_minimum_range must be finite and not negative, but got -1
ValueError: ensure_minimum_range must be finite and not negative, but got nan
ValueError: axis must be in -2..1 for an input of shape [2, 3], but got 2
ValueError: axis must be in -2..1 for an input of shape [2, 3], but got -3
ValueError: axis must be None for a 0-d input, but got 0
ValueError: block_size needs an axis to cut into blocks, but axis is None
ValueError: block_size must be positive, but got 0
ValueError: scale must be a single value when axis is None, but got shape [3]
ValueError: scale must be 0-d or have shape [2], a value per index along axis 0 of an input of shape [2, 3], but got shape [3]
ValueError: scale must be 0-d or have shape [2], a value per index along axis 0 of an input of shape [2, 3], but got shape [2, 1]. A value per block needs block_size
ValueError: scale must be 0-d or have shape [2, 2], a value per block of block_size 2 along axis 1 of an input of shape [2, 3], but got shape [2]
ValueError: zero_point must be 0-d or have shape [3], a value per index along axis 1 of an input of shape [2, 3], but got shape [1]
ValueError: scale must be positive and finite in float32, but got 0
ValueError: scale must be positive and finite in float32, but got 0
ValueError: scale must be positive and finite in float32, but got -1
ValueError: scale must be positive and finite in float32, but got nan
ValueError: scale must be positive and finite in float32, but got inf
ValueError: scale must be positive and finite in float32, but got 0
ValueError: zero_point must be within the codes -128..127 set by dtype, quant_min and quant_max, but got 128
ValueError: zero_point must be within the codes -128..127 set by dtype, quant_min and quant_max, but got 100000
ValueError: zero_point must be within the codes 1..127 set by dtype, quant_min and quant_max, but got 0
ValueError: zero_point must be within the codes -8..7 set by quant_min and quant_max, but got 8
ValueError: zero_point must be within the codes -2147483648..2147483647 set by the input's dtype, but got 2147483648
ValueError: zero_point must be within the codes 0..255 set by the input's dtype, but got -1
ValueError: zero_point must fit in int64, but got 1180591620717411303424
ValueError: zero_point must fit in int64, but got 18446744073709551615
ValueError: quant_min must be within 0..255, the range of dtype uint8, but got -1
ValueError: quant_max must be within -2147483648..2147483647, the range of dtype int32, but got 2147483648
ValueError: quant_min must not exceed quant_max, but got 5 > 4
ValueError: codebook must be 1-d with 1 to 256 entries, but got shape [0]
ValueError: codebook must be 1-d with 1 to 256 entries, but got shape [257]
ValueError: codebook must be 1-d with 1 to 256 entries, but got shape []
ValueError: codebook must be 1-d with 1 to 256 entries, but got shape [1, 2]
ValueError: codebook must be finite in float32, but got nan
ValueError: codebook must be finite in float32, but got -inf
ValueError: codebook must be finite in float32, but got inf
ValueError: scale must be finite in float32, but got nan
ValueError: scale must be finite in float32, but got -inf
ValueError: scale must be 0-d or have shape [3], a value per index along axis 1 of an input of shape [2, 3], but got shape [2]
ValueError: block_size needs an axis to cut into blocks, but axis is None
ValueError: format must be 'e4m3', 'e5m2', 'e2m3', 'e3m2' or 'e2m1', but got 'mxfp4'
ValueError: format must be 'mxfp8_e4m3', 'mxfp8_e5m2', 'mxfp6_e2m3', 'mxfp6_e3m2', 'mxfp4' or 'nvfp4', but got 'e4m3'
ValueError: scale must be positive and finite in float32, but got 0
ValueError: scale must be positive and finite in float32, but got 0
ValueError: scale must be 0-d or have shape [3], a value per index along axis 1 of an input of shape [2, 3], but got shape [2]
ValueError: block_size needs an axis to cut into blocks, but axis is None
ValueError: axis must be in -2..1 for an input of shape [2, 3], but got 2
ValueError: axis must be 0 or -1 for a 0-d input, but got 1
ValueError: scale_rounding must be 'FLOOR' or 'RCEIL', but got 'CEIL'
ValueError: scale_rounding must be left at 'FLOOR' for format 'nvfp4', whose scales are not powers of two, but got 'RCEIL'
ValueError: tensor_scale must be None for format 'mxfp4', as only 'nvfp4' has one
ValueError: tensor_scale must be positive and finite in float32, but got 0
ValueError: tensor_scale must be a single value, but got shape [2, 1]
ValueError: scale must be finite in float64 and not negative, but got -1e-300
ValueError: scale must be finite in float64 and not negative, but got nan
ValueError: scale must be finite in float64 and not negative, but got inf
ValueError: scale must be finite in float32 and not negative, but got inf
ValueError: scale must be 0-d or have shape [3], a value per index along axis 1 of an input of shape [2, 3], but got shape [2]
ValueError: zero_point must be within the codes 0..255 set by dtype, quant_min and quant_max, but got -1
ValueError: quant_max must be within -128..127, the range of dtype int8, but got 128
ValueError: rounding must be 'DOUBLE', 'SINGLE', 'SHORT', 'FLOAT64', 'FLOAT32' or 'FLOAT32_OFFSET', but got 'HALF_UP'
ValueError: table must have shape [256] for int8 input, but got [255]
ValueError: table must have shape [513] for int16 input, but got [256]
ValueError: layout must be 'litert' or 'tosa', but got 'onnx'
ValueError: layout must be 'litert' or 'tosa', but got 'onnx'
ValueError: input_scale must be positive and finite in float32, but got 0
ValueError: input_scale must be a single value, but got shape [2]
ValueError: input_zero_point must be within the codes -128..127, but got 128
ValueError: output_zero_point must be 0 for an int16 table, but got 1
ValueError: fn must keep its argument's shape [512], but returned []
ValueError: tolerance must be 0 or more, but got -1
ValueError: tolerance must be 0 or more, but got nan
ValueError: reference must have the input's shape [2, 3], but got [3, 2]
ValueError: grad must have the input's shape [2, 3], but got [3]
ValueError: scale is on the meta device, but input is on cpu
ValueError: atol must be 0 or more, but got -1
ValueError: Invalid range: output_min and output_max must be finite and in order, but got 1 and 0
TypeError: input must be float16, bfloat16, float32 or float64, but got int8
TypeError: input must be a tensor, but got list
TypeError: input must be float16, bfloat16, float32 or float64, but got complex64
TypeError: input must be a strided tensor, but got layout Sparse
TypeError: input must be uint8, int8, uint16, int16 or int32, but got int64
TypeError: input must be uint8, int8, uint16, int16, int32 or float16, but got bfloat16
TypeError: input must be uint8, int8, uint16, int16, int32 or float16, but got float32
TypeError: input must be uint8, int8, uint16, int16 or int32, but got qint8. Codes are plain integers here; int_repr() gives those of a quantized tensor
TypeError: input must be uint8, int8, uint16, int16, int32 or float16, but got qint8. Codes are plain integers here; int_repr() gives those of a quantized tensor
TypeError: dtype must be uint8, int8, uint16, int16 or int32, but got quint8. Codes are plain integers here; int_repr() gives those of a quantized tensor
TypeError: dtype must be a torch.dtype, but got <class 'numpy.int8'>
TypeError: dtype must be uint8, int8, uint16, int16 or int32, but got float32
TypeError: dtype must be float16, bfloat16, float32 or float64, but got int8
TypeError: num_bits must be uint8, int8, uint16, int16, int32 or int64, but got float32
TypeError: scale must be a tensor, a number, or a list or array of real numbers, but got '0.5'
TypeError: scale must be a tensor, a number, or a list or array of real numbers, but got None
TypeError: scale must be a tensor, a number, or a list or array of real numbers, but got True
TypeError: scale must be a tensor, a number, or a list or array of real numbers, but got 1j
TypeError: scale must be a tensor, a number, or a list or array of real numbers, but got [[1], [1, 2]]
TypeError: scale must be float16, bfloat16, float32, float64, uint8, int8, uint16, int16, int32 or int64, but got bool
TypeError: zero_point must be a tensor, a number, or a list or array of integers, but got 0.5
TypeError: zero_point must be uint8, int8, uint16, int16, int32 or int64, but got float32
TypeError: input must be float16, bfloat16, float32 or float64, but got float8_e4m3fn
TypeError: input must be float16, bfloat16, float32 or float64, but got int8
TypeError: codebook must be a tensor, a number, or a list or array of real numbers, but got 'nf4'
TypeError: codebook must be a tensor, a number, or a list or array of real numbers, but got None
TypeError: codebook must be float16, bfloat16, float32, float64, uint8, int8, uint16, int16, int32 or int64, but got bool
TypeError: scale must be a tensor, a number, or a list or array of real numbers, but got None
TypeError: input must be float16, bfloat16, float32 or float64, but got int8
TypeError: tensor_scale must be a tensor, a number, or a list or array of real numbers, but got '1'
TypeError: input must be int32 or int64, but got int8
TypeError: dtype must be uint8, int8, uint16, int16 or int32, but got int64
TypeError: reference must be float16, bfloat16, float32 or float64, but got int8
TypeError: table must have the input's dtype, int8, but got uint8
TypeError: input must be uint8, int8 or int16, but got int32
TypeError: input with layout 'tosa' must be int8 or int16, but got uint8
TypeError: dtype with layout 'tosa' must be int8 or int16, but got uint8
TypeError: dtype must be uint8, int8 or int16, but got torch.int32
TypeError: input_zero_point must be an integer, but got 1.0
TypeError: fn must be callable, but got 'exp'
TypeError: fn must return a tensor of real numbers, but returned float
RuntimeError: Mismatch in 2 of 6 elements; the worst is at index [1, 1]: code 7 dequantizes to 3, the reference is -9.25, and the limit on their difference is 2.5
RuntimeError: Mismatch in 2 of 6 elements; the worst is at index [1, 2]: code 0 dequantizes to 0, the reference is nan, and the limit on their difference is 10
RuntimeError: Mismatch in 1 of 1 elements; the worst is at index []: code 2147483647 dequantizes to 2147483648, the reference is 1, and the limit on their difference is 5""",
    )
