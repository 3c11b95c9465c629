"""The 28 cases that TensorFlow and TensorFlow Lite publish for these ops.

Inputs, expected values and tolerances are from quantize_and_dequantize_op_test.cc, table_test.cc
and numeric_verify_test.cc, by the TensorFlow Authors, under Apache-2.0. Expected grid points are
written here as a code times a step.
"""

import pytest
import torch

import torch_qdq as qdq
from support import MEMORY_LAYOUTS

V2, V3 = int, torch.tensor  # How each version passes num_bits.
both_versions = pytest.mark.parametrize("bits", [V2, V3], ids=["V2", "V3"])

OBSERVED = [-1, -0.5, 0, 0.3, 0.8, 0.555, 0.50390625]
CLAMPED = [[-0.8, -0.5, 0, 0.3], [0.8, 0.555, -2, 33]]
UNSIGNED = [[[[-0.5]], [[0]]], [[[0.3]], [[0.8]]]]


@pytest.fixture(params=[(name, threads) for name in MEMORY_LAYOUTS for threads in (1, 2)], ids=str)
def tensor(request, device):
    """Makes inputs. Each test runs in each memory layout, on one thread and on two."""
    layout, threads = request.param
    torch.set_num_threads(threads)
    return lambda values, dtype=torch.float32: MEMORY_LAYOUTS[layout](
        torch.tensor(values, dtype=dtype, device=device)
    )


def assert_on_grid(actual, codes, step):
    expected = (torch.tensor(codes, dtype=torch.float64) * step).float().view(actual.shape)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-5)


def observed(input, **options):
    return qdq.quantize_and_dequantize(input, 0.0, 0.0, range_given=False, **options)


@both_versions
def test_single_value_is_kept(tensor, bits):
    assert observed(tensor([-3.5]), num_bits=bits(8)).tolist() == [-3.5]


@pytest.mark.parametrize(
    ("bits", "options", "codes", "step"),
    [
        (V2, {}, [-128, -64, 0, 38, 102, 71, 64], 1 / 128),
        (V2, {"round_mode": "HALF_UP"}, [-128, -64, 0, 38, 102, 71, 65], 1 / 128),
        (
            V2,
            {"round_mode": "HALF_UP", "narrow_range": True},
            [-127, -63, 0, 38, 102, 70, 64],
            1 / 127,
        ),
        (V3, {}, [-128, -64, 0, 38, 102, 71], 1 / 128),
        (V3, {"narrow_range": True}, [-127, -64, 0, 38, 102, 70, 64], 1 / 127),
    ],
)
def test_observed_range_at_8_bits(tensor, bits, options, codes, step):
    input = tensor(OBSERVED[: len(codes)])
    assert_on_grid(observed(input, num_bits=bits(8), **options), codes, step)


@pytest.mark.parametrize(
    ("bits", "round_mode", "fourth_value", "fourth_code"),
    [(V2, "HALF_TO_EVEN", 0.3125, 2), (V2, "HALF_UP", 0.3125, 3), (V3, "HALF_TO_EVEN", 0.3, 2)],
)
def test_observed_range_at_4_bits(tensor, bits, round_mode, fourth_value, fourth_code):
    input = tensor([-1, -0.5, 0, fourth_value, 0.8, 0.555])
    result = observed(input, num_bits=bits(4), round_mode=round_mode)
    assert_on_grid(result, [-8, -4, 0, fourth_code, 6, 4], 1 / 8)


@pytest.mark.parametrize(
    ("bits", "round_mode", "tie"),
    [(V2, "HALF_TO_EVEN", -64), (V2, "HALF_UP", -63), (V3, "HALF_TO_EVEN", -64)],
)
def test_given_signed_range(tensor, bits, round_mode, tie):
    result = qdq.quantize_and_dequantize(
        tensor(CLAMPED), -1.0, 1.0, num_bits=bits(8), range_given=True, round_mode=round_mode
    )
    assert_on_grid(result, [-102, tie, 0, 38, 102, 70, -128, 127], 1 / 127)


@pytest.mark.parametrize(
    ("bits", "round_mode", "tie"),
    [(V2, "HALF_TO_EVEN", 76), (V2, "HALF_UP", 77), (V3, "HALF_TO_EVEN", 76)],
)
def test_given_unsigned_range(tensor, bits, round_mode, tie):
    options = {"signed_input": False, "range_given": True, "round_mode": round_mode}
    result = qdq.quantize_and_dequantize(tensor(UNSIGNED), 0.0, 1.0, num_bits=bits(8), **options)
    assert_on_grid(result, [0, 0, tie, 204], 1 / 255)


@both_versions
def test_all_zeros(tensor, bits):
    result = observed(tensor(UNSIGNED) * 0, signed_input=False, num_bits=bits(8))
    assert_on_grid(result, [0, 0, 0, 0], 1)


@both_versions
def test_reversed_range(tensor, bits):
    with pytest.raises(ValueError, match="Invalid range: input_min 1 > input_max 0"):
        qdq.quantize_and_dequantize(tensor(UNSIGNED), 1.0, 0.0, num_bits=bits(8), range_given=True)


@pytest.mark.parametrize(
    ("dtype", "codes", "input_grid", "output_grid", "atol"),
    [
        (
            torch.int8,
            [-128, -69, -30, -10, 29, 127],
            (1.3 / 255, -30),
            (2.4 / 255, -128),
            0.0144531,
        ),
        (
            torch.int16,
            [-20480, -8192, 0, 4096, 12288, 32767],
            (0.8 / 32768, 0),
            (2.4 / 32768, 0),
            0.0124998,
        ),
    ],
    ids=["int8", "int16"],
)
def test_exp_table(tensor, dtype, codes, input_grid, output_grid, atol):
    table = qdq.make_table(torch.exp, *input_grid, *output_grid, dtype)
    result = qdq.table(tensor(codes, dtype).view(1, 2, 3, 1), table)
    expected = torch.tensor([-0.5, -0.2, 0, 0.1, 0.3, 0.8]).exp().view(1, 2, 3, 1)
    qdq.testing.assert_dequantized_close(result, expected, *output_grid, atol=atol)


REALS = [[-63.5, -63, -62.5, -62, -61.5], [62, 62.5, 63, 63.5, 64]]
ONE_WRONG_CODE = [[-128, -127, -126, -125, -124], [0, 124, 125, 126, 127]]


@pytest.mark.parametrize(
    ("dtype", "codes", "zero_point", "reals"),
    [
        (torch.uint8, [[0, 1, 2, 3, 4], [251, 252, 253, 254, 255]], 127, REALS),
        (torch.int8, [[-128, -127, -126, -125, -124], [123, 124, 125, 126, 127]], -1, REALS),
        (
            torch.int16,
            [[-130, -127, -126, -125, -124], [123, 124, 125, 126, 130]],
            -1,
            [[-64.5, -63, -62.5, -62, -61.5], [62, 62.5, 63, 63.5, 65.5]],
        ),
    ],
    ids=["uint8", "int8", "int16"],
)
def test_verify_passes_exact_codes(tensor, dtype, codes, zero_point, reals):
    assert not qdq.numeric_verify(tensor(codes, dtype), tensor(reals), 0.5, zero_point).any()


def test_verify_passes_float16(tensor):
    reals = [[-535.54, -100, -1], [0, 1, 100.32]]
    difference = qdq.numeric_verify(tensor(reals, torch.float16), tensor(reals), tolerance=0.1)
    assert 0 < difference.abs().max() <= 0.1


def test_verify_fails_on_a_wrong_code(tensor):
    with pytest.raises(RuntimeError, match="Mismatch"):
        qdq.numeric_verify(tensor(ONE_WRONG_CODE, torch.int8), tensor(REALS), 0.5, -1)


def test_verify_in_debug_mode_returns_the_difference(tensor):
    codes = tensor(ONE_WRONG_CODE, torch.int8)
    difference = qdq.numeric_verify(codes, tensor(REALS), 0.5, -1, debug_mode=True)
    assert difference.tolist() == [[0, 0, 0, 0, 0], [-61.5, 0, 0, 0, 0]]
