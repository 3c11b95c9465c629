"""FP8, MX and NVFP4: the rounding against ml_dtypes, edge values, and the scales in plain torch."""

import pytest
import torch

import reference
import torch_qdq as qdq
from reference import TINY
from support import INF, NAN, assert_same_bits, assert_values, rounded_by_ml_dtypes
from torch_qdq.ops.small_floats import (
    FLOAT_FORMATS,
    MICROSCALED_FORMATS,
    block_scale,
    observed_scale,
)

MAX = torch.finfo(torch.float32).max
BLOCK_RULES = [
    *((name, None, "FLOOR") for name in MICROSCALED_FORMATS),
    *((name, None, "RCEIL") for name in MICROSCALED_FORMATS if name != "nvfp4"),
    *(("nvfp4", torch.tensor(each), "FLOOR") for each in (0.0123, 1e-30, 7e30)),
]
each_format = pytest.mark.parametrize("format", FLOAT_FORMATS)
each_block_format = pytest.mark.parametrize("format", MICROSCALED_FORMATS)
each_block_rule = pytest.mark.parametrize(("format", "tensor_scale", "rounding"), BLOCK_RULES)


@pytest.fixture
def tensor(device):
    return lambda values, **options: torch.tensor(values, device=device, **options)


def with_neighbours(values):
    return torch.cat([values, *(values.nextafter(torch.tensor(end)) for end in (0.0, INF))])


def values_of(format):
    """Those that are finite and not negative, in order."""
    steps = torch.arange(2**format.mantissa_bits) / 2**format.mantissa_bits
    binades = 2.0 ** torch.arange(format.min_exponent, 17)
    values = torch.cat([steps * binades[0], ((1 + steps) * binades[:, None]).flatten()])
    return values[values <= format.top]


def rows_of_every_size(top, width):
    """Their reaches are at and beside each power of two and its product with `top`, and random."""
    powers = 2.0 ** torch.arange(-149, 128, dtype=torch.float64)
    reach = torch.cat([powers, powers * top, powers * (1 + torch.rand(len(powers)))]).float()
    reach = with_neighbours(reach).clamp(max=MAX)
    rows = (torch.rand(len(reach), width) * 2 - 1) * reach[:, None]
    rows[:, 3] = -reach
    return rows, reach


@each_format
def test_rounding_at_every_value_and_tie(format, device):
    values = values_of(FLOAT_FORMATS[format])
    extremes = torch.tensor([1e-45, TINY, values[-1] * 1.5 - values[-2] / 2, MAX, INF, NAN])
    near = with_neighbours(torch.cat([values, (values[1:] + values[:-1]) / 2, extremes]))
    x = torch.cat([near, -near])
    actual = qdq.fake_quantize_float(x.to(device), 1.0, format=format)
    assert_same_bits(actual, rounded_by_ml_dtypes(x, format))
    assert actual[actual >= 0].unique().tolist() == values.tolist()
    bits = FLOAT_FORMATS[format].bits
    assert 2 ** (bits - 2) < len(values) <= 2 ** (bits - 1)


@each_format
def test_observed_scale_is_the_kernels(format, device):
    x, reach = rows_of_every_size(FLOAT_FORMATS[format].top, 19)
    observed = qdq.fake_quantize_float(x.to(device), format=format, axis=0)
    assert_same_bits(observed, reference.fake_quantize_float(x, format=format, axis=0))
    scale = observed_scale(reach.to(device), format)
    assert_same_bits(qdq.fake_quantize_float(x.to(device), scale, format=format, axis=0), observed)


@each_block_rule
def test_block_scale_is_the_kernels(format, tensor_scale, rounding, device):
    blocks = MICROSCALED_FORMATS[format]
    top = FLOAT_FORMATS[blocks.elements].top
    x, reach = rows_of_every_size(top, blocks.block_size)
    x[:, 0] = INF  # It saturates, and so shows the scale.
    options = {"format": format, "scale_rounding": rounding}
    actual = qdq.fake_quantize_microscaled(x.view(-1).to(device), tensor_scale, **options)
    assert_same_bits(
        actual.view_as(x), reference.fake_quantize_microscaled(x, tensor_scale, **options)
    )
    scale = block_scale(reach.to(device), format, tensor_scale, rounding)
    assert_same_bits(actual.view_as(x)[:, 0], top * scale)


def test_plain_scales_check_their_arguments():
    one = torch.ones(())
    for message, call in {
        "format must be 'e4m3'": lambda: observed_scale(one, "mxfp4"),
        "format must be 'mxfp8_e4m3'": lambda: block_scale(one, "e4m3"),
        "scale_rounding": lambda: block_scale(one, "mxfp4", None, "CEIL"),
        "tensor_scale": lambda: block_scale(one, "mxfp4", one),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_nan_stays_and_infinity_saturates_and_the_range_skips_both(tensor):
    x = tensor([NAN, INF, -INF, 1.0, -6.0])
    assert_values(qdq.fake_quantize_float(x, format="e2m1"), [NAN, 6, -6, 1, -6])
    assert_values(qdq.fake_quantize_float(x * 224 / 3), [NAN, 448, -448, 72, -448])
    for format in "mxfp4", "nvfp4":
        assert_values(qdq.fake_quantize_microscaled(x, format=format), [NAN, 6, -6, 1, -6])


def test_e5m2_saturates(tensor):
    x = tensor([61440.0, -1e9, INF])
    assert_values(qdq.fake_quantize_float(x, 1, format="e5m2"), [57344, -57344, 57344])


@each_format
def test_group_of_zeros(format, tensor):
    assert_values(qdq.fake_quantize_float(tensor([0.0, -0.0]), format=format), [0.0, -0.0])


@each_block_format
def test_block_of_zeros(format, tensor):
    assert_values(qdq.fake_quantize_microscaled(tensor([0.0, -0.0]), format=format), [0.0, -0.0])


def test_zeros_under_a_tensor_scale_whose_inverse_overflows(tensor):
    x = tensor([0.0, -0.0])
    assert_values(qdq.fake_quantize_microscaled(x, TINY, format="nvfp4"), [0.0, -0.0])


def test_floor_saturates_where_rceil_takes_the_next_power(tensor):
    x = tensor([[6.0, 0.5], [6 + 2**-21, 0.5], [7.5, 0.5]])
    assert_values(qdq.fake_quantize_microscaled(x), [[6, 0.5]] * 3)
    raised = qdq.fake_quantize_microscaled(x, scale_rounding="RCEIL")
    assert_values(raised, [[6, 0.5], [6, 0], [8, 0]])


def test_rceil_can_round_past_the_dtype(tensor):
    for x in tensor([MAX]), tensor([65504], dtype=torch.float16):
        assert_values(qdq.fake_quantize_microscaled(x, scale_rounding="RCEIL"), [INF])


def test_float64_is_rounded_to_float32_first(tensor):
    x = tensor([2.5 + 1e-12, 1e300, 6], dtype=torch.float64)
    assert_values(qdq.fake_quantize_float(x, format="e2m1"), [2, 6, 6])
    assert_values(qdq.fake_quantize_microscaled(x), [2, 6, 6])


def test_tensor_scale_in_any_form(tensor):
    x = torch.randn(3, 40)
    expected = reference.fake_quantize_microscaled(x, 0.003, format="nvfp4")
    for each in 0.003, [0.003], tensor([0.003]), torch.tensor(0.003).numpy():
        actual = qdq.fake_quantize_microscaled(tensor(x.tolist()), each, format="nvfp4")
        assert_same_bits(actual, expected)


def test_gradient_stops_where_a_given_scale_saturates(tensor):
    x = tensor([3.0, -3.0, 3.0000002, INF, NAN], requires_grad=True)
    scale = tensor(0.5, requires_grad=True)
    qdq.fake_quantize_float(x, scale, format="e2m1").backward(torch.full_like(x, 2))
    assert_values(x.grad, [2, 2, 0, 0, 0])
    assert_values(scale.grad, 0)


@pytest.mark.parametrize("op", [qdq.fake_quantize_float, qdq.fake_quantize_microscaled])
def test_observed_scale_passes_the_whole_gradient(op, tensor):
    x = tensor([NAN, INF, 7.9], requires_grad=True)
    op(x).backward(tensor([1.0, 2, 3]))
    assert_values(x.grad, [1, 2, 3])
