"""The report's figures, and the ways to show them."""

import dataclasses

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import (
    Forward,
    Output,
    assert_state_is,
    calibrate,
    perceptron,
    quantized,
    report,
    state_of,
)
from support import INF, assert_same_bits
from torch_qdq.nn import FakeQuantize, NumericVerify


@pytest.fixture
def x(device):
    return torch.randn(64, 8, device=device)


@torch.no_grad()
def kl(expected, actual):
    logs = (each.double().log_softmax(-1) for each in (actual, expected))
    return nn.functional.kl_div(*logs, log_target=True, reduction="batchmean").item()


def test_damage_is_that_of_each_layer_alone(x):
    model = perceptron().to(x.device)
    prepared = quantized(model, x, overrides={"2": 3})
    found = report(prepared, *x.split(50), metric="kl")
    assert [layer.name for layer in found.layers] == ["2", "0"]
    alone = quantized(model, x, overrides={"2": None})
    assert found.layers[1].damage == pytest.approx(kl(model(x), alone(x)), rel=1e-3)
    assert found.damage == pytest.approx(kl(model(x), prepared(x)), rel=1e-3)


def test_statistics_are_those_of_numeric_verify(x):
    model = quantized(perceptron().to(x.device), x / 2, weights=4)
    quantizer = model[0].input_quantizer
    scale, zero_point = quantizer.grid()
    error = qdq.numeric_verify(quantizer.quantize(x), x, scale, zero_point, debug_mode=True)
    steps = (x / scale).round() + zero_point
    expected = [
        error.mean(),
        error.std(correction=0),
        error.abs().max(),
        error.square().mean().sqrt() / scale,
        10 * (x.square().sum() / error.square().sum()).log10(),
        ((steps < 0) | (steps > 255)).float().mean(),
    ]
    (layer,) = report(model, *x.split(50), layers="0").layers
    found = dataclasses.astuple(layer.tensors["input"])
    assert found == pytest.approx([each.item() for each in expected], rel=1e-4)
    assert layer.tensors["weight"].rmse_over_scale == pytest.approx(0.28, abs=0.04)
    assert layer.tensors["weight"].clipped == 0


def test_what_a_relu_removes_is_not_clipping(x):
    model = quantized(perceptron().to(x.device), x, outputs=True)
    assert report(model, x, layers=["0"]).layers[0].tensors["output"].clipped == 0


def test_tables_and_lone_quantizers_are_layers(x):
    model = nn.Sequential(FakeQuantize(), perceptron(nn.GELU), NumericVerify(tolerance=0))
    found = report(quantized(model.to(x.device), x, tables=True), x)
    tensors = {layer.name: list(layer.tensors) for layer in found.layers}
    both = ["input", "weight"]
    assert tensors == {"0": ["input"], "1.0": both, "1.1": ["input", "output"], "1.2": both}


def test_every_output_counts_if_none_is_logits(x):
    model = quantized(perceptron().to(x.device), x)
    found = report(model, x, forward=lambda m, x: {"hidden": m[0](x), "pooled": (m(x),)})
    assert found.metric == "mse"
    assert all(layer.damage > 0 for layer in found.layers)


def test_metrics(x):
    model = quantized(perceptron().to(x.device), x)

    def largest(expected, actual):
        return (expected - actual).abs().max()

    assert report(model, x, metric=largest).metric == "largest"
    assert report(model, x, forward=lambda m, x: m(x)[:, :1]).metric == "mse"
    nested = report(model, x, forward=lambda m, x: Output(x.sum(), m(x)))
    assert nested.damage == report(model, x, metric="kl").damage

    def with_a_masked_class(model, x):
        return {"logits": nn.functional.pad(model(x), (0, 1), value=-INF)}

    masked = report(model, x, forward=with_a_masked_class)
    assert masked.damage == pytest.approx(nested.damage)


def test_model_that_samples_or_writes_to_its_input_is_compared_fairly(x):
    model = quantized(perceptron().to(x.device), x, weights=16, activations=16)
    assert (
        report(model, x, forward=lambda m, x: m(x.mul_(0.5)) + torch.randn_like(x[:, :4])).damage
        < 1e-8
    )


def test_model_is_left_as_it_was(x):
    model = quantized(perceptron().to(x.device), x)
    model[0].input_quantizer.enabled = False
    state, output = state_of(model), model(x)
    qdq.report(model, (batch for batch in [x, x]))
    with pytest.raises(ZeroDivisionError):
        report(model, x, metric=lambda *_: 1 / 0)
    assert_state_is(model, state)
    assert_same_bits(model(x), output)
    assert all(each.training and not each._forward_hooks for each in model.modules())


@pytest.mark.parametrize("outputs", [False, True])
def test_model_runs_twice_in_float_once_whole_and_once_for_each_layer(x, outputs):
    model, runs = quantized(perceptron().to(x.device), x, outputs=outputs), []
    report(model, x, forward=lambda m, x: runs.append(x) or m(x))
    assert len(runs) == 5


def test_compiled_model_keeps_its_names(x):
    model = calibrate(torch.compile(qdq.prepare(perceptron().to(x.device))), x)
    assert {layer.name for layer in report(model, x).layers} == {"0", "2"}


@pytest.fixture
def awkward_names():
    model = nn.Sequential()
    for name in "<b>$\\frac$\n", "plain", "<i>":
        model.add_module(name, nn.Linear(8, 8))
    x = torch.randn(9, 8)
    overrides = {"<i>": None, "plain": {"activations": None}}
    return report(quantized(model, x, weights=3, overrides=overrides), x)


def test_text_html_and_rows(awkward_names):
    lines = str(awkward_names).splitlines()
    assert len({len(line) for line in lines[3:7]}) == 1
    assert lines[7:] == ["", "Skipped:", "  <i>: left in float by request"]
    page = awkward_names._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page
    rows = {row["name"]: row for row in awkward_names.rows()}
    assert len({tuple(row) for row in rows.values()}) == 1
    assert rows["plain"]["input_sqnr"] is None
    assert rows["plain"]["weight_sqnr"] > 10


def test_plot(awkward_names, tmp_path):
    pytest.importorskip("matplotlib", reason="needs matplotlib")
    figure = awkward_names.plot()
    figure.savefig(tmp_path / "report.png")
    widths = [bar.get_width() for bar in figure.axes[0].patches]
    assert widths == [layer.damage for layer in awkward_names.layers]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": perceptron()}, ValueError, "model has no quantizers"),
        ({"model": qdq.prepare(perceptron())}, RuntimeError, "Call torch_qdq.calibrate"),
        ({"batches": iter([])}, ValueError, "batches is empty"),
        ({"layers": ["fc"]}, ValueError, "layers has 'fc', which matches no layer"),
        ({"layers": []}, ValueError, "layers is empty"),
        ({"layers": 3}, TypeError, "layers takes names or patterns"),
        ({"metric": "cosine"}, ValueError, "metric must be 'kl' or 'mse'"),
        ({"metric": torch.sub}, TypeError, "metric must return one number"),
        ({"forward": lambda model, x: None}, TypeError, "holds no floats to compare"),
    ],
)
def test_errors(arguments, error, message):
    x = torch.randn(2, 8)
    with pytest.raises(error, match=message):
        qdq.report(**{"model": quantized(perceptron(), x), "batches": [x]} | arguments)


def test_a_regressor_is_not_taken_for_a_classifier():
    model, x = nn.Linear(8, 3), torch.randn(256, 8) @ torch.randn(8, 8)
    model.bias.data = torch.tensor([1013.0, 5, 20])
    coarse = qdq.prepare(model, weights=2, activations=None)
    before = report(coarse, x)
    assert before.damage == pytest.approx((coarse(x) - model(x)).square().mean().item(), rel=1e-4)
    chosen = qdq.choose_precision(coarse, [x], max_damage=before.damage / 100, widths=(2, 8))
    assert chosen[""]["weights"].num_bits == 8
    assert report(qdq.refine(coarse, [x]), x).damage < before.damage


def test_an_output_beside_the_logits_counts():
    def detect(m, x):
        return {"logits": m.classes(x), "boxes": m.boxes(x), "last_hidden_state": m.other(x)}

    model = Forward(detect, **{name: nn.Linear(8, 4) for name in ("classes", "boxes", "other")})
    x = torch.randn(16, 8)
    found = report(quantized(model, x), x)
    assert {each.name for each in found.layers if each.damage > 0} == {"classes", "boxes"}
