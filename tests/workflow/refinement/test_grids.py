"""The search for scales, the choices made on held-out data, and grids other than integers."""

import copy

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import assert_state_is, state_of
from refinable import correlated, error_of, refinements
from torch_qdq.algorithms.refinement import gptq, smoothing
from torch_qdq.nn.layer_types import qualified_name, register_transposed_linear

COARSE = {
    "blocks": qdq.WeightSpec(4, block_size=24, full_range=True),
    "channels": qdq.WeightSpec(3),
    "tensor": qdq.WeightSpec(4, per_channel=False),
    "asymmetric": qdq.WeightSpec(4, block_size=32, symmetric=False),
    **{each: each for each in ("q4_0", "iq4_nl", "mxfp4", "nvfp4", "e2m1")},
}
FINE = {each: each for each in ("q8_0", "e4m3", "e5m2", "mxfp8_e4m3", "mxfp6_e2m3")}


class OutputsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(64, 48))

    def forward(self, x):
        return x @ self.weight


register_transposed_linear(qualified_name(OutputsLast))
LAYERS = {
    "outputs_last": (OutputsLast, (256, 64)),
    "linear": (lambda: nn.Linear(64, 48), (256, 64)),
    "convolution": (lambda: nn.Conv1d(40, 16, 3), (64, 40, 12)),
}


def uneven(*shape):
    sizes = torch.logspace(-1, 1, shape[1]).view(-1, *[1] * (len(shape) - 2))
    return correlated(*shape) * sizes


def refined(kind, weights, method):
    """The float layer, the prepared one, that with the method, and data that neither has seen."""
    make, shape = LAYERS[kind]
    layer = make()
    nn.init.normal_(layer.weight, std=0.1)
    plain = qdq.prepare(layer, weights=weights, activations=None)
    better = qdq.refine(copy.deepcopy(plain), [uneven(*shape) for _ in range(8)], methods=method)
    return layer, plain, better, uneven(*shape)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", [each for each in COARSE if each != "mxfp4"])
def test_search_lowers_the_error(name, kind):
    """With powers of two for scales, MXFP4 gains too little for the judge to be sure."""
    layer, plain, better, x = refined(kind, COARSE[name], "scale_search")
    assert refinements(better) == {"gains"}
    assert error_of(better, layer, x) < 0.98 * error_of(plain, layer, x)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", [*COARSE, *FINE])
@torch.no_grad()
def test_gptq_lowers_the_error_and_its_codes_are_stored(name, kind):
    weights = (COARSE | FINE)[name]
    layer, plain, better, x = refined(kind, weights, ["scale_search", "gptq"][name in FINE :])
    assert "offsets" in refinements(better)
    assert error_of(better, layer, x) < 0.85 * error_of(plain, layer, x)
    weight, (stored, _) = better.simulated_parameters()[0], better.integer_parameters()
    assert stored.dequantize().equal(weight)
    assert qdq.convert(better).packed_weight.dequantize().equal(weight)
    assert qdq.report(better, [x]).damage < qdq.report(plain, [x]).damage
    plain.load_state_dict(better.state_dict())
    assert plain(x).equal(better(x))
    with torch.enable_grad():
        assert better.simulated_parameters()[0].equal(weight)


@pytest.mark.parametrize("format", ["q4_0", "mxfp4", "nvfp4"])
def test_searched_scales_are_ones_that_the_format_holds(format):
    _, plain, better, _ = refined("linear", format, "scale_search")
    stored, _ = better.integer_parameters()
    assert not stored.scale.equal(plain.integer_parameters()[0].scale)
    own = stored.scale / (stored.tensor_scale or 1)
    dtypes = {"q4_0": torch.half, "mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
    torch.testing.assert_close(own.to(dtypes[format]).float(), own, rtol=2e-7, atol=0)


def test_search_protects_the_inputs_that_are_loud():
    layer, x = nn.Linear(32, 64, bias=False), torch.randn(512, 32)
    x[:, 5] *= 100
    plain = qdq.prepare(layer, weights="q4_0", activations=None)
    better = qdq.refine(copy.deepcopy(plain), x.split(64), methods="scale_search")
    errors = [(m.simulated_parameters()[0] - layer.weight)[:, 5].norm() for m in (plain, better)]
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize("weights", ["q4_0", "e2m1", COARSE["blocks"]], ids=str)
def test_zeros_stay_zero(weights):
    layer = nn.Linear(64, 48)
    is_pruned = torch.rand(48, 64) < 0.5
    is_pruned[0] = True
    layer.weight.data[is_pruned] = 0
    model = qdq.prepare(layer, weights=weights, activations=None)
    qdq.refine(model, uneven(1024, 64).split(128))
    assert {"gains", "offsets"} <= refinements(model)
    assert not model.simulated_parameters()[0][is_pruned].any()


def test_gptq_drops_scales_that_clip_what_it_cannot_make_up_for():
    layer, mixing = nn.Linear(64, 64), torch.randn(4, 63)
    # The first input is like no other, and has the greatest weights.
    x = torch.cat([0.2 * torch.randn(2048, 1), torch.randn(2048, 4) @ mixing], 1)
    layer.weight.data[:, 0] = 0.4
    models = [qdq.prepare(layer, weights=4, activations=None) for _ in range(2)]
    qdq.refine(models[0], x.split(256), methods="scale_search")
    assert refinements(models[0]) == {"gains"}
    first, second = (qdq.refine(each, x.split(256), methods="gptq") for each in models)
    assert refinements(first) == {"offsets"}
    assert first(x).equal(second(x))


def test_other_float_weights_drop_the_scales():
    _, plain, better, _ = refined("linear", "iq4_nl", "scale_search")
    better.load_state_dict(nn.Linear(64, 48).state_dict())
    assert not refinements(better)
    assert better.state_dict().keys() == plain.state_dict().keys()


def test_state_of_another_format_or_with_bad_gains_is_refused():
    layer, plain, better, _ = refined("linear", "q4_0", "scale_search")
    for weights in "iq4_nl", qdq.WeightSpec(4, block_size=32, full_range=True):
        with pytest.raises(RuntimeError, match="Prepare it with the same specs"):
            qdq.prepare(layer, weights=weights, activations=None).load_state_dict(state_of(better))
    before, state = state_of(plain), state_of(better)
    state["refinement.gains"][0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="gains must be finite"):
        plain.load_state_dict(state)
    assert_state_is(plain, before)
    del state["refinement.gains"]
    with pytest.raises(RuntimeError, match=r"Missing key.*refinement\.gains"):
        plain.load_state_dict(state)


def test_damping_follows_the_held_out_data(monkeypatch):
    chosen, choose = [], gptq._damping_for
    monkeypatch.setattr(gptq, "_damping_for", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    mixing = torch.randn(8, 128)
    plenty = torch.randn(4096, 8) @ mixing + 0.1 * torch.randn(4096, 128)
    # With so few samples, most of the correlations that they show are chance.
    for x in plenty, torch.randn(96, 128):
        model = qdq.prepare(nn.Linear(128, 64), weights=4, activations=None)
        qdq.refine(model, x.chunk(8), methods="gptq")
    assert (chosen[1], chosen[3]) == (min(gptq._DAMPINGS), max(gptq._DAMPINGS))


@pytest.mark.parametrize("powers", [(0.05, 0.5), (0.5, 0.05), (0.5, 1.5)])
def test_strength_follows_the_held_out_data(powers, monkeypatch):
    layer, x = nn.Linear(64, 64), torch.randn(1024, 64)
    x[:, ::16] *= 64

    def factors_with(*powers):
        monkeypatch.setattr(smoothing, "_VARIANTS", [(None, each) for each in powers])
        model = qdq.prepare(layer, weights="q4_0", activations=None)
        return qdq.refine(model, x.split(128), methods="smoothquant").input_factors

    assert factors_with(0.5).min() == 1 / 8
    assert factors_with(*powers).equal(factors_with(0.5))


@pytest.mark.parametrize("prepare", [qdq.prepare, qdq.prepare_graph])
@pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
def test_small_float_activations_are_no_obstacle(format, prepare):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
    batches, x = uneven(1024, 64).split(128), uneven(128, 64)
    example = [x] * (prepare is qdq.prepare_graph)
    quantized = qdq.calibrate(prepare(model, *example, weights=format, activations=format), batches)
    before = error_of(quantized, model, x)
    assert error_of(qdq.refine(quantized, batches), model, x) < 0.9 * before
