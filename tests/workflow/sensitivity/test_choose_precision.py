"""`choose_precision`: its overrides meet the budget, and change nothing but the weights' widths."""

import itertools
import math
import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import (
    Forward,
    Residual,
    assert_state_is,
    perceptron,
    quantized,
    quantized_graph,
    report,
    state_of,
    with_random_statistics,
)
from torch_qdq import ActivationSpec, WeightSpec
from torch_qdq.nn import Table

both = pytest.mark.parametrize("prepared", [quantized, quantized_graph])


@pytest.fixture
def x(device):
    return torch.randn(64, 8, device=device)


def widths_of(overrides):
    specs = {name: (options or {}).get("weights") for name, options in overrides.items()}
    return {name: spec.num_bits for name, spec in specs.items() if spec}


def least_bytes(model, x, **options):
    with pytest.raises(ValueError, match="max_bytes is 0") as error:
        qdq.choose_precision(model, [x], max_bytes=0, **options)
    return int(re.search(r"at least (\d+) bytes", str(error.value))[1])


@pytest.mark.long
def test_digits_are_near_the_best_of_all_assignments():
    recipe = pytest.importorskip("digits_recipe", reason="needs scikit-learn")
    training, _ = recipe.load()
    model, x = recipe.train(recipe.network(), training, 8, 1e-2), training.images[:256]
    counts = {name: model.get_submodule(name).weight.numel() for name in ("0", "2", "5")}

    def outcome(overrides):
        size = sum(counts[name] * width // 8 for name, width in widths_of(overrides).items())
        return size, report(
            quantized(model, x, overrides=overrides), x, layers="0", metric="kl"
        ).damage

    everything = [
        outcome({name: {"weights": spec} for name, spec in zip(counts, specs, strict=True)})
        for specs in itertools.product(map(WeightSpec, (2, 4, 8)), repeat=3)
    ]
    start, options = quantized(model, x), {"widths": (2, 4, 8), "packing": "dense", "metric": "kl"}
    for budget in 4000, 5500, 8000:
        best = min(damage for size, damage in everything if size <= budget)
        overrides = qdq.choose_precision(start, [x], max_bytes=budget, **options)
        size, damage = outcome(overrides)
        print(f"{budget}: {widths_of(overrides)}, {size} bytes, {damage:.2e}, best {best:.2e}")
        assert size <= budget
        assert damage <= 1.1 * best
        limit = 1.1 * best
        size, damage = outcome(qdq.choose_precision(start, [x], max_damage=limit, **options))
        assert damage <= limit
        assert size == min(size for size, damage in everything if damage <= limit)


@both
def test_least_damage_in_the_error_is_real_and_can_be_had(prepared, x):
    model = perceptron().to(x.device)
    start, batches = prepared(model, x, weights=3, learn_ranges=True), x.split(50)
    with pytest.raises(ValueError, match=r"max_damage is 0, .* widths \[4, 8\]") as error:
        qdq.choose_precision(start, batches, max_damage=0)
    least = float(re.search(r"is (\S+), at \d+ bytes", str(error.value))[1])
    overrides = qdq.choose_precision(start, iter(batches), max_damage=least)
    assert type(overrides) is dict
    assert report(prepared(model, x, overrides=overrides), *batches).damage == least


def test_bits_go_to_the_layer_that_needs_them(x):
    layers = {name: nn.Linear(8, 8) for name in ("quiet", "loud")}
    model = Forward(lambda self, x: self.quiet(x) + 10 * self.loud(x), **layers).to(x.device)
    start = quantized(model, x, activations=None)

    def chosen(**budget):
        return widths_of(qdq.choose_precision(start, [x], metric="mse", **budget))

    assert chosen(max_bytes=95) == chosen(max_damage=math.inf) == {"quiet": 4, "loud": 4}
    assert chosen(max_bytes=96) == chosen(max_damage=0.01) == {"quiet": 4, "loud": 8}
    assert chosen(max_bytes=128, max_damage=0.01) == {"quiet": 8, "loud": 8}
    with pytest.raises(ValueError, match=r"max_damage is 0.01, .* max_bytes=95 is .* at 64 bytes"):
        chosen(max_bytes=95, max_damage=0.01)


def assert_prepared_alike(prepared, model, x, **options):
    """All weights must be at 4 bits already."""
    start = prepared(model, x, **options)
    options["overrides"] = qdq.choose_precision(start, [x], max_damage=math.inf, widths=[4])
    again = prepared(model, x, **options)
    assert repr(again) == repr(start)
    assert_state_is(again, state_of(start))
    assert again(x).equal(start(x))


@both
@pytest.mark.parametrize(
    "options",
    [
        {"weights": WeightSpec(4, block_size=4), "activations": None},
        {"weights": WeightSpec(4, per_channel=False), "learn_ranges": True},
        {"weights": WeightSpec(4, symmetric=False)},
        {"activations": ActivationSpec(per_token=True), "overrides": {"branch": None}},
        {"overrides": {"*": {"activations": ActivationSpec(6, dynamic=True)}}},
        {"overrides": {"head": {"weights": None}, "stem": {"learn_ranges": True}}},
        {"overrides": {"stem": {"activations": ActivationSpec(symmetric=True), "outputs": True}}},
        {"target": "litert", "overrides": {"branch": {"activations": 16}}},
    ],
)
def test_other_settings_and_earlier_overrides_are_kept(prepared, options):
    model, images = with_random_statistics(Residual()), torch.randn(4, 3, 6, 6)
    assert_prepared_alike(prepared, model, images, **{"weights": 4} | options)


@pytest.mark.parametrize("change", [None, 16, {"activations": ActivationSpec(dynamic=True)}])
def test_settings_of_an_op_without_a_weight_are_kept(change):
    model, images = with_random_statistics(Residual()), torch.randn(4, 3, 6, 6)
    assert_prepared_alike(quantized_graph, model, images, weights=4, overrides={"add": change})


def test_tables_and_embeddings_are_kept():
    layers = nn.Embedding(9, 8), nn.GELU(), nn.Tanh(), Table(torch.sin), nn.Linear(8, 4)
    model, tokens = nn.Sequential(*layers), torch.arange(9)
    options = {"weights": 4, "tables": True, "embeddings": True}
    for overrides in {"1": 16, "2": None}, {"0": None}:
        assert_prepared_alike(quantized, model, tokens, overrides=overrides, **options)


@both
def test_names_are_no_patterns(prepared):
    names = "a*", "ab", "[a]b", "a?"
    model = nn.Sequential(OrderedDict((name, nn.Linear(8, 8)) for name in names))
    overrides = {"a[*]": {"activations": 5}, "[[]a]b": {"activations": 6}, "a[?]": None}
    assert_prepared_alike(prepared, model, torch.randn(4, 8), weights=4, overrides=overrides)


@pytest.mark.parametrize("left_in_float", [{"inner": None}, {"outer": None, "inner": 4}])
def test_a_layer_within_a_layer_keeps_its_own_settings(left_in_float):
    inner, outer = nn.Linear(8, 8), nn.Linear(8, 8)
    outer.held = inner
    model = Forward(lambda self, x: self.outer(self.inner(x)), inner=inner, outer=outer)
    assert_prepared_alike(quantized, model, torch.randn(4, 8), weights=4, overrides=left_in_float)


@both
def test_a_model_that_is_one_layer(prepared):
    assert_prepared_alike(prepared, nn.Linear(8, 4), torch.randn(4, 8), weights=4)


@both
def test_tied_weights_count_once_and_get_one_width(prepared):
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8), nn.Linear(8, 16))
    model[2].weight, tokens = model[0].weight, torch.arange(16)
    options = {"embeddings": True} if prepared is quantized else {}
    start = prepared(model, tokens, **options)
    assert least_bytes(start, tokens) == (128 + 64) // 2
    widths = widths_of(qdq.choose_precision(start, [tokens], max_bytes=160))
    assert widths["0"] == widths["2"] != widths["1"]
    blocks = {"2": {"weights": WeightSpec(block_size=4)}}
    assert least_bytes(prepared(model, tokens, overrides=blocks, **options), tokens) == 160


@both
def test_a_layer_that_runs_twice_counts_once(prepared):
    block = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
    model, x = nn.Sequential(block, block, nn.Conv1d(4, 4, 1)).eval(), torch.randn(2, 4, 5)
    assert least_bytes(prepared(model, x), x) == 16
    assert_prepared_alike(prepared, model, x, weights=4)


@pytest.mark.long
def test_bytes_are_those_of_the_exported_codes(tmp_path):
    onnx = pytest.importorskip("onnx")
    model, x, path = perceptron(), torch.randn(4, 8), tmp_path / "model.onnx"
    start = quantized(model, x)
    for width in 2, 4, 6:
        overrides = qdq.choose_precision(start, [x], max_damage=math.inf, widths=[width])
        qdq.export_onnx(quantized(model, x, overrides=overrides), x, path, verify=False)
        codes = [each for each in onnx.load(path).graph.initializer if len(each.dims) > 1]
        assert least_bytes(start, x, widths=[width]) == sum(len(each.raw_data) for each in codes)
        assert least_bytes(start, x, widths=[width], packing="dense") == 192 * width // 8


def test_a_layer_that_saw_no_data_keeps_its_width():
    layers = {name: nn.Linear(8, 8) for name in ("used", "unused")}
    start = qdq.prepare(
        Forward(lambda self, x: self.used(x), **layers), weights=6, activations=None
    )
    with pytest.warns(UserWarning, match="keep their widths: 'unused'"):
        overrides = qdq.choose_precision(start, [torch.randn(4, 8)], max_bytes=96)
    assert widths_of(overrides) == {"used": 4, "unused": 6}


def test_padding_and_labels_do_not_count():
    model, x = perceptron(), torch.randn(2, 5, 8)
    x[1, 3:] = 1000
    start = qdq.prepare(model, activations=None)
    options = {"forward": lambda model, batch: model(batch[0]), "metric": "mse", "max_damage": 1e-4}
    qdq.choose_precision(start, [(x, "label")], mask=lambda batch: batch[0][..., 0] < 9, **options)
    with pytest.raises(ValueError, match="least damage"):
        qdq.choose_precision(start, [(x, "label")], **options)


@both
@pytest.mark.parametrize("failing_run", [None, 0, 3, 5])
def test_model_is_left_as_it_was(prepared, failing_run, x):
    model = prepared(perceptron().to(x.device), x, weights=5, learn_ranges=True).train()
    for parameter in model.parameters():
        parameter.data += 0.01
    state, text, output, runs = state_of(model), repr(model), model(x), itertools.count()
    parameters = [*map(id, model.parameters())]

    def forward(model, batch):
        if next(runs) == failing_run:
            raise KeyboardInterrupt
        return model(batch)

    if failing_run is None:
        qdq.choose_precision(model, [x], max_bytes=170, forward=forward)
    else:
        with pytest.raises(KeyboardInterrupt):
            qdq.choose_precision(model, [x], max_bytes=170, forward=forward)
    assert_state_is(model, state)
    assert (repr(model), [*map(id, model.parameters())]) == (text, parameters)
    assert model.training
    assert model(x).equal(output)


def test_progress(x, capsys):
    model = quantized(perceptron().to(x.device), x)
    qdq.choose_precision(model, [x], max_bytes=170)
    assert capsys.readouterr().err == ""
    qdq.choose_precision(model, [x], max_bytes=170, progress=True)
    assert "Sensitivities, batch 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_bytes": None}, ValueError, "pass max_damage, max_bytes or both"),
        ({"max_bytes": "1 MB"}, TypeError, "max_bytes must be a number"),
        ({"max_bytes": True}, TypeError, "max_bytes must be a number"),
        ({"max_bytes": 50, "widths": [2]}, ValueError, "at least 96 bytes.*packing='dense'"),
        ({"max_damage": math.nan}, ValueError, "max_damage must be a number"),
        ({"widths": 4}, TypeError, "widths must hold bit widths"),
        ({"widths": []}, ValueError, "widths is empty"),
        ({"widths": [1, 8]}, ValueError, r"widths must be in 2\.\.16, but got 1"),
        ({"packing": "tight"}, ValueError, "packing must be 'exported' or 'dense'"),
        ({"metric": "l1"}, ValueError, "metric must be"),
        ({"metric": lambda a, b: math.nan}, ValueError, "damage is not finite"),
        ({"forward": 1}, TypeError, "forward must be callable"),
        ({"forward": lambda model, batch: batch}, ValueError, "reach no quantized weight"),
        ({"batches": iter([])}, ValueError, "batches is empty"),
        ({"batches": torch.ones(4, 8)}, TypeError, r"pass \[batch\]"),
        ({"model": perceptron()}, ValueError, "model has no quantizers"),
        ({"model": qdq.prepare(perceptron(), weights=None)}, ValueError, "no quantized weights"),
        ({"model": qdq.prepare(perceptron())}, RuntimeError, "Call torch_qdq.calibrate"),
    ],
)
def test_errors(options, error, message):
    x = torch.randn(4, 8)
    defaults = {"model": quantized(perceptron(), x), "batches": [x], "max_bytes": 1000}
    with pytest.raises(error, match=message):
        qdq.choose_precision(**defaults | options)
