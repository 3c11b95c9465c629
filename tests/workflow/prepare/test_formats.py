import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_qdq as qdq
from models import Residual, perceptron, quantized, quantized_graph, report
from torch_qdq.nn.settings import FORMATS


def test_fp8_layer_is_the_formula():
    layer, x = nn.Linear(40, 6), torch.randn(5, 40)
    expected = functional.linear(
        qdq.fake_quantize_float(x, format="e5m2"),
        qdq.fake_quantize_float(layer.weight, axis=0),
        layer.bias,
    )
    assert quantized(layer, x, weights="e4m3", activations="e5m2")(x).equal(expected)


@pytest.mark.parametrize(
    ("layer", "shape", "weight_axis", "input_axis"),
    [
        (nn.Linear(40, 6), (2, 3, 40), 1, 2),
        (nn.Conv2d(40, 6, 3), (2, 40, 5, 5), 1, 1),
        (nn.Conv1d(40, 6, 3), (40, 5), 1, 0),
        (nn.ConvTranspose1d(40, 6, 3), (2, 40, 5), 0, 1),
    ],
)
def test_blocks_run_along_the_input_channels(layer, shape, weight_axis, input_axis):
    x = torch.randn(shape)
    weight = qdq.fake_quantize_microscaled(layer.weight, axis=weight_axis)
    expected = torch.func.functional_call(
        layer, {"weight": weight}, qdq.fake_quantize_microscaled(x, axis=input_axis)
    )
    assert qdq.prepare(layer, weights="mxfp4", activations="mxfp4")(x).equal(expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_quantizes_what_prepare_does(format):
    model, x = perceptron(nn.Tanh), torch.randn(16, 8)
    options = {"weights": format, "activations": format}
    graph = quantized_graph(model, x, **options)
    assert graph(x).equal(quantized(model, x, **options)(x))
    assert dict(graph.float_ops) == {"1": "only an op with a weight takes small floats"}


@pytest.mark.parametrize("format", ["e4m3", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("make", [quantized, quantized_graph])
def test_report_and_training(format, make):
    x = torch.randn(16, 3, 8, 8) + torch.randn(16, 3, 1, 1)
    target = x.mean((2, 3)) @ torch.randn(3, 5)
    model = make(Residual().eval(), x, weights=format, activations=format, learn_ranges=True)
    found = report(model, x)
    assert {layer.name for layer in found.layers} == {"stem", "branch", "head"}
    for errors in (each for layer in found.layers for each in layer.tensors.values()):
        assert errors.sqnr > (28 if format == "e4m3" else 12)
        assert 0.15 < errors.rmse_over_scale < 0.5
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(functional.mse_loss(model(x), target))
        losses[-1].backward()
        optimizer.step()
    assert all(each.grad is not None for each in model.parameters())
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
def test_compiles_to_the_same_bits(format):
    x = torch.randn(16, 8)
    model = quantized(perceptron(), x, weights=format, activations=format, learn_ranges=True)
    assert torch.compile(model, fullgraph=True, backend="aot_eager")(x).equal(model(x))


@pytest.mark.parametrize(("weights", "activations"), [("e4m3", 8), (8, "e4m3")])
def test_a_bias_stays_in_float_unless_both_are_integers(weights, activations):
    layer = quantized(nn.Linear(8, 4), torch.randn(4, 8), weights=weights, activations=activations)
    weight, bias = layer.integer_parameters()
    assert bias is None
    assert weight.codes.dtype == (torch.int8 if weights == 8 else torch.float8_e4m3fn)
    assert weight.dequantize().equal(layer.simulated_parameters()[0])


def test_a_bare_format_or_width_changes_only_the_numbers():
    tokens, blocks = qdq.ActivationSpec(per_token=True), qdq.WeightSpec(4, 4, symmetric=False)
    overrides = {"0": "e4m3", "2": "nvfp4"}
    model = qdq.prepare(perceptron(), weights=blocks, activations=tokens, overrides=overrides)
    assert (model[0].weight_quantizer.format, model[0].weight_quantizer.block_size) == ("e4m3", 4)
    assert (model[0].input_quantizer.format, model[0].input_quantizer.per_token) == ("e4m3", True)
    assert (model[2].input_quantizer.format, model[2].input_quantizer.per_call) == ("nvfp4", True)

    rounded_up = qdq.WeightSpec(format="mxfp4", scale_rounding="RCEIL")
    overrides = {"0": "mxfp6_e2m3", "2": 8}
    model = qdq.prepare(perceptron(), weights=rounded_up, activations=None, overrides=overrides)
    assert (model[0].weight_quantizer.scale_rounding, model[0].input_quantizer) == ("RCEIL", None)
    assert model[2].weight_quantizer.quant_max == 127


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: qdq.prepare(perceptron(), weights="fp8"), "weights must be 'e4m3', .* 'fp8'"),
        (lambda: qdq.prepare(perceptron(), overrides={"0": "fp4"}), r"overrides\['0'\] must be"),
        (lambda: qdq.WeightSpec(4, format="e4m3"), "num_bits is 4, but 'e4m3' has 8"),
        (lambda: qdq.WeightSpec(format="e4m3", symmetric=False), "symmetric=False is for integers"),
        (lambda: qdq.WeightSpec(format="nvfp4", block_size=32), "has blocks of 16"),
        (lambda: qdq.WeightSpec(scale_rounding="RCEIL"), "scale_rounding is for the MX"),
        (lambda: qdq.ActivationSpec(format="nvfp4", per_token=True), "not per_token"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("caller", "call"),
    [
        ("convert", lambda model, x, path: qdq.convert(model)),
        ("export_litert", qdq.export_litert),
        ("export_onnx", qdq.export_onnx),
        ("choose_precision", lambda model, x, path: qdq.choose_precision(model, [x], max_bytes=99)),
    ],
)
def test_what_cannot_hold_a_format_names_it(caller, call, tmp_path):
    x = torch.randn(4, 8)
    model = quantized_graph(perceptron(), x, target="litert", overrides={"2": "mxfp4"})
    with pytest.raises(ValueError, match=rf"format 'mxfp4' in '2\..*but {caller} takes only"):
        call(model, x, tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_refine_helps_small_floats_beside_integers():
    x = torch.randn(256, 8) @ torch.randn(8, 8)
    model = qdq.prepare(perceptron(), weights=3, activations=None, overrides={"2": "e4m3"})
    before, weight = report(model, x).damage, model[2].simulated_parameters()[0]
    qdq.refine(model, [x], progress=False)
    assert report(model, x).damage < before
    assert not model[2].simulated_parameters()[0].equal(weight)
