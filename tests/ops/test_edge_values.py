"""The rows of the edge table in docs/numerics.md that define a result, in its order.
Those that define an error are in error_table.py."""

import pytest
import torch

import torch_qdq as qdq
from support import FLOATS, INF, NAN, assert_same_bits, assert_values

MAX, TINY = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny
MODES = ["MIN_COMBINED", "MIN_FIRST", "SCALED"]
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@pytest.fixture
def tensor(device):
    return lambda values, dtype=torch.float32: torch.tensor(values, dtype=dtype, device=device)


@pytest.fixture(params=["tensor", "row", "column", "block", "block_of_rows"])
def per_group(request, device):
    """Calls an op on several groups, each with the same values, and returns one group's result."""

    def call(op, values, *parameters, input_dtype=torch.float32, **options):
        input = torch.tensor(values, dtype=input_dtype, device=device)
        if request.param == "tensor":
            return op(input, *parameters, **options)
        rows, size = input.repeat(19, 1), len(values)
        by_column = request.param in ("column", "block_of_rows")
        grouping, shape = {
            "row": ({"axis": 0}, (19,)),
            "column": ({"axis": 1}, (19,)),
            "block": ({"axis": 1, "block_size": size}, (19, 1)),
            "block_of_rows": ({"axis": 0, "block_size": size}, (1, 19)),
        }[request.param]
        parameters = [torch.full(shape, value, device=device) for value in parameters]
        result = op(rows.T.contiguous() if by_column else rows, *parameters, **grouping, **options)
        result = result.T if by_column else result
        assert_same_bits(result, result[0].expand_as(result))
        return result[0]

    return call


@pytest.fixture
def round_trip(per_group):
    return lambda *args, **options: per_group(qdq.quantize_and_dequantize, *args, **options)


def test_nan_stays_and_the_observed_range_skips_it(round_trip):
    assert_values(round_trip([NAN, 0.3, -8, NAN], num_bits=4), [NAN, 0, -8, NAN])
    assert_values(round_trip([NAN, 0.7], -8.0, 7.0, num_bits=4), [NAN, 1])


def test_infinity_is_clamped_by_a_given_range_and_skipped_by_an_observed_one(round_trip):
    assert_values(round_trip([INF, -INF], -8.0, 7.0, num_bits=4), [7, -8])
    assert_values(round_trip([INF, 2.6, -8, -INF], num_bits=4), [INF, 3, -8, -INF])
    assert_values(round_trip([INF, NAN, -INF]), [INF, NAN, -INF])


def test_nan_becomes_the_zero_point(per_group):
    assert_values(per_group(qdq.quantize_affine, [NAN, 1], 0.5, 3), [3, 5])


@pytest.mark.parametrize("mode", MODES)
def test_quantize_gives_nan_the_code_of_zero(tensor, mode):
    codes, _, _ = qdq.quantize(tensor([NAN, 0]), -10, 245, torch.uint8, mode=mode)
    assert_values(codes, [0, 0] if mode == "SCALED" else [10, 10])


@pytest.mark.parametrize("dtype", FLOATS)
def test_fake_quantize_keeps_nan_and_saturates_infinity(per_group, dtype):
    options = {"quant_min": -8, "quant_max": 7, "input_dtype": dtype}
    result = per_group(qdq.fake_quantize_affine, [INF, NAN, -INF], 0.5, **options)
    assert_values(result, [3.5, NAN, -4], dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.int16])
def test_huge_values_saturate(per_group, tensor, dtype):
    values, (low, high) = [INF, 1e12, -1e12, -INF], (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    expected = [high, high, low, low]
    assert_values(per_group(qdq.quantize_affine, values, 0.5, 3, dtype=dtype), expected)
    for mode in MODES:
        codes = qdq.quantize(tensor(values), low, high, dtype, mode=mode, narrow_range=False)[0]
        assert_values(codes, expected)


@pytest.mark.parametrize("mode", MODES)
def test_top_of_int32_saturates(tensor, mode):
    codes, _, _ = qdq.quantize(tensor([1, INF]), -1, 1, torch.int32, mode=mode)
    assert_values(codes, [2147483520 if mode == "MIN_FIRST" else INT32_MAX] * 2)


def test_top_of_int32_keeps_its_sign(tensor):
    codes = tensor([INT32_MAX, INT32_MAX - 63], torch.int32)
    assert_values(qdq.dequantize(codes, -1, 1, mode="SCALED"), [1, 1])


def test_int32_zero_point_is_added_exactly(per_group):
    codes = per_group(qdq.quantize_affine, [0, 1, 1e12, -INF], 1.0, 2**30 + 1, dtype=torch.int32)
    assert_values(codes, [2**30 + 1, 2**30 + 2, INT32_MAX, INT32_MIN])


def test_int32_difference_does_not_wrap(per_group):
    codes = [INT32_MAX, INT32_MIN + 1]
    result = per_group(qdq.dequantize_affine, codes, 1.0, INT32_MIN, input_dtype=torch.int32)
    assert_values(result, [2.0**32, 1])


def test_subnormal_data_is_not_flushed(round_trip):
    result = round_trip([0.75 * TINY * 2, 0.75 * TINY], -8 * TINY, 7 * TINY, num_bits=4)
    assert_values(result, [2 * TINY, TINY])


@pytest.mark.parametrize("bound", [1e-36, 1e-37, 1e-44])
def test_range_too_small_for_a_grid_gives_zeros(round_trip, bound):
    assert_values(round_trip([bound, -bound]).abs(), [0, 0])
    assert_values(round_trip([1, bound], -bound, bound), [0, 0])


def test_data_at_the_largest_float_can_round_to_infinity(round_trip):
    assert_values(round_trip([MAX, 0]), [INF, 0])


def test_negative_zero(round_trip, per_group):
    assert_values(round_trip([-0.0, -0.001, 0.0], -1.0, 1.0), [-0.0, -0.0, 0.0])
    assert_values(per_group(qdq.fake_quantize_affine, [-0.0, -0.001], 0.5), [0.0, 0.0])


def test_all_zero_group_and_empty_range_give_zeros(round_trip):
    assert_values(round_trip([0, 0]), [0, 0])
    assert_values(round_trip([5, -5, INF], 0.0, 0.0), [0, -0.0, 0])


def test_unsigned_with_nothing_positive_gives_zeros(round_trip):
    assert_values(round_trip([-1, -2], signed_input=False).abs(), [0, 0])


def test_unsigned_observed_range_keeps_negative_values(round_trip):
    assert_values(round_trip([-2.2, 15], signed_input=False, num_bits=4), [-2, 15])


def test_equal_bounds(round_trip, tensor):
    assert_values(round_trip([2.6, 9, -9], 7.0, 7.0, num_bits=4), [3, 7, -8])
    assert_values(torch.stack(qdq.quantize(tensor([0]), 0, 0, torch.uint8)[1:]), [0, 0.01])
    codes = tensor([0, 255], torch.uint8)
    assert_values(qdq.dequantize(codes, 3, 3, mode="MIN_COMBINED"), [3, 3])
    assert_values(qdq.dequantize(codes, 3, 3, mode="MIN_FIRST"), [3, 3])
    assert_values(qdq.dequantize(codes, 255, 255, mode="SCALED"), [0, 255])


@pytest.mark.parametrize("mode", MODES)
def test_empty_range_with_no_minimum(tensor, mode):
    options = {"mode": mode, "ensure_minimum_range": 0, "narrow_range": False}
    codes, _, _ = qdq.quantize(tensor([-1, 0, INF]), 0, 0, torch.int8, **options)
    assert_values(codes, [-128, 0, 127] if mode == "SCALED" else [-128] * 3)


@pytest.mark.parametrize("mode", MODES[:2])
def test_range_whose_width_overflows(tensor, mode):
    codes, _, _ = qdq.quantize(tensor([-MAX, 0, MAX, INF]), -MAX, MAX, torch.int8, mode=mode)
    assert_values(codes, [-128] * 4)
    values = qdq.dequantize(tensor([0, 1], torch.uint8), -MAX, MAX, mode=mode)
    assert_values(values, [NAN, INF] if mode == "MIN_COMBINED" else [NAN, NAN])


def test_limits_of_num_bits(round_trip):
    assert_values(round_trip([0.3, -1], num_bits=61), [0.3, -1])
    assert_values(round_trip([0.3, 1], num_bits=62, signed_input=False), [0.3, 1])
    assert_values(round_trip([0.3, 1], num_bits=1, signed_input=False), [0, 1])
    assert_values(round_trip([0.3, 1], num_bits=1, narrow_range=True), [0, 0])


def test_subnormal_scale(per_group):
    assert_values(per_group(qdq.quantize_affine, [TINY, 0, 1], TINY / 8), [8, 0, 127])
    # The reciprocal overflows, and 0 * inf counts as no steps.
    assert_values(per_group(qdq.quantize_affine, [0, 1], TINY / 8, reciprocal=True), [0, 127])
    assert_values(per_group(qdq.fake_quantize_affine, [0, 0], TINY / 8, reciprocal=True), [0, 0])


def test_int16_zero_point_need_not_be_zero(per_group):
    assert_values(
        per_group(qdq.quantize_affine, [1, 2], 0.5, 1000, dtype=torch.int16), [1002, 1004]
    )
    reals = per_group(qdq.dequantize_affine, [1002, 1004], 0.5, 1000, input_dtype=torch.int16)
    assert_values(reals, [1, 2])


def test_empty_input_still_has_a_range(tensor):
    codes, *bounds = qdq.quantize(tensor([[], []]), [1, -2], [3, -1], torch.uint8, axis=0)
    assert codes.shape == (2, 0)
    assert_values(torch.stack(bounds), [[0, -2], [3, 0]])


def test_steep_int16_table(tensor):
    table = tensor([-30000] * 257 + [30000] * 256, torch.int16)
    halfway = tensor([64], torch.int16)
    assert_values(qdq.table(halfway, table), [-32768])  # 60000 wraps to a slope of -5536.
    assert_values(qdq.table(halfway, table, layout="tosa"), [0], torch.int32)


def test_table_of_a_function_that_is_not_finite():
    table = qdq.make_table(torch.log, 1.0, 0, 1.0, 5, layout="tosa")
    assert_values(table[127:130], [5, -128, 5])  # log of -1, 0 and 1.
    for value, entry in (INF, 32767), (-INF, -32768), (NAN, 0):
        table = qdq.make_table(lambda x, value=value: x * 0 + value, 1.0, 0, 1.0, 0, torch.int16)
        assert_values(table, [entry] * 513)


def test_bias_that_is_not_finite_is_zero():
    def seven_then_infinity(x):
        return torch.where(x > 0, INF, 7.0)

    assert qdq.make_table(seven_then_infinity, 1.0, 0, 1.0, 0, torch.int16)[256] == 7


@pytest.mark.parametrize(("value", "reference"), [(1, NAN), (NAN, 1), (INF, INF)])
def test_nan_difference_is_a_mismatch(tensor, value, reference):
    with pytest.raises(RuntimeError, match="Mismatch"):
        qdq.numeric_verify(tensor([value], torch.float16), tensor([reference]), tolerance=INF)


def test_small_tolerance_is_checked_as_given(tensor):
    codes = tensor([1], torch.int8)
    assert_values(qdq.numeric_verify(codes, tensor([1]), tolerance=0), [0])
    with pytest.raises(RuntimeError, match="Mismatch"):
        qdq.numeric_verify(codes, tensor([1.02]), tolerance=0.01)


def test_verify_uses_each_channels_scale(tensor):
    codes = tensor([0, 0], torch.int8)
    assert_values(qdq.numeric_verify(codes, tensor([5, 50]), [1, 10], axis=0), [-5, -50])
    with pytest.raises(RuntimeError, match=r"Mismatch in 1 of 2 .* index \[0\]"):
        qdq.numeric_verify(codes, tensor([6, 50]), [1, 10], axis=0)


def test_minimum_range_that_overflows(device):
    x = torch.tensor([1.0, INF, -INF], device=device)
    codes, _, hi = qdq.quantize(
        x, -1e30, 1e30, torch.int8, mode="SCALED", ensure_minimum_range=1e30
    )
    assert_values(codes, [0, -128, -128])
    assert hi == INF
