"""A prepared layer's real codes, and the errors that name it."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import (
    perceptron,
    quantized,
    report,
)
from support import NAN, assert_same_bits
from torch_qdq.nn import FakeQuantize, NumericVerify, QuantizeAndDequantize


@pytest.mark.parametrize(
    ("layer", "shape", "options"),
    [
        (nn.Linear(6, 4), (5, 6), {}),
        (nn.Linear(6, 4), (5, 6), {"weights": qdq.WeightSpec(4, block_size=4)}),
        (nn.Conv1d(4, 4, 3), (2, 4, 5), {"weights": qdq.WeightSpec(12, per_channel=False)}),
        (nn.ConvTranspose1d(4, 6, 3, groups=2), (2, 4, 5), {"learn_ranges": True}),
    ],
)
def test_integer_parameters_are_those_in_use(layer, shape, options):
    prepared = quantized(layer, torch.randn(shape), **options)
    (weight, bias), expected = prepared.integer_parameters(), prepared.simulated_parameters()
    assert weight.codes.shape == layer.weight.shape
    assert (bias is None) == (weight.block_size is not None)
    assert_same_bits([weight.dequantize(), bias.dequantize() if bias else layer.bias], expected)


def test_tiny_weights_beside_a_large_bias_have_codes_of_zero():
    linear = nn.Linear(4, 2)
    linear.weight.data[0], linear.bias.data[0] = 1e-12, 1
    weight, bias = quantized(linear, torch.randn(9, 4)).integer_parameters()
    assert weight.codes.abs().amax(1).tolist() == [0, 127]
    assert bias.codes[0].item() == pytest.approx(2**30)


def test_float_weights_have_no_codes():
    assert qdq.prepare(nn.Linear(2, 2), weights=None).integer_parameters() == (None, None)


@pytest.mark.parametrize("inputs_per_group", [1, 3])
@pytest.mark.parametrize("outputs_per_group", [1, 2])
def test_grouped_transposed_convolution_has_a_scale_for_each_channel(
    inputs_per_group, outputs_per_group
):
    layer = nn.ConvTranspose2d(4 * inputs_per_group, 4 * outputs_per_group, 3, 2, groups=4)
    layer.weight.data[2 * inputs_per_group :] /= 1000
    layer.bias.data[2 * outputs_per_group :] /= 1000
    x = torch.randn(2, layer.in_channels, 5, 5)
    prepared = quantized(layer, x)
    error, size = (each.square().mean((0, 2, 3)) for each in (prepared(x) - layer(x), layer(x)))
    assert (error / size).sqrt().max() < 0.03
    (found,) = report(prepared, x).layers
    assert found.tensors["weight"].rmse_over_scale == pytest.approx(0.28, abs=0.06)


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("frozen", [None, "input", "weight"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_node_gives_what_the_quantizers_do(target, has_bias, frozen, dtype, device):
    linear, x = nn.Linear(8, 4, has_bias).to(device, dtype), torch.randn(5, 8).to(device, dtype)
    linear.weight.data[0] = 1e-12
    layer = quantized(linear, x / 2, target=target, weights=4)
    layer.weight.requires_grad_(frozen != "weight")
    leaves = [
        t for t in (x.requires_grad_(frozen != "input"), *layer.parameters()) if t.requires_grad
    ]

    def results():
        with torch.profiler.profile() as profile:
            y = layer(x)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), leaves[0])
        return [y, *first, *second], "QuantizeParameters" in {e.name for e in profile.events()}

    together, is_one_node = results()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        apart, is_still_one_node = results()
    assert (is_one_node, is_still_one_node) == (has_bias and frozen != "weight", False)
    assert_same_bits(together[:-1], apart[:-1])
    torch.testing.assert_close(together[-1], apart[-1])


def test_trainable_input_scale_gets_its_gradient():
    layer = quantized(nn.Linear(8, 4), x := torch.randn(5, 8))
    layer.input_quantizer.scale.requires_grad_()
    layer(x).square().sum().backward()
    assert layer.input_quantizer.scale.grad != 0


def test_failed_check_names_its_layer():
    x = torch.randn(4, 8)
    model = nn.Sequential(nn.Identity(), nn.Sequential(NumericVerify()))
    qdq.calibrate(model, [x])
    with pytest.raises(RuntimeError, match=r"^Mismatch.*in layer '1\.0'"):
        model(x * 9)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("1.0.input_quantizer", r"input quantizer of layer '1\.0'"),
        ("1.2.weight_quantizer", r"weight quantizer of layer '1\.2'"),
        ("1.2.output_quantizer", r"output quantizer of layer '1\.2'"),
        ("1.1.input_quantizer", r"input quantizer of layer '1\.1'"),
        ("1.1.output_quantizer", r"layer '1\.1'"),
        ("0", "layer '0'"),
        ("2", "layer '2'"),
    ],
)
def test_range_that_became_nan_names_its_layer(name, words):
    x = torch.randn(4, 8)
    lone = QuantizeAndDequantize(learn_range=True), FakeQuantize(learn_range=True)
    model = nn.Sequential(lone[0], perceptron(nn.Tanh), lone[1])
    model = quantized(model, x, learn_ranges=True, tables=True, outputs=True)
    model.get_submodule(name).log_gain.data.fill_(NAN)
    with pytest.raises(ValueError, match=f"nan.*{words}"):
        model(x)
