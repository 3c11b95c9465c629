"""`WeightSpec(symmetric=False)`, from `prepare` to the simulation's results."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Residual, perceptron, quantized, quantized_graph, quantized_names, report
from support import assert_same_bits
from torch_qdq.targets import TARGETS

ASYMMETRIC = qdq.WeightSpec(4, symmetric=False)
both = pytest.mark.parametrize("prepared", [quantized, quantized_graph])


def test_the_flag_is_checked():
    with pytest.raises(TypeError, match="symmetric"):
        qdq.WeightSpec(symmetric="no")


@both
@pytest.mark.parametrize(
    ("options", "convolution_is_symmetric"),
    [
        ({}, True),
        ({"activations": None}, False),
        ({"activations": qdq.ActivationSpec(dynamic=True)}, False),
        ({"weights": qdq.WeightSpec(4, per_channel=False, symmetric=False)}, False),
    ],
)
def test_which_weights_get_zero_points(prepared, options, convolution_is_symmetric):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(4, 2))
    model = prepared(model, torch.randn(2, 2, 5), **{"weights": ASYMMETRIC} | options)
    found = [
        (each.symmetric, each.quant_min, each.quant_max)
        for name, each in model.named_modules()
        if name.endswith("weight_quantizer")
    ]
    assert found == [(True, -7, 7) if convolution_is_symmetric else (False, -8, 7), (False, -8, 7)]


def test_bare_width_keeps_the_zero_points():
    model = qdq.prepare(Residual(), weights=ASYMMETRIC, overrides={"head": 3})
    assert (model.head.weight_quantizer.quant_min, model.head.weight_quantizer.quant_max) == (-4, 3)


@pytest.mark.parametrize("target", ["litert", "litert-reference"])
@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"weights": ASYMMETRIC}, "weights"),
        ({"overrides": {"head": {"weights": ASYMMETRIC}}}, "weights in overrides"),
    ],
)
def test_target_without_zero_points_refuses(target, options, argument):
    model, message = Residual().eval(), f"^{argument} has symmetric=False.* target '{target}' runs"
    with pytest.raises(ValueError, match=message):
        qdq.prepare(model, target=target, inplace=True, **options)
    assert quantized_names(model) == []
    with pytest.raises(ValueError, match=message):
        qdq.prepare_graph(model, torch.randn(2, 3, 4, 4), target=target, **options)


def lopsided(model):
    for weight in (each.data for each in model.parameters() if each.dim() > 1):
        weight += 1.5 * weight.std()
    return model


@pytest.mark.parametrize("learn_ranges", [False, True])
def test_codes_values_and_gradients_agree_on_every_path(learn_ranges):
    layer, x = lopsided(nn.Linear(8, 4)), torch.randn(16, 8)
    layer.weight.data[0] *= 1e-12  # Its bias widens its grid.
    layer = quantized(layer, x, weights=ASYMMETRIC, learn_ranges=learn_ranges)
    if learn_ranges:
        layer.weight_quantizer.log_gain.data -= 0.1
    weight, bias = layer.integer_parameters()
    assert weight.zero_point.any()
    assert_same_bits(bias.scale, weight.scale * layer.input_quantizer.grid()[0])
    assert_same_bits(list(layer.simulated_parameters()), [weight.dequantize(), bias.dequantize()])

    def results():
        output = layer(x)
        return [output, *torch.autograd.grad(output.square().sum(), list(layer.parameters()))]

    fused = results()
    layer.weight_quantizer.register_forward_hook(lambda *_: None)  # It rules out the fused ops.
    torch.testing.assert_close(results(), fused)


@both
def test_zero_points_and_then_gptq_lower_the_damage(prepared):
    model, x = lopsided(perceptron()), torch.randn(256, 3) @ torch.randn(3, 8)
    symmetric, asymmetric = (
        prepared(model, x, weights=qdq.WeightSpec(3, 8, symmetric=each), activations=None)
        for each in (True, False)
    )
    errors = [(each(x) - model(x)).norm() for each in (symmetric, asymmetric)]
    qdq.refine(asymmetric, [x], methods="gptq", progress=False)
    assert errors[0] > errors[1] > 1.5 * (asymmetric(x) - model(x)).norm()
    assert len(report(asymmetric, x).layers) == 2


@pytest.mark.parametrize(
    ("cls", "x"), [(nn.Linear, torch.ones(3, 9).tril()), (nn.Embedding, torch.arange(9))]
)
def test_convert_keeps_the_floats(cls, x):
    model = quantized_graph(lopsided(cls(9, 4)), x, weights=ASYMMETRIC, activations=None)
    assert_same_bits(qdq.convert(model)(x), model(x))


def test_convert_takes_the_zero_point_off_a_transposed_convolution(monkeypatch):
    """In a registered target, as ONNX Runtime has no such kernel."""
    monkeypatch.setitem(TARGETS, "ours", replace(TARGETS["litert"], asymmetric_weights=True))
    layer, x = lopsided(nn.ConvTranspose1d(4, 6, 3, groups=2)), torch.randn(8, 4, 5)
    weights = replace(ASYMMETRIC, per_channel=False)
    model = quantized_graph(layer, x, weights=weights, target="ours")
    integer = qdq.convert(model)
    assert integer.float_ops == []
    assert (integer(x) - model(x)).abs().max() < 0.01 * model(x).abs().max()
