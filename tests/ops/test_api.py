"""The rules that all ops share, and the forms that arguments may take."""

import inspect

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import torch_qdq as qdq
from op_table import OPS, each_op, each_op_and_dtype
from packed_cases import PACKED_OPS
from support import (
    MEMORY_LAYOUTS,
    as_tuple,
    assert_same_bits,
    assert_values,
    map_tensors,
    with_memory_order,
)


@pytest.mark.parametrize("name", [*(op.name for op in OPS), *PACKED_OPS])
def test_schema_has_the_functions_names_order_and_defaults(name):
    parameters = [*inspect.signature(getattr(qdq, name)).parameters.values()]
    if name not in PACKED_OPS:
        out = parameters.pop()
        assert (out.name, out.kind, out.default) == ("out", out.KEYWORD_ONLY, None)
    schema = getattr(torch.ops.torch_qdq, name).default._schema
    dtype_numbers = {torch.int8: 1, torch.float32: 6}
    for parameter, argument in zip(parameters, schema.arguments, strict=True):
        assert argument.name == parameter.name
        assert argument.kwarg_only == (parameter.kind == parameter.KEYWORD_ONLY)
        assert argument.has_default_value() == (parameter.default is not parameter.empty)
        if argument.has_default_value():
            default = dtype_numbers.get(parameter.default, parameter.default)
            assert argument.default_value == (None if "Tensor" in str(argument.type) else default)


@each_op_and_dtype()
def test_raw_op_gives_the_functions_result(op, dtype, device):
    for sample in op.typical_samples(dtype):
        sample = sample.to(device)
        assert_same_bits(sample(op.packet), sample(op.function), sample)


def test_none_stands_for_a_numeric_default():
    codes = torch.tensor([3], dtype=torch.int8)
    assert_values(torch.ops.torch_qdq.numeric_verify(codes, torch.ones(1)), [2])


@each_op()
def test_arguments_are_not_written(op, dtype, device):
    for sample in op.typical_samples(dtype):
        used = sample.to(device).map(torch.clone)
        used(op.function)
        tensors = [[a for a in each.args if isinstance(a, torch.Tensor)] for each in (used, sample)]
        assert_same_bits(*tensors)


@each_op()
@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
def test_any_strides_in_any_argument(op, dtype, layout, device):
    for sample in op.typical_samples(dtype):
        moved = sample.to(device).map(MEMORY_LAYOUTS[layout])
        assert_same_bits(moved(op.function), sample(op.reference), sample)


@each_op()
def test_expanded_arguments(op, dtype, device):
    def first_row_repeated(tensor):
        return tensor[:1].expand_as(tensor) if tensor.dim() else tensor

    for sample in op.typical_samples(dtype):
        expanded = sample.to(device).map(first_row_repeated)
        expected = sample.map(first_row_repeated)(op.reference)
        assert_same_bits(expanded(op.function), expected, sample)


@each_op()
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2)])
def test_memory_format_is_kept_with_no_copy(op, dtype, order, device):
    sample = next(op.samples(dtype, (2, 3, 4, 5), **({"axis": 1} if op.grouping else {})))
    sample = sample.to(device).map(lambda t: with_memory_order(t, order) if t.dim() == 4 else t)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        output = as_tuple(sample(op.function))[0]
    assert output.stride() == sample.args[0].stride()
    assert "aten::copy_" not in {event.name for event in profiler.events()}


@each_op()
def test_meta_tensors(op, dtype):
    def describe(outputs):
        return map_tensors(lambda t: (t.shape, t.dtype, t.stride()), as_tuple(outputs))

    for sample in op.typical_samples(dtype):
        assert describe(sample.to("meta")(op.function)) == describe(sample(op.function))


def read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        read_only,
        torch.tensor,
        lambda values: np.array(values[::-1])[::-1],
        lambda values: np.array(values, dtype=np.array(values).dtype.newbyteorder()),
        lambda values: [torch.tensor(value) for value in values],
    ],
)
def test_forms_of_per_axis_parameters(form, device):
    x = torch.tensor([1.0, 1.0], device=device)
    assert_values(qdq.quantize_affine(x, form([0.5, 0.25]), form([1, 2]), axis=0), [3, 6])


@pytest.mark.parametrize(
    ("scale", "zero_point"),
    [
        (2, 3),
        (np.float32(2), np.int8(3)),
        (np.array(2.0), np.array(3, dtype=np.uint32)),
        ([2.0], [3]),
        (torch.tensor(2, dtype=torch.bfloat16), torch.tensor(3, dtype=torch.uint16)),
        (torch.tensor([2]), torch.tensor([3])),
    ],
)
def test_forms_of_per_tensor_parameters(scale, zero_point, device):
    assert_values(qdq.quantize_affine(torch.tensor([8.0], device=device), scale, zero_point), [7])


def test_numbers_are_rounded_only_to_the_working_type(device):
    code = torch.tensor([3], dtype=torch.int8, device=device)
    for scale in 0.1, [0.1]:
        assert_values(qdq.dequantize_affine(code, scale, dtype=torch.float64), [3 * 0.1])
    # In float16 the scale itself would be zero.
    tiny = qdq.dequantize_affine(code.int() << 20, 2**-30, dtype=torch.float16)
    assert_values(tiny, [3 / 1024])


def test_a_number_that_is_reused_acts_as_a_new_one():
    x = torch.tensor([-1.0], requires_grad=True)
    with torch.inference_mode():
        qdq.quantize_and_dequantize(x, 0.0, 1.25, signed_input=False)
    qdq.quantize_and_dequantize(x, 0.0, 1.25, signed_input=False).backward()
    assert_values(x.grad, [0])
    codes = torch.zeros(1, dtype=torch.int8)
    for zero in 0.0, -0.0:
        assert_values(
            qdq.dequantize(codes.byte(), zero, zero, mode="SCALED", narrow_range=False), [zero]
        )
    assert_values(qdq.dequantize_affine(codes + 1, 2**70), [2.0**70])


def test_numbers_ignore_the_default_device_and_dtype():
    x = torch.tensor([1.0])
    expected = qdq.make_table(torch.tanh, 1e-4, 0, 1e-4, 0, torch.int16)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert qdq.quantize_affine(x, 0.5, [1]).tolist() == [3]
            table = qdq.make_table(torch.tanh, 1e-4, 0, 1e-4, 0, torch.int16)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(table, expected)


def test_range_given_follows_the_bounds(device):
    x = torch.tensor([-16.0, 3.0], device=device)
    assert_values(qdq.quantize_and_dequantize(x, -8, 7, num_bits=4), [-8, 3])
    assert_values(qdq.quantize_and_dequantize(x, num_bits=4), [-16, 4])
    assert_values(qdq.quantize_and_dequantize(x, 9, 7, num_bits=4, range_given=False), [-16, 4])


def test_axis_minus_one_is_the_last_axis(device):
    x = torch.tensor([[-8.0, -16.0], [3.0, 3.0]], device=device)
    assert_values(qdq.quantize_and_dequantize(x, num_bits=4, axis=-1), [[-8, -16], [3, 4]])


def test_zero_dim_parameter_serves_every_group(device):
    x = torch.ones(2, 3, device=device)
    codes = qdq.quantize_affine(x, 0.5, [[0, 1], [2, 3]], axis=1, block_size=2)
    assert_values(codes, [[2, 2, 3], [4, 4, 5]])
    assert_values(qdq.quantize(x, 0, 2, torch.uint8, axis=1)[2], [2, 2, 2])


@pytest.mark.parametrize(
    ("narrow_range", "step"), [(None, 256 / 127), (False, 2), (True, 256 / 127)]
)
def test_scaled_with_a_long_negative_side(narrow_range, step, device):
    code = torch.tensor([1], dtype=torch.int8, device=device)
    assert_values(qdq.dequantize(code, -256, 1, mode="SCALED", narrow_range=narrow_range), [step])


@pytest.mark.parametrize(("narrow_range", "step"), [(None, 2), (False, 1), (True, 1)])
def test_only_the_symmetric_rule_reads_an_unsigned_minimum(narrow_range, step, device):
    code = torch.tensor([1], dtype=torch.uint8, device=device)
    assert_values(qdq.dequantize(code, -510, 255, mode="SCALED", narrow_range=narrow_range), [step])


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "MIN_FIRST", "SCALED"])
def test_returned_bounds_make_dequantize_the_inverse(mode, device):
    x = torch.linspace(1, 2, 100, device=device)
    restored = qdq.dequantize(*qdq.quantize(x, 1, 2, torch.uint8, mode=mode), mode=mode)
    assert (restored - x).abs().max() <= 1 / 255 + 1e-6


def test_float16_is_only_converted(device):
    x = torch.tensor([1.5, -0.0], dtype=torch.float16, device=device)
    assert_values(qdq.dequantize_affine(x, 0.0, 1000), [1.5, -0.0], torch.float32)


def test_reciprocal_gives_torchs_fake_quantize(device):
    x = torch.randn(10_000, device=device)
    theirs = torch.fake_quantize_per_tensor_affine(x, 0.02, 3, -128, 127)
    assert torch.equal(qdq.fake_quantize_affine(x, 0.02, 3, reciprocal=True), theirs)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_make_table_calls_fn_once_in_float64_on_the_cpu(dtype):
    calls = []

    def identity(points):
        calls.append((points.dtype, points.device.type))
        return points

    table = qdq.make_table(identity, 0.5, 0, 0.5, 0, dtype)
    assert calls == [(torch.float64, "cpu")]
    codes = torch.tensor([0, 1, 100], dtype=dtype)
    assert (qdq.table(codes, table).int() - codes).abs().max() <= (dtype == torch.int16)


def test_codes_and_references_may_be_arrays():
    codes = np.array([[4, 2], [8, 6]], ">i2")[:, ::-1]
    codes.flags.writeable = False
    grid = {"scale": np.float32([0.5, 0.25]), "zero_point": np.int32([0, 2]), "axis": 0}
    assert_values(qdq.dequantize_affine(codes, **grid), [[1, 2], [1, 1.5]])
    assert_values(qdq.numeric_verify(codes, np.ones((2, 2)), **grid), [[0, 1], [0, 0.5]])
    with pytest.raises(TypeError, match="input must be a tensor or a NumPy array of numbers"):
        qdq.dequantize_affine(np.array(["1"]), 1.0)
