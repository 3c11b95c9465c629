"""Prepared models in ONNX Runtime, and export_onnx's check of them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from models import Output, Residual, assert_state_is, perceptron, quantized, state_of
from onnx_support import onnx, optimized_op_types, run
from torch_qdq.export.onnx import check
from torch_qdq.nn import QuantizedLayer


def as_if_trained(model):
    for name, parameter in model.named_parameters():
        if name.endswith("log_gain"):
            parameter.data.uniform_(-0.08, 0.08)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.long
def test_digits(bits, path):
    recipe = pytest.importorskip("digits_recipe", reason="needs scikit-learn")
    torch.set_num_threads(1)
    training, test = recipe.load()
    model = recipe.train(recipe.network(), training, 20, 5e-3)
    model = quantized(model, training.images[:256], weights=bits, activations=bits)
    qdq.export_onnx(model, training.images[:64], path, dynamic_shapes=({0: "batch"},))
    expected = model(test.images)
    for optimized in False, True:
        (actual,) = run(path, test.images, optimized=optimized)
        assert ((actual - expected).abs().amax(1) <= 0.001).float().mean() >= 0.95
        assert (actual.argmax(1) != expected.argmax(1)).sum() <= 1


@pytest.mark.parametrize("weight_dtype", [torch.uint8, torch.int8])
def test_weights_and_biases_are_integers(weight_dtype, path):
    x = torch.randn(4, 8)
    model = quantized(perceptron(), x, weights=6)
    state = state_of(model)
    result = qdq.export_onnx(model, (x,), str(path), weight_dtype=weight_dtype)
    assert result.max_difference < 1e-5
    assert list(result.optimized.tensors) == ["0.input", "2.input", "output"]
    assert_state_is(model, state)
    assert model.training

    graph = onnx.load(path).graph
    stored = {
        each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer
    }
    assert (stored["0.weight_codes"].dtype, stored["0.bias_codes"].dtype) == (
        weight_dtype,
        torch.int32,
    )
    assert all(each.dim() < 2 for each in stored.values() if each.is_floating_point())
    assert [each.name for each in graph.output] == ["output"]
    assert __file__.encode() not in path.read_bytes()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("learned", [False, True])
def test_convolutions_run_as_integer_kernels(learned, path):
    x = torch.randn(4, 3, 8, 8)
    model = quantized(qdq.fold_batch_norm(Residual(), x), x, outputs=True, learn_ranges=learned)
    as_if_trained(model)
    assert qdq.export_onnx(model, x, path, tolerance=1e-5).optimized.outputs["output"] < 0.02
    kinds = optimized_op_types(path)
    assert (kinds.count("QLinearConv"), kinds.count("QGemm"), kinds.count("Conv")) == (2, 1, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"tables": True, "outputs": True, "learn_ranges": True},
        {"tables": True, "activations": 16, "target": "litert"},
        {"target": "litert-reference", "weights": qdq.WeightSpec(12, per_channel=False)},
        {"weights": qdq.WeightSpec(4, 16), "activations": qdq.ActivationSpec(per_token=True)},
        {"weights": qdq.WeightSpec(4, 16), "activations": None},
        {"activations": None},
        {"target": "litert", "outputs": True},
        {"activations": 12, "outputs": True},
        {"activations": qdq.ActivationSpec(symmetric=True)},
        {"activations": qdq.ActivationSpec(4, symmetric=True)},
        {"weights": None, "outputs": True},
    ],
    ids=[
        "tables",
        "litert",
        "reference",
        "tokens",
        "blocks",
        "weights_only",
        "signed",
        "wide",
        "s8",
        "s4",
        "activations_only",
    ],
)
@pytest.mark.long
def test_options(options, path):
    x = torch.randn(2, 4, 64)
    layers = [
        nn.Linear(64, 32),
        nn.GELU(),
        nn.Linear(32, 32),
        nn.Linear(32, 8),
        qdq.nn.NumericVerify(),
    ]
    model = quantized(nn.Sequential(*layers, nn.ConvTranspose1d(4, 4, 2, groups=2)), x, **options)
    as_if_trained(model)
    assert qdq.export_onnx(model, x, path, tolerance=1e-5).max_difference < 0.02
    if options.get("weights", 8):
        matrices = [each for each in onnx.load(path).graph.initializer if np.prod(each.dims) >= 256]
        assert onnx.TensorProto.FLOAT not in {each.data_type for each in matrices}


@pytest.mark.parametrize(
    "options",
    [
        {"learn_ranges": True},
        {"activations": qdq.ActivationSpec(per_token=True)},
        {"activations": 4},
        {"activations": qdq.ActivationSpec(symmetric=True)},
        {"activations": qdq.ActivationSpec(4, symmetric=True)},
    ],
    ids=["learned", "per_call", "narrow", "signed", "signed_narrow"],
)
@pytest.mark.long
def test_neighbouring_quantizers_stay_two(options, path):
    x = torch.randn(8, 3, 12)
    layers = nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.MaxPool1d(2), nn.Flatten()
    model = quantized(
        nn.Sequential(*layers, nn.Linear(32, 9), nn.Linear(9, 9)), x, outputs=True, **options
    )
    as_if_trained(model)
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert ((run(path, x)[0] - model(x)).abs() < 1e-5).float().mean() > 0.8


def test_keyword_inputs_named_outputs_and_a_layer_called_twice(path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.spare = nn.Linear(8, 8), nn.Linear(2, 2)

        def forward(self, x, offset=None, gain=1):
            y = self.layer(self.layer(x).relu_() + offset) * gain
            return {"scores": y, "more": (y.argmax(1), None)}

    batch = {"gain": 2, "offset": torch.randn(8), "x": torch.randn(3, 8)}
    with pytest.warns(UserWarning, match="saw no data"):
        model = quantized(Twice(), batch)
    with pytest.warns(UserWarning, match="not called: 'spare'"):
        result = qdq.export_onnx(model, batch, path)
    assert list(result.optimized.tensors) == ["layer.input", "layer.input#2", "scores", "more_0"]


def test_dataclass_output_and_a_table_that_works_in_place(path):
    class InPlace(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            self[1](hidden)
            return Output(hidden, self[2](hidden))

    x = torch.randn(4, 8)
    model = quantized(InPlace(*perceptron(lambda: nn.SiLU(inplace=True))), x, tables=True)
    assert list(qdq.export_onnx(model, x, path).optimized.outputs) == ["other", "logits"]


class Returning(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.linear, self.outputs = nn.Linear(8, 8), outputs
        self.register_buffer("anchors", torch.randn(3))

    def forward(self, x, unused=None):
        return self.outputs(self, self.linear(x), x)


@pytest.mark.parametrize(
    ("outputs", "names"),
    [
        (lambda m, y, x: (y, x), ["output_0", "output_1"]),
        (lambda m, y, x: (x, y, y, x.detach()), [f"output_{i}" for i in range(4)]),
        (lambda m, y, x: {"y": y, "anchors": m.anchors}, ["y", "anchors"]),
        (lambda m, y, x: {"x": y, "input": x}, ["x_", "input"]),
        (lambda m, y, x: {"a_0": y, "a": [x + 1]}, ["a_0", "a_0_"]),
    ],
    ids=["input", "twice", "buffer", "name_of_an_input", "same_name"],
)
def test_outputs_that_are_not_new_or_share_a_name(outputs, names, path):
    x = torch.randn(4, 8)
    model = quantized(Returning(outputs), x)
    assert qdq.export_onnx(model, x, path).max_difference < 1e-5
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["x", *names]
    torch.testing.assert_close(run(path, x), tree_leaves(model(x)))


def test_input_that_is_not_used(path):
    batch = torch.randn(4, 8), torch.ones(2)
    model = quantized(Returning(lambda m, y, x: y), batch)
    assert qdq.export_onnx(model, batch, path).max_difference < 1e-5


@pytest.mark.parametrize("weight_dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("outputs", [False, True])
def test_grouped_transposed_convolutions_and_clipped_outputs(weight_dtype, outputs, path):
    x = torch.randn(2, 4, 5, 5) * 20
    layers = (
        nn.ConvTranspose2d(4, 4, 3, 2, groups=4),
        nn.ReLU6(),
        nn.ConvTranspose2d(4, 6, 2, groups=2),
    )
    model = nn.Sequential(*layers, nn.Hardtanh(-0.5, 0.25))
    model[0].weight.data[2:] /= 1000
    model = quantized(model, x, outputs=outputs)
    result = qdq.export_onnx(model, x, path, weight_dtype=weight_dtype, tolerance=1e-5)
    assert result.max_difference < 0.02


@pytest.mark.parametrize("layer", [nn.Linear(8, 8), nn.GELU()], ids=["layer", "table"])
def test_plain_exporter_points_to_export_onnx(layer):
    x = torch.randn(4, 8)
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"with torch_qdq\.export_onnx"):
        torch.onnx.export(quantized(layer, x, tables=True).eval(), (x,), verbose=False)


def test_divergence_is_named_and_the_old_file_stays(path, monkeypatch):
    def with_a_wrong_bias(layer, *floats):
        weight, bias = integers(layer, *floats)
        bias.codes.mul_(0 if layer.in_features == 16 else 1)
        return weight, bias

    integers = QuantizedLayer.integers
    monkeypatch.setattr(QuantizedLayer, "integers", with_a_wrong_bias)
    x = torch.randn(4, 8)
    model = quantized(perceptron().append(nn.Linear(4, 4)), x)
    path.write_text("old")
    with pytest.raises(RuntimeError, match=r"optimisation off.*first diverges.*'3\.input'"):
        qdq.export_onnx(model, x, path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(("offset", "is_tie"), [(1e-6, True), (0.4, False)])
def test_file_may_meet_a_tie_otherwise_than_its_tapped_twin(offset, is_tie, path, monkeypatch):
    def with_other_sums(file, feeds, optimized):
        shift = offset if file.name == path.name else 0
        return run_file(file, {name: each + shift for name, each in feeds.items()}, optimized)

    run_file, path = check._run_file, path.with_name("untapped.onnx")
    monkeypatch.setattr(check, "_run_file", with_other_sums)
    x = torch.arange(64.0).view(8, 8) % 4 + 0.25
    x[0, 0] = 0.5
    model = qdq.prepare(nn.Linear(8, 4))
    model.input_quantizer.set_grid(1, 0)
    if is_tie:
        assert qdq.export_onnx(model, x, path).max_difference > 0.01
    else:
        with pytest.raises(RuntimeError, match="first diverges from the simulation at 'output'"):
            qdq.export_onnx(model, x, path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": perceptron()}, ValueError, "model has no quantizers"),
        ({"model": qdq.prepare(perceptron())}, RuntimeError, "Call torch_qdq.calibrate"),
        ({"model": qdq.prepare(perceptron().double())}, TypeError, "model must be float32"),
        ({"example_args": "text"}, TypeError, "example_args must be a tensor"),
        ({"path": 3}, TypeError, "path must be a str or a path"),
        ({"path": "no/such/folder/model.onnx"}, ValueError, "in a folder that exists"),
        ({"path": "."}, ValueError, "path must name a file"),
        ({"weight_dtype": torch.int16}, TypeError, "weight_dtype must be"),
        ({"cpu": "avx"}, ValueError, "cpu must be 'any', 'vnni' or 'arm64'"),
        ({"example_args": {"y": torch.ones(8)}}, TypeError, "cannot take example_args"),
        ({"dynamic_shapes": 3}, ValueError, "dynamic_shapes must be a tuple or a dict"),
        ({"dynamic_shapes": ({5: "n"},)}, ValueError, "dynamic_shapes must map dimensions"),
        ({"tolerance": float("nan")}, ValueError, "tolerance must be"),
    ],
)
def test_errors(arguments, error, message, path):
    x = torch.randn(2, 8)
    with pytest.raises(error, match=message):
        qdq.export_onnx(
            **{"model": quantized(perceptron(), x), "example_args": x, "path": path} | arguments
        )
    assert not list(path.parent.iterdir())
