"""Balancing and the range search, and the ranges that `calibrate` ends where a function is flat."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from models import Forward, calibrate, quantized_graph, switched_off
from networks import NETWORKS
from refinable import uneven_block


def error(quantized, model, x):
    return (quantized(x) - model(x)).square().mean().item()


def ends(quantizer):
    codes = torch.tensor([quantizer.quant_min, quantizer.quant_max])
    return ((codes - quantizer.zero_point) * quantizer.scale).tolist()


def scaled_everywhere(quantized):
    """With other factors for each group, as large as any that `refine` finds."""
    for group in quantized.channel_groups:
        factors = torch.rand(len(group.writers[0].refinement.row_factors)) * 30 + 0.1
        for place in group.writers:
            place.refinement.scale(row_factors=factors)
        for place in group.readers:
            place.refinement.scale(column_factors=1 / factors)
    return switched_off(quantized)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "count"), [("resnet18", 5), ("mobilenet_v3", 10), ("efficientnet", 8), ("audio", 2)]
)
def test_factors_change_nothing_in_float(name, count):
    model, shape = NETWORKS[name]()
    x = torch.randn(4, *shape)
    quantized = scaled_everywhere(qdq.prepare_graph(model, x, target="litert"))
    assert len(quantized.channel_groups) == count
    torch.testing.assert_close(quantized(x), model(x), atol=1e-4, rtol=1e-4)
    for module in model.train().modules():
        module.training &= not hasattr(module, "running_mean")
    outputs = []
    for each in quantized.train(), model:
        torch.manual_seed(0)
        outputs.append(each(x))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "between",
    [
        lambda m, y: F.relu6(y),
        lambda m, y: y.relu() + 1,
        lambda m, y: y * y.relu(),
        lambda m, y: y.flip(1),
        lambda m, y: y.transpose(1, 2),
        lambda m, y: y.mean(1, keepdim=True).expand_as(y),
        lambda m, y: y.reshape(-1, 2, 8).flip(1).reshape(y.shape),
        lambda m, y: F.pad(y, (1, 0), value=1.0),
        lambda m, y: F.max_pool2d(y, 3, 1, 1),
        lambda m, y: y + m.one(y),
        lambda m, y: F.silu(y) if not m.training else F.silu(y) + y.tanh(),
    ],
)
def test_no_factor_passes_what_it_would_change(between):
    layers = {"first": nn.Conv1d(4, 4, 1), "second": nn.Conv1d(4, 4, 1), "one": nn.Conv1d(4, 1, 1)}
    model = Forward(lambda m, x: m.second(between(m, m.first(x))), **layers).eval()
    assert qdq.prepare_graph(model, torch.randn(3, 4, 4)).channel_groups == []


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_balancing_helps_and_is_stored(activation):
    model, x = uneven_block(activation), torch.randn(64, 4, 6, 6)
    quantized = quantized_graph(model, x[:32])
    fresh, before = copy.deepcopy(quantized), error(quantized, model, x[32:])
    after = error(qdq.refine(quantized, x[:32].split(8), methods="balancing"), model, x[32:])
    assert after < before / 20
    state = quantized.state_dict()
    fresh.load_state_dict({k: v for k, v in state.items() if k.startswith("0.")}, strict=False)
    with pytest.raises(RuntimeError, match="Only a part of what refine found"):
        fresh(x)
    fresh.load_state_dict(state)
    for other in fresh, pickle.loads(pickle.dumps(quantized)), copy.deepcopy(quantized):
        assert other(x).equal(quantized(x))
    for again in qdq.refine, qdq.calibrate:
        assert error(again(quantized, x[:32].split(8)), model, x[32:]) < 2 * after


@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU])
def test_a_tensor_gets_factors_only_where_they_pay(activation):
    blocks = {name: uneven_block(activation) for name in ("loud", "faint")}
    model, x = (
        Forward(lambda m, x: (m.loud(x), m.faint(x) * 0.001), **blocks),
        torch.randn(32, 4, 6, 6),
    )
    quantized = qdq.refine(quantized_graph(model, x), x.split(8), methods="balancing")
    assert "row_factors" in quantized.loud[0].conv2d.refinement.parts()
    assert not quantized.faint[0].conv2d.refinement.parts()


def test_the_range_search_clips_only_what_the_outputs_hardly_feel():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
    x = torch.randn(512, 8) * torch.tensor([30] + [1] * 7)
    felt = qdq.refine(quantized_graph(model, x), x.split(64), methods="range_search")
    assert ends(felt[0].linear.input_quantizer)[1] >= 0.9 * x.max()
    model[0].weight[:, 0] = 0
    quantized = quantized_graph(model, x)
    before = error(quantized, model, x)
    qdq.refine(quantized, x.split(64), methods="range_search")
    assert ends(quantized[0].linear.input_quantizer)[1] < 10
    assert error(quantized, model, x) < before / 20


def test_batches_that_are_quiet_in_most_channels_narrow_nothing():
    model, loud = nn.Linear(8, 8).requires_grad_(False), torch.randn(512, 8) * 30
    model.weight[:, 0] = 0
    quantized, quiet = quantized_graph(model, loud), loud / torch.tensor([1] + [30] * 7)
    qdq.refine(quantized, quiet.split(64), methods="range_search")
    assert ends(quantized.linear.input_quantizer)[1] > 0.99 * loud.max()


def test_rare_large_outputs_and_ranges_that_were_set_are_kept():
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1)), torch.randn(8, 2, 20000)
    quantized = quantized_graph(model, x, activations=4)
    first, last = quantized[0].conv1d, quantized[1].conv1d.output_quantizer
    first.input_quantizer.set_range(-5, 5)
    before = [ends(each) for each in (first.input_quantizer, first.output_quantizer, last)]
    qdq.refine(quantized, x.split(2), methods="range_search")
    assert ends(first.output_quantizer)[1] < 0.9 * before[1][1]
    assert [ends(first.input_quantizer), ends(last)] == before[::2]


def test_the_bias_undoes_the_error_of_inputs_that_all_round_one_way():
    model, x = nn.Linear(16, 4), torch.full((256, 16), 0.4 / 255)
    x[::32] = 1
    quantized = quantized_graph(model, x, weights=16)
    before = error(quantized, model, x)
    assert (
        error(qdq.refine(quantized, x.split(32), methods="bias_correction"), model, x) < before / 5
    )


def test_a_model_with_no_gradients_gets_the_other_methods():
    model = nn.Sequential(uneven_block(nn.ReLU), Forward(lambda m, y: y.detach()))
    x = torch.randn(32, 4, 6, 6)
    with pytest.warns(UserWarning, match="suit no layer: balancing, range_search$"):
        qdq.refine(quantized_graph(model, x), [x], methods=["balancing", "range_search", "gptq"])


@pytest.mark.parametrize(
    ("function", "bits", "low", "high"),
    [
        (F.hardswish, 8, -3, 20),
        (F.hardsigmoid, 8, -3, 3),
        (torch.sigmoid, 8, -7, 7),
        (torch.sigmoid, 16, -12.5, 12.5),
        (F.silu, 8, -7.2, 20),
        (torch.sin, 8, -20, 20),
    ],
)
def test_calibration_ends_a_range_where_its_function_is_flat(function, bits, low, high):
    x = torch.linspace(-20, 20, 999)
    quantized = quantized_graph(Forward(lambda m, x: function(x)), x, activations=bits)
    (place,) = quantized.children()
    assert ends(place.input_quantizer) == pytest.approx([low, high], rel=0.06)


@pytest.mark.parametrize("outlier", [300, -300])
@pytest.mark.parametrize("method", ["percentile", "minmax"])
def test_an_outlier_does_not_make_a_function_look_flat(method, outlier):
    x = torch.cat([torch.linspace(-4, 4, 50000), torch.tensor([outlier])])
    quantized = calibrate(qdq.prepare_graph(nn.GELU(), x), x, method=method)
    assert ends(quantized.gelu.input_quantizer)[0] < -2


def test_a_function_may_have_a_constant_that_is_no_float():
    model = Forward(lambda m, x: torch.where(m.flag, x.tanh(), x * x))
    model.register_buffer("flag", torch.tensor(True))
    x = torch.linspace(-2, 2, 99)
    torch.testing.assert_close(quantized_graph(model, x)(x), x.tanh(), atol=0.02, rtol=0)


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_range_that_something_else_reads_is_whole(only_in_training):
    def forward(m, x):
        y = m.layer(x)
        return F.hardswish(y), (None if only_in_training and not m.training else y)

    x, model = (
        torch.linspace(-20, 20, 999)[:, None],
        Forward(forward, layer=nn.Linear(1, 1, bias=False)),
    )
    nn.init.ones_(model.layer.weight)
    assert ends(quantized_graph(model, x).layer.linear.output_quantizer)[0] < -19
