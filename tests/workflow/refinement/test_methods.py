"""Each method of `refine` does what its paper says."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from models import Forward, report, switched_off, with_random_statistics
from refinable import KINDS, LanguageModel, correlated, lopsided, prepared, refinements, tokens
from torch_qdq.algorithms.refinement import gptq

each_kind = pytest.mark.parametrize("kind", KINDS)


def gain_of(method, model, batch, other=None):
    other = batch if other is None else other
    before = qdq.report(model, [other], metric="mse").damage
    qdq.refine(model, [batch], methods=method, metric="mse")
    return before / qdq.report(model, [other], metric="mse").damage


def plain_gptq(weight, steps, x, most):
    """Optimal brain quantization, with the inverse worked out anew for each column."""
    weight, hessian = weight.double().clone(), x.double().T @ x.double()
    hessian += torch.diag(0.08 * len(x) * x.double().var(0, correction=0))
    hessian += torch.diag(0.001 * hessian.diag())
    order = hessian.diag().argsort(descending=True).tolist()
    codes = torch.empty_like(weight)
    for index, column in enumerate(order):
        rest = order[index:]
        row = hessian[rest][:, rest].inverse()[0]
        codes[:, column] = (weight[:, column] / steps[:, column]).round().clamp(-most, most)
        error = weight[:, column] - codes[:, column] * steps[:, column]
        weight[:, rest] -= error[:, None] * row / row[0]
    return codes


@pytest.mark.parametrize("spec", [qdq.WeightSpec(3), qdq.WeightSpec(3, block_size=32)])
def test_gptq_gives_the_codes_of_its_definition(spec, monkeypatch):
    monkeypatch.setattr(gptq, "_STRIP", 64)
    layer, x = nn.Linear(150, 6), correlated(400, 150) * torch.rand(150)
    model = qdq.prepare(layer, weights=spec, activations=None)
    before, steps = model.integer_parameters()[0], model.weight_quantizer.step_sizes(layer.weight)
    after = qdq.refine(model, x.split(100), methods="gptq").integer_parameters()[0]
    assert after.scale.equal(before.scale)
    assert after.codes.equal(plain_gptq(layer.weight, steps.expand(6, 150), x, 3).char())
    assert after.dequantize().equal(model.simulated_parameters()[0])


@each_kind
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2), (32, 4, 20)),
        (lambda: nn.Conv2d(6, 8, (3, 2), 2, (1, 0), groups=2), (32, 6, 9, 9)),
        (lambda: nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="reflect"), (32, 4, 8, 8)),
        (lambda: nn.Conv3d(2, 4, 2, bias=False), (32, 2, 4, 5, 6)),
        (lambda: nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)), (32, 4, 8, 8)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_gptq_on_convolutions(layer, shape, kind):
    model, x = with_random_statistics(layer()), correlated(*shape)
    quantized = prepared(kind, model, x, weights=4, activations=None)
    assert gain_of("gptq", quantized, x, correlated(*shape)) > 1.3


@each_kind
@pytest.mark.long
def test_a_weight_with_its_outputs_last(kind):
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    layer, x = transformers.pytorch_utils.Conv1D(16, 16), correlated(256, 16)
    x[:, 2] *= 100
    layer.weight.data[2] /= 50
    model = prepared(kind, layer, x, weights=qdq.WeightSpec(6, block_size=8))
    assert gain_of(None, model, x) > 10
    assert {"input_factors", "offsets"} <= refinements(model)


def test_gptq_with_inputs_that_are_dead_or_few():
    x = correlated(3, 40).repeat(4, 1)
    x[:, :5] = 0
    model = prepared("prepare", nn.Linear(40, 8), x, weights=3, activations=None)
    assert gain_of("gptq", model, x) > 10
    assert not model.refinement.offsets[:, :5].any()


@each_kind
@pytest.mark.parametrize("activations", [8, None])
def test_bias_correction_leaves_no_mean_error(activations, kind, tmp_path):
    layer, x = nn.Conv2d(4, 6, 3, padding=1, groups=2), torch.randn(64, 4, 6, 6) + 2
    model = prepared(kind, layer, x, weights=3, activations=activations)
    assert (model(x) - layer(x)).mean((0, 2, 3)).abs().max() > 0.1
    qdq.refine(model, [x], methods="bias_correction")
    results = [model(x), *([qdq.convert(model)(x)] if kind == "prepare_graph" else [])]
    assert max((each - layer(x)).mean((0, 2, 3)).abs().max() for each in results) < 2e-3


@pytest.mark.long
def test_a_corrected_float_bias_is_exported(tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    x = torch.randn(64, 8) + 2
    model = qdq.refine(prepared("prepare", nn.Linear(8, 4), x, weights=3, activations=None), [x])
    assert "bias_shift" in refinements(model)
    assert qdq.export_onnx(model, x, tmp_path / "model.onnx").max_difference < 1e-5


@each_kind
@pytest.mark.parametrize("activations", [8, qdq.ActivationSpec(per_token=True)])
def test_smoothing_gives_readers_of_one_tensor_the_same_factors(activations, kind):
    batch = tokens(32)
    model = prepared(kind, LanguageModel().eval(), batch, activations=activations)
    assert gain_of("smoothquant", model, batch, tokens(32)) > 3
    factors = {k.split(".")[0]: v for k, v in model.state_dict().items() if "column_factors" in k}
    assert factors["gate"].equal(factors["up"])
    assert factors["gate"].argmax() == 3
    assert not factors["head"].log2().frac().any()


@pytest.mark.long
def test_smoothing_of_float_inputs_protects_narrow_weights(tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    original, batch = LanguageModel().eval(), tokens(32)
    model = prepared("prepare", original, batch, weights=4, activations=None)
    assert gain_of("smoothquant", model, batch, tokens(32)) > 1.5
    assert refinements(model) == {"input_factors", "column_factors"}
    assert qdq.export_onnx(model, batch, tmp_path / "model.onnx").max_difference < 1e-4
    assert switched_off(model)(batch).equal(original(batch))


def test_smoothing_leaves_a_tensor_that_other_kernels_read():
    def forward(m, x):
        return m.first(x) + x, m.second(m.third(x))

    layers = {name: nn.Linear(8, 8) for name in ("first", "second", "third")}
    x = torch.randn(64, 8) * torch.tensor([50] + [1] * 7)
    model = prepared("prepare_graph", Forward(forward, **layers), x)
    with pytest.warns(UserWarning, match="suit no layer: smoothquant"):
        qdq.refine(model, [x], methods="smoothquant")


def test_smoothing_leaves_convolutions():
    x = torch.randn(4, 3, 5, 5)
    with pytest.warns(UserWarning, match="suit no layer: smoothquant"):
        qdq.refine(prepared("prepare", nn.Conv2d(3, 4, 1), x), [x], methods="smoothquant")


@each_kind
def test_equalization(kind):
    def chain(m, x):
        return m.third(F.max_pool2d(m.second(F.pad(m.first(x).relu_(), (1, 1))).relu(), 2))

    model, x = lopsided(chain), torch.randn(16, 3, 10, 10)
    quantized = prepared(kind, model, x, weights=qdq.WeightSpec(per_channel=False))
    assert gain_of("equalization", quantized, x, torch.randn(16, 3, 10, 10)) > 30
    torch.testing.assert_close(switched_off(copy.deepcopy(quantized))(x), model(x))


@each_kind
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.second(F.relu6(m.first(x))),
        lambda m, x: m.second(F.pad(m.first(x), (1, 1), value=1.0)),
        lambda m, x: m.second(m.first(x).flip(1)),
        lambda m, x: (m.second(y := m.first(x).relu()), y),
        lambda m, x: (m.second(y := m.first(x).relu()), y.mean()),
        lambda m, x: (m.second(y := m.first(x).relu()), m.third(y)),
    ],
)
@pytest.mark.filterwarnings("ignore:These layers saw no data")
def test_equalization_stops_at_what_a_factor_would_change(function, kind):
    x = torch.randn(4, 3, 8, 8)
    model = prepared(kind, lopsided(function), x, weights=qdq.WeightSpec(per_channel=False))
    with pytest.warns(UserWarning, match="suit no layer: equalization"):
        qdq.refine(model, [x], methods="equalization")
    assert report(model, x).damage > 0
