"""requantize against Python's integers and fractions, which cannot overflow or round."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

import reference
import torch_qdq as qdq
from support import CODES, assert_same_bits, assert_values, dtype_name

HALF = Fraction(1, 2)
ROUNDINGS = ("DOUBLE", "SINGLE", "SHORT", "FLOAT64", "FLOAT32", "FLOAT32_OFFSET")
each_rounding = pytest.mark.parametrize("rounding", ROUNDINGS)
each_sum_dtype = pytest.mark.parametrize("sum_dtype", [torch.int32, torch.int64], ids=dtype_name)


def up(value):
    return math.floor(value + HALF)


def away(value):
    return -up(-value) if value < 0 else up(value)


def split(ratio):
    """A fraction of 31 bits, and its exponent."""
    fraction, exponent = math.frexp(ratio)
    fraction = Fraction(away(Fraction(fraction) * 2**31), 2**31)
    fraction, exponent = (HALF, exponent + 1) if fraction == 1 else (fraction, exponent)
    return (fraction, exponent) if exponent >= -31 else (0, 0)


def unclamped(total, ratio, zero_point, rounding):
    if rounding == "FLOAT64":
        return away(Fraction(max(-1e30, min(float(total) * ratio, 1e30)))) + zero_point
    if rounding.startswith("FLOAT32"):
        with np.errstate(over="ignore"):
            product = np.float32(float(total)) * np.float32(ratio)
        if rounding == "FLOAT32_OFFSET":
            product, zero_point = product + np.float32(zero_point), 0
        return round(max(-1e30, min(float(product), 1e30))) + zero_point
    fraction, exponent = split(ratio)
    if rounding == "SHORT":
        fraction = Fraction(min(up(fraction * 2**15), 2**15 - 1), 2**15)
    if rounding == "DOUBLE" and exponent < 0:
        return away(Fraction(up(total * fraction), 2**-exponent)) + zero_point
    return up(total * fraction * Fraction(2) ** exponent) + zero_point


def check(rows, ratios, sum_dtype, dtype, rounding, device, zero_point=0):
    """Each row of sums has a ratio. They run as rows, as columns, and each by itself."""
    sums, codes = torch.iinfo(sum_dtype), torch.iinfo(dtype)
    rows = [[max(sums.min, min(each, sums.max)) for each in row] for row in rows]
    exact = [
        [
            max(codes.min, min(unclamped(each, ratio, zero_point, rounding), codes.max))
            for each in row
        ]
        for row, ratio in zip(rows, ratios, strict=True)
    ]
    input, expected = torch.tensor(rows, dtype=sum_dtype), torch.tensor(exact, dtype=dtype)
    scale = torch.tensor(ratios, dtype=torch.float64)
    by_reference = reference.requantize(input, scale, zero_point, dtype, axis=0, rounding=rounding)
    assert_same_bits(by_reference, expected, "the reference")

    def run(input, scale, axis=None):
        return qdq.requantize(
            input.to(device), scale, zero_point, dtype, axis=axis, rounding=rounding
        )

    # A call with no large ratio takes a shorter path.
    for chosen in scale >= 0, scale < 0.25:
        assert_same_bits(run(input[chosen], scale[chosen], 0), expected[chosen], "rows")
        columns = run(input[chosen].T.contiguous(), scale[chosen], 1)
        assert_same_bits(columns.T, expected[chosen], "columns")
    for row, ratio, wanted in zip(input, ratios, expected, strict=True):
        assert_same_bits(run(row, ratio), wanted, f"ratio {ratio.hex()}")


@pytest.mark.parametrize(
    ("rounding", "codes"),
    [
        ("DOUBLE", [-2, -1, 0, 0, 2, 2, 3, 3]),
        ("SINGLE", [-1, 0, 0, 1, 1, 2, 2, 3]),
        ("SHORT", [-1, 0, 0, 1, 1, 2, 2, 3]),
        ("FLOAT64", [-2, -1, 0, 0, 1, 2, 2, 3]),
        ("FLOAT32", [-1, -1, 0, 1, 1, 1, 2, 3]),
        ("FLOAT32_OFFSET", [-2, 0, 0, 0, 1, 2, 2, 2]),
    ],
)
def test_quarters_worked_by_hand(rounding, codes, device):
    sums = torch.tensor([-10, -6, -5, -2, 1, 2, 5, 6], dtype=torch.int32, device=device)
    assert_values(qdq.requantize(sums, 0.25, 1, rounding=rounding), codes, torch.int8)


@each_rounding
@each_sum_dtype
@pytest.mark.parametrize("dtype", CODES, ids=dtype_name)
def test_exact_ties_and_their_neighbours(rounding, sum_dtype, dtype, device):
    shifts = [(odd, shift) for odd in (1, 3) for shift in range(1, 34)]
    ties = [
        [(halves << shift - 1) + step for halves in range(-7, 8, 2) for step in range(-4, 5)]
        for _, shift in shifts
    ]
    ratios = [odd / 2**shift for odd, shift in shifts]
    check(ties, ratios, sum_dtype, dtype, rounding, device, zero_point=101)


@each_rounding
@each_sum_dtype
@pytest.mark.parametrize("dtype", CODES, ids=dtype_name)
def test_extreme_sums_and_ratios_saturate(rounding, sum_dtype, dtype, device):
    sizes = [0, 1, 12, 13, 14, 15, 16, 24, 29, 30, 31, 32, 47, 53, 62, 63]
    sums = [sign * 2**size + step for size in sizes for sign in (-1, 1) for step in (-1, 0, 1)]
    powers = [-33, -32, -31, -30, -2, -1, 0, 1, 15, 16, 17, 18, 19, 30, 31, 32, 33, 34, 35, 64]
    ratios = [each * 2.0**power for power in powers for each in (1, 1 - 2**-31, 1 - 2**-33)]
    largest = torch.finfo(torch.float32 if "32" in rounding else torch.float64).max
    ratios += [0.0, -0.0, 5e-324, 1e-40, 0.4989, 0.499, largest]
    for zero_point in torch.iinfo(dtype).min, torch.iinfo(dtype).max:
        check([sums] * len(ratios), ratios, sum_dtype, dtype, rounding, device, zero_point)


@each_rounding
@each_sum_dtype
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32], ids=dtype_name)
def test_random_sums_around_where_a_code_changes(rounding, sum_dtype, dtype, device):
    draw = random.Random(0)
    ratios = [2 ** draw.uniform(-33, 3) for _ in range(70)]

    def near_a_tie(ratio):
        reach = min(torch.iinfo(dtype).max, torch.iinfo(sum_dtype).max * ratio)
        tie = round((math.floor(draw.uniform(-reach, reach)) + 0.5) / ratio)
        return range(tie - 2, tie + 3)

    rows = [[each for _ in range(15) for each in near_a_tie(ratio)] for ratio in ratios]
    check(rows, ratios, sum_dtype, dtype, rounding, device, zero_point=-3)


@each_sum_dtype
@pytest.mark.parametrize(
    ("rounding", "total", "turning_ratio", "codes"),
    [
        # The ratio is halfway between two multipliers, or two float32s.
        ("DOUBLE", 2**20, (2**30 + 2**29 - 2**10 - 0.5) * 2**-50, [1, 2]),
        ("SINGLE", 2**20, (2**30 + 2**29 - 0.5) * 2**-50, [1, 2]),
        ("SHORT", 2**20, (2**30 + 2**29 - 2**15 - 0.5) * 2**-50, [1, 2]),
        ("FLOAT64", 2**20, 1.5 * 2**-20, [1, 2]),
        ("FLOAT32", 2**20, (1.5 - 2**-24) * 2**-20, [1, 2]),
        ("FLOAT32_OFFSET", 2**20, (1.5 - 2**-24) * 2**-20, [1, 2]),
    ],
)
def test_last_bit_of_the_ratio_decides(rounding, total, turning_ratio, codes, sum_dtype, device):
    ratios = [math.nextafter(turning_ratio, 0), turning_ratio]
    assert [unclamped(total, ratio, 0, rounding) for ratio in ratios] == codes
    sums = torch.tensor([total, total], dtype=sum_dtype, device=device)
    assert_values(qdq.requantize(sums, ratios, axis=0, rounding=rounding), codes)
    for ratio, code in zip(ratios, codes, strict=True):
        assert_values(qdq.requantize(sums, ratio, rounding=rounding), [code, code])


def test_float32_scale_is_widened_exactly(device):
    sums = torch.tensor([2**31 - 1], dtype=torch.int32, device=device)
    assert_values(qdq.requantize(sums, 0.1, dtype=torch.int32), [214748365])
    assert_values(qdq.requantize(sums, torch.tensor(0.1), dtype=torch.int32), [214748368])


def test_offset_is_added_to_a_rounded_product(device):
    """The product is just under 100.5, which a fused multiply-add would see."""
    ratio = float(np.float32(100.5 / 7))
    assert 7 * ratio < 100.5 == np.float32(7 * ratio)
    sums = torch.tensor([7], dtype=torch.int32, device=device)
    assert_values(qdq.requantize(sums, ratio, -99, rounding="FLOAT32_OFFSET"), [2])


@each_rounding
def test_limits_clamp_as_a_fused_activation_does(rounding, device):
    sums = torch.tensor([-40, 0, 20, 400], dtype=torch.int32, device=device)
    codes = qdq.requantize(sums, 0.1, -5, quant_min=-5, quant_max=9, rounding=rounding)
    assert_values(codes, [-5, -5, -3, 9])


def test_scale_has_no_gradient():
    scale = torch.tensor(0.5, requires_grad=True)
    codes = qdq.requantize(torch.tensor([4], dtype=torch.int32), scale)
    assert_values(codes, [2])
    assert not codes.requires_grad
