"""Where prepare_graph puts quantizers, and what it leaves in float."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from models import (
    Forward,
    Residual,
    perceptron,
    quantized_graph,
    report,
    switched_off,
    with_random_statistics,
)
from torch_qdq.graph import ElementwiseOp
from torch_qdq.nn.model_tree import places_of
from torch_qdq.targets import CLAMPS, TARGETS, Kernel, Weight

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
ROWS = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))


def tensors_of(model):
    return {name: " ".join(op.quantizers()) for name, op in places_of(model).items()}


def assert_same_in_float(model, quantized, *inputs):
    torch.testing.assert_close(switched_off(quantized)(*inputs), model(*inputs))


def between_layers(function, **members):
    layers = {"first": nn.Linear(8, 8), "last": nn.Linear(8, 4)}
    return Forward(lambda m, x: m.last(function(m, m.first(x))), **layers, **members).eval()


def test_one_quantizer_for_each_tensor():
    model = with_random_statistics(Residual())
    quantized = quantized_graph(model, IMAGES)
    assert tensors_of(quantized) == {
        "stem": "input weight output",
        "branch": "input weight output",
        "head": "input weight",
        "add": "input input2 output",
        "mean": "input output",
    }
    ops = places_of(quantized)
    assert (
        ops["stem"].output_quantizer is ops["branch"].input_quantizer is ops["add"].input_quantizer
    )
    assert sum(name.endswith(".scale") for name in quantized.state_dict()) == 5
    assert ops["add"].output_quantizer.zero_point == 0  # It comes after the ReLU.
    assert quantized.float_ops == []
    assert 0 < (quantized(IMAGES) - model(IMAGES)).abs().max() < 0.05
    assert_same_in_float(model, quantized, IMAGES)


def test_simulation_is_the_layers_own():
    model = perceptron()
    by_layer = qdq.calibrate(qdq.prepare(model), [ROWS])
    assert torch.equal(quantized_graph(model, ROWS)(ROWS), by_layer(ROWS))


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda m, x: F.relu6(x * 50), 0, 6),
        (lambda m, x: x.clamp_(-0.25, 0.5), -0.25, 0.5),
        (lambda m, x: F.dropout(x, 0.5, m.training).view(-1, 2, 4).relu().flatten(1), 0, None),
    ],
)
def test_clamps_are_absorbed(function, low, high):
    quantized = quantized_graph(between_layers(function), ROWS)
    assert list(tensors_of(quantized)) == ["first", "last"]
    scale, zero_point = quantized.first.linear.output_quantizer.grid()
    assert float(-zero_point * scale) == pytest.approx(low, abs=0.01)
    assert high is None or float((255 - zero_point) * scale) == pytest.approx(high, abs=0.01)


def test_clamp_of_a_tensor_with_another_reader_is_not_absorbed():
    model = between_layers(lambda m, x: x.relu() + x)
    quantized = quantized_graph(model, ROWS)
    assert quantized.first.linear.output_quantizer.zero_point > 0
    assert (quantized(ROWS) - model(ROWS)).abs().max() < 0.05


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.gelu(x),
        lambda m, x: x * torch.sigmoid(m.beta * x),
        lambda m, x: x * F.relu6(x + 3) / 6,
        lambda m, x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
        lambda m, x: torch.where(x > 0, x, x.expm1()),
    ],
    ids=["gelu", "learned_swish", "hardswish", "tanh_gelu", "elu"],
)
def test_function_of_one_element_is_one_table(function):
    model = between_layers(function, beta=nn.Parameter(torch.tensor([1.5])))
    quantized = quantized_graph(model, ROWS)
    kinds = [isinstance(op, ElementwiseOp) for op in places_of(quantized).values()]
    assert (kinds, quantized.float_ops) == ([False, False, True], [])
    assert_same_in_float(model, quantized, ROWS)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, bias=False), (4, 9)),
        (nn.Conv3d(4, 6, 1, groups=2), (4, 2, 3, 2)),
        (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), (4, 3, 3)),
        (nn.Linear(4, 6), (4,)),
    ],
)
def test_batch_norm_is_folded_and_still_trains(layer, shape):
    norm = {1: nn.BatchNorm1d, 2: nn.BatchNorm1d, 3: nn.BatchNorm2d, 4: nn.BatchNorm3d}[len(shape)]
    model, x = with_random_statistics(nn.Sequential(layer, norm(6))), torch.randn(5, *shape)
    quantized = quantized_graph(model, x).train()
    assert list(tensors_of(quantized)) == ["0"]
    quantized(x).square().sum().backward()
    assert all(each.grad.any() for each in quantized[1].parameters())
    assert torch.equal(quantized[1].running_mean, model[1].running_mean)
    assert_same_in_float(model, quantized, x)


@pytest.mark.parametrize("shape", [(8,), (5, 8)], ids=["flat", "positions_as_channels"])
def test_batch_norm_that_cannot_be_folded_is_a_depthwise_convolution(shape):
    layers = (
        nn.Linear(8, 8),
        nn.ReLU() if len(shape) == 1 else nn.Identity(),
        nn.BatchNorm1d(shape[0]),
    )
    model, x = with_random_statistics(nn.Sequential(*layers)), torch.randn(6, *shape)
    quantized = quantized_graph(model, x)
    assert tensors_of(quantized)["2"] == "input weight output"
    assert_same_in_float(model, quantized, x)


def test_products_with_parameters_are_layers():
    def function(m, x):
        return torch.addmm(m.shift, (x @ m.matrix + m.shift) * m.gain, m.matrix)

    parameters = {"matrix": torch.randn(8, 8), "shift": torch.randn(8), "gain": torch.rand(1, 8)}
    model = Forward(function, **{k: nn.Parameter(v) for k, v in parameters.items()}, part=nn.ReLU())
    quantized = quantized_graph(model, ROWS)
    assert tensors_of(quantized) == {"matmul": "input weight output", "addmm": "input weight"}
    assert_same_in_float(model, quantized, ROWS)


def test_targets_tie_and_fix_grids():
    model = between_layers(
        lambda m, x: torch.cat([x[:, :2], m.other(x)[:, :3], x.softmax(1)[:, :3]], 1),
        other=nn.Linear(8, 8),
    )
    for target, grids, zero_point in ("onnxruntime", 4, 0), ("litert", 1, -128):
        quantized = quantized_graph(model, ROWS, target=target, learn_ranges=True)
        assert len(set(quantized.cat.quantizers().values())) == grids
        assert quantized.softmax.output_quantizer.grid() == (1 / 256, zero_point)
        assert (quantized(ROWS) - model(ROWS)).abs().max() < 0.05


def attention(m, x, mask):
    return m.last((m.first(x) @ x.mT + mask).softmax(-1) @ x)


def masked(m, x, mask):
    return m.last(m.first(x).masked_fill(mask[..., :1] < 0, -1e9).mul(0.5).softmax(-1))


@pytest.mark.parametrize("function", [attention, masked])
def test_masks_stay_in_float_even_if_calibration_has_none(function):
    model = Forward(function, first=nn.Linear(8, 8), last=nn.Linear(8, 4))
    x, mask = torch.randn(4, 5, 8), torch.zeros(4, 5, 5)
    quantized = quantized_graph(model, (x, mask))
    assert "masked values" in dict(quantized.float_ops)["softmax"]
    mask[:, 3, ::2] = -torch.inf
    assert (quantized(x, mask) - model(x, mask)).abs().max() < 0.05


def write_a_part(m, x):
    y = x + x.flip(1)
    y[:, :2] *= 10
    return y


@pytest.mark.parametrize(
    ("function", "name", "reason"),
    [
        (lambda m, x: x.cumsum(1), "cumsum", "no integer kernel"),
        (lambda m, x: F.pad(x[:, 1:], (1, 0), value=3), "pad", "other than zero"),
        (lambda m, x: torch.add(x, x.flip(1), alpha=2), "add", "alpha"),
        (lambda m, x: F.linear(x, x.new_ones(8, 8) * x.amax()), "linear", "parameters alone"),
        (lambda m, x: F.layer_norm(x + x.flip(1), [8]), "add", "a normalization reads"),
        (lambda m, x: x * x.pow(2).mean(-1, True).rsqrt(), "mul", "part of a normalization"),
        (lambda m, x: (x * x.flip(1)).cumsum(1), "mul", "between float ops"),
        (write_a_part, "mul", "changed in place"),
    ],
)
def test_report_names_what_stays_in_float(function, name, reason):
    model = between_layers(function)
    quantized = quantized_graph(model, ROWS)
    result = report(quantized, ROWS)
    assert reason in {each.name: each.reason for each in result.skipped}[name]
    assert {"first", "last"} <= {each.name for each in result.layers}
    expected = model(ROWS)
    assert (quantized(ROWS) - expected).abs().max() < 0.05 * expected.abs().max()
    assert_same_in_float(model, quantized, ROWS)


def test_writes_in_place_reach_every_alias():
    def function(m, x):
        before = m.other(x)
        part = x[:, :4]
        x.relu_()
        return before + m.other(x) + part.repeat(1, 2)

    model = between_layers(function, other=nn.Linear(8, 8))
    quantized = quantized_graph(model, ROWS)
    assert (quantized(ROWS) - model(ROWS)).abs().max() < 0.05
    assert_same_in_float(model, quantized, ROWS)


def test_overrides_take_the_reports_names():
    model = with_random_statistics(nn.Sequential(Residual()))
    names = [each.name for each in report(quantized_graph(model, IMAGES), IMAGES).layers]
    assert sorted(names) == ["0.add", "0.branch", "0.head", "0.mean", "0.stem"]
    for name in names:
        quantized = quantized_graph(model, IMAGES, overrides={name: None, "0.stem_norm": None})
        assert quantized.float_ops == [(name, "left in float by request")]
        assert name not in tensors_of(quantized)
    with pytest.raises(ValueError, match=r"'0\.ad', which matches no layer.*'0\.add'"):
        qdq.prepare_graph(model, IMAGES, overrides={"0.ad": 4})


def test_tensor_between_two_widths_gets_the_widest():
    model = nn.Sequential(*perceptron(), nn.Linear(4, 4))
    quantized = quantized_graph(model, ROWS, weights=4, activations=4, overrides={"2": 8})
    bits = [[q.num_bits for q in op.quantizers().values()] for op in places_of(quantized).values()]
    assert bits == [[4, 4, 8], [8, 8, 8], [8, 4]]


@pytest.mark.parametrize(
    ("activations", "tensors"),
    [(None, "weight"), (qdq.ActivationSpec(per_token=True), "input weight")],
)
def test_without_static_ranges_only_layers_are_quantized(activations, tensors):
    model = perceptron(nn.Tanh)
    quantized = qdq.prepare_graph(model, ROWS, activations=activations)
    assert tensors_of(quantized) == {"0": tensors, "2": tensors}
    assert torch.equal(quantized(ROWS), qdq.prepare(model, activations=activations)(ROWS))


def test_attention_layers_go_by_their_own_names():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(3, 5, 8)
    with torch.no_grad():
        quantized = quantized_graph(model, x)
        names = {"self_attn.linear", "self_attn.out_proj", "linear1", "linear2"}
        assert set(tensors_of(quantized)) == names
        assert_same_in_float(model, quantized, x)


@pytest.fixture
def own_target():
    qdq.register_target("own", replace(TARGETS["onnxruntime"], table=None))
    yield "own"
    del TARGETS["own"]


def test_users_patterns_and_targets(own_target):
    model = between_layers(lambda m, x: F.layer_norm(x.tanh() * x.flip(1) + x, [8]).relu())
    qdq.register_pattern(own_target, ["aten.mul", "aten.add"], Kernel())
    qdq.register_pattern(own_target, "aten.layer_norm", Kernel(fuses=CLAMPS))
    quantized = quantized_graph(model, ROWS, target=own_target)
    assert list(tensors_of(quantized)) == ["first", "last", "mul", "layer_norm"]
    assert quantized.layer_norm.output_quantizer.zero_point == 0
    assert quantized.float_ops == [("tanh", "the target has no integer kernel for it")]
    assert ("aten.layer_norm",) not in TARGETS["onnxruntime"].kernels
    assert_same_in_float(model, quantized, ROWS)


def test_kernel_whose_channel_axis_the_weight_lacks(own_target):
    qdq.register_pattern(own_target, "aten.linear", Kernel(weight=Weight(channel_axis=2)))
    quantized = qdq.prepare_graph(Residual(), IMAGES, target=own_target)
    assert quantized.float_ops == [("head", "its weight has no axis 2")]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qdq.register_pattern("tpu", "aten.add", Kernel()), ValueError, "target must be"),
        (lambda: qdq.register_pattern("litert", "add", Kernel()), ValueError, "pattern must name"),
        (lambda: qdq.register_pattern("litert", "aten.ad", Kernel()), ValueError, "pattern must"),
        (lambda: qdq.register_pattern("litert", "aten.add", None), TypeError, "kernel must be"),
        (
            lambda: qdq.register_pattern("litert", "aten.add", Kernel(weight=Weight())),
            ValueError,
            "kernel has the weight 'weight'",
        ),
        (lambda: qdq.register_target("tpu", {}), TypeError, "target must be a Target"),
        (lambda: Weight(channel_axis="0"), TypeError, "channel_axis must be"),
        (lambda: Kernel("same"), ValueError, "grid must be"),
        (lambda: Kernel((1, 2)), ValueError, "grid must be"),
        (lambda: Kernel(fuses="aten.relu"), TypeError, "fuses must hold"),
    ],
)
def test_errors_of_targets(call, error, message):
    before = dict(TARGETS)
    with pytest.raises(error, match=message):
        call()
    assert before == TARGETS


def test_the_weights_of_a_recurrent_layer_have_grids():
    model = nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 5, batch_first=True)).eval()
    x = torch.randn(2, 3, 4)
    quantized = quantized_graph(model, x, weights=3)
    names = {each.name for each in qdq.report(quantized, [x]).layers}
    assert names == {"0", "1.weight_ih_l0", "1.weight_hh_l0"}
    quantized.train()(x)[0].sum().backward()
    assert quantized[1].weight_hh_l0.grad.any()
    assert not qdq.prepare_graph(model, x, overrides={"1": None})[1]._modules
    chosen = qdq.prepare_graph(model, x, overrides={"1.weight_hh_l0": 4})[1]
    assert [each.weight_quantizer.num_bits for each in chosen.children()] == [8, 4]


@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_a_batch_norm_of_tokens_is_folded_into_their_linear(target):
    def forward(m, x):
        y = m.linear(x)
        return m.norm(y.flatten(0, 1)).reshape_as(y)

    model = with_random_statistics(Forward(forward, linear=nn.Linear(4, 6), norm=nn.BatchNorm1d(6)))
    x = torch.randn(8, 3, 4)
    quantized = quantized_graph(model, x, target=target)
    assert [each.name for each in qdq.report(quantized, [x]).layers] == ["linear"]
    torch.testing.assert_close(qdq.convert(quantized)(x), model(x), atol=0.03, rtol=0)

    assert hasattr(qdq.prepare_graph(model, x, overrides={"norm": {}}).norm, "batch_norm")

    # In format 0.2 the norm was an op, and the linear's own output had another range.
    state = {k: v for k, v in quantized.state_dict().items() if ".refinement." not in k}
    for key in [each for each in state if ".output_quantizer." in each]:
        state[key.replace("linear.linear", "norm.batch_norm")] = state[key]
    state["linear.linear.output_quantizer.scale"] = torch.ones(1)
    fresh = qdq.prepare_graph(model, x, target=target)
    fresh.load_state_dict(state)
    assert fresh(x).equal(quantized(x))
