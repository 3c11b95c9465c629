import copy
import pickle

import pytest
import torch

import torch_qdq as qdq
from models import calibrate
from torch_qdq.nn import FakeQuantize, FakeQuantizeFloat, FakeQuantizeMicroscaled
from torch_qdq.ops.small_floats import FLOAT_FORMATS, MICROSCALED_FORMATS


@pytest.mark.parametrize("format", FLOAT_FORMATS)
def test_a_calibrated_scale_takes_the_reach_to_the_top(format):
    x = torch.randn(6, 40)
    quantizer = calibrate(FakeQuantizeFloat(format), x)
    assert quantizer.grid()[0].item() == (x.abs().max() / FLOAT_FORMATS[format].top).item()
    assert quantizer(x).equal(qdq.fake_quantize_float(x, format=format))
    assert quantizer(x * 100).abs().max() == quantizer(x).abs().max()


@pytest.mark.parametrize(
    ("options", "grouping"),
    [
        ({"per_call": True}, {}),
        ({"per_call": True, "axis": 1}, {"axis": 1}),
        ({"per_call": True, "axis": 2, "block_size": 16}, {"axis": 2, "block_size": 16}),
        ({"per_token": True}, {"axis": -1, "block_size": 40}),
    ],
)
@pytest.mark.parametrize("learn_range", [False, True])
def test_per_call_scales_are_the_ops_own(options, grouping, learn_range):
    x = torch.randn(2, 3, 40)
    x[0, 0], x[1, 1, 1], x[1, 2, 2] = 0, torch.nan, torch.inf
    quantizer = FakeQuantizeFloat(learn_range=learn_range, **options)
    expected = qdq.fake_quantize_float(x, **grouping)
    for actual in quantizer(x), quantizer.stored(x).dequantize():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_learned_scale_has_the_gradient_of_lsq():
    quantizer = FakeQuantizeFloat("e2m1", learn_range=True).set_range(-6, 6)
    x = torch.tensor([2.25, 7.0, -9.0, 0.375], requires_grad=True)
    (quantizer(x) * torch.tensor([1, 2, 4, 8])).sum().backward()
    assert x.grad.tolist() == [1, 0, 0, 8]
    of_scale = (2 - 2.25) + 2 * 6 - 4 * 6 + 8 * (0.5 - 0.375)
    assert quantizer.log_gain.grad.item() == pytest.approx(of_scale * torch.tensor(64).log())


@pytest.mark.parametrize("format", MICROSCALED_FORMATS)
def test_microscaled_module_is_the_op(format):
    x = torch.randn(70, 3)
    tensor_scale = x.abs().max() / 2688 if format == "nvfp4" else None
    expected = qdq.fake_quantize_microscaled(x, tensor_scale, format=format, axis=0)
    assert FakeQuantizeMicroscaled(format, axis=0, per_call=True)(x).equal(expected)
    assert calibrate(FakeQuantizeMicroscaled(format, axis=0), x)(x).equal(expected)


def test_only_nvfp4_needs_calibration():
    assert FakeQuantizeMicroscaled("mxfp4").is_ready
    with pytest.raises(RuntimeError, match="no range yet"):
        FakeQuantizeMicroscaled("nvfp4")(torch.ones(4))


@pytest.mark.parametrize(
    "quantizer",
    [
        *(FakeQuantizeFloat(each, per_call=True, axis=0) for each in FLOAT_FORMATS),
        FakeQuantizeMicroscaled("mxfp4", scale_rounding="RCEIL"),
        FakeQuantizeMicroscaled("mxfp8_e5m2", scale_rounding="RCEIL"),
    ],
    ids=lambda each: each.format,
)
def test_rounding_is_within_half_of_the_local_step(quantizer):
    x = torch.randn(8, 4096)
    in_steps = (quantizer(x) - x) / quantizer.step_sizes(x)
    assert 0.499 < in_steps.abs().max() < 0.501
    assert in_steps.std() == pytest.approx(0.29, abs=0.02)


def test_mse_clips_an_outlier_that_costs_the_rest_their_bits():
    x = torch.cat([torch.randn(50_000), torch.tensor([40.0])])
    errors = {
        method: (calibrate(FakeQuantizeFloat("e2m1"), x, method=method)(x) - x).square().mean()
        for method in ("minmax", "mse")
    }
    scales = torch.linspace(0.2, 2, 100)
    best = min((qdq.fake_quantize_float(x, s, format="e2m1") - x).square().mean() for s in scales)
    assert errors["mse"] < min(errors["minmax"] / 10, best * 1.01)


@pytest.mark.parametrize("new", [FakeQuantizeFloat, lambda: FakeQuantizeMicroscaled("nvfp4")])
def test_state_survives_saving_and_casting(new):
    x = torch.randn(4, 32)
    quantizer, loaded = calibrate(new(), x), new()
    loaded.load_state_dict(quantizer.state_dict())
    for each in loaded, pickle.loads(pickle.dumps(quantizer)), copy.deepcopy(quantizer).bfloat16():
        assert each(x).equal(quantizer(x))


@pytest.mark.parametrize(
    "other", [FakeQuantizeFloat("e5m2"), FakeQuantize(), FakeQuantizeMicroscaled("nvfp4")]
)
def test_the_scale_of_another_format_is_refused(other):
    with pytest.raises(RuntimeError, match=r"codes is \[-448"):
        other.load_state_dict(FakeQuantizeFloat().set_range(0, 1).state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FakeQuantizeFloat("mxfp4"), "format must be"),
        (lambda: FakeQuantizeMicroscaled("e4m3"), "format must be"),
        (lambda: FakeQuantizeMicroscaled(scale_rounding="up"), "scale_rounding must be"),
        (lambda: FakeQuantizeMicroscaled("nvfp4", scale_rounding="RCEIL"), "is for the MX"),
        (lambda: FakeQuantizeFloat(per_token=True, axis=0), "per_token=True takes no axis"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()
