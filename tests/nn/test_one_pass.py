"""Without gradients, one kernel applies a refinement. It must not show, except in the time."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

import torch_qdq as qdq
from models import calibrate
from support import FLOATS, assert_same_bits
from torch_qdq.nn import parameters
from torch_qdq.nn.uses import listening

KERNEL = "torch_qdq::_fake_quantize_refined"
ALL = "column_factors", "row_factors", "bias_shift", "offsets", "gains"


class OutputsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(40, 12)), nn.Parameter(torch.randn(12))

    def forward(self, x):
        return x @ self.weight + self.bias


qdq.register_layer(OutputsLast, lambda _, x, weight, bias: x @ weight + bias, channel_axis=1)

LAYERS = {
    "linear": (lambda: nn.Linear(40, 12), (3, 40)),
    "outputs_last": (OutputsLast, (3, 40)),
    "convolution": (lambda: nn.Conv2d(6, 4, 3), (2, 6, 5, 5)),
    "grouped": (lambda: nn.Conv2d(6, 4, 3, groups=2), (2, 6, 5, 5)),
    "channels_last": (
        lambda: nn.Conv2d(6, 4, 3).to(memory_format=torch.channels_last),
        (2, 6, 5, 5),
    ),
}
SPECS = {
    "blocks": {"weights": qdq.WeightSpec(4, block_size=16)},
    "channels": {"weights": qdq.WeightSpec(8)},
    "tensor": {"weights": qdq.WeightSpec(4, per_channel=False)},
    "asymmetric": {"weights": qdq.WeightSpec(3, symmetric=False)},
    "learned": {"weights": qdq.WeightSpec(4), "learn_ranges": True},
}


@torch.no_grad()
def refined_layer(kind="linear", spec="channels", parts=ALL, dtype=torch.float32):
    make, shape = LAYERS[kind]
    model, x = nn.Sequential(make()).to(dtype), torch.randn(shape).to(dtype)
    model[0].weight[1] = 0
    model[0].weight[2] *= 1e-9  # Its bias then widens the grid.
    (layer,) = calibrate(qdq.prepare(model, **SPECS[spec]), x)
    if layer.weight_quantizer.log_gain is not None:
        layer.weight_quantizer.log_gain.normal_(0, 0.01)
    found = {name: torch.randn_like(getattr(layer.refinement, name)).exp() for name in ALL[:3]}
    found["offsets"] = torch.randint(-2, 3, layer.weight.shape, dtype=torch.int8)
    found["gains"] = torch.rand(layer.refinement.scale_shape) * 0.4 + 0.8
    layer.refinement.change(**{name: found[name] for name in parts})
    return layer


def in_steps(layer):
    weight, bias, (offsets, gains) = layer.refined(layer.weight, layer.bias)
    quantizer = layer.weight_quantizer
    grid, scale = parameters.grids(weight, bias, quantizer, layer.input_quantizer, gains)
    moved = parameters.shifted(weight, offsets, quantizer, grid)
    if scale is not None:
        options = {"quant_min": -(2**31), "quant_max": 2**31 - 1, "axis": 0}
        bias = qdq.fake_quantize_affine(bias, scale, round_mode=quantizer.round_mode, **options)
    return quantizer(moved, grid).to(weight.dtype), bias


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("spec", SPECS)
@torch.no_grad()
def test_same_bits_as_in_steps(kind, spec):
    cases = [(ALL, dtype) for dtype in FLOATS] + [([part], torch.float32) for part in ALL]
    for parts, dtype in cases:
        layer = refined_layer(kind, spec, parts, dtype)
        actual, expected = layer.simulated_parameters(), in_steps(layer)
        assert_same_bits(actual, expected, f"{parts}, {dtype}")
        assert actual[0].stride() == expected[0].stride()


@pytest.mark.parametrize("kind", ["linear", "outputs_last", "convolution"])
@pytest.mark.parametrize("parts", [ALL, ["offsets"], ["gains"], ["column_factors"]], ids=str)
@torch.no_grad()
def test_only_the_kernel_reads_the_weight(kind, parts):
    layer = refined_layer(kind, "blocks", parts)
    with profile(record_shapes=True) as trace:
        layer.simulated_parameters()
    shape, calls = list(layer.weight.shape), trace.events()
    readers = [each.name for each in calls if shape in each.input_shapes and not each.cpu_parent]
    assert readers == [KERNEL]


@pytest.mark.parametrize("name", ["weight", "bias", "weight_quantizer.log_gain"])
def test_each_parameter_alone_gets_its_gradient(name):
    layer = refined_layer(spec="learned").requires_grad_(False)
    parameter = layer.get_parameter(name).requires_grad_()
    actual, expected = (
        torch.autograd.grad(sum(each.square().sum() for each in results), parameter)
        for results in (layer.simulated_parameters(), in_steps(layer))
    )
    assert expected[0].any()
    assert_same_bits(actual, expected)


@torch.no_grad()
def test_tangents_pass():
    layer = refined_layer()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(layer.weight, torch.ones_like(layer.weight))
        weight, _ = layer.simulated(dual, layer.bias)
        assert torch.autograd.forward_ad.unpack_dual(weight).tangent.any()


@torch.no_grad()
def test_listeners_and_hooks_see_the_floats_that_are_quantized():
    layer, seen = refined_layer(), []
    weight, _, (offsets, _) = layer.refined(layer.weight, layer.bias)
    with listening(seen.append):
        layer.simulated_parameters()
    assert_same_bits([seen[0].weight, seen[0].result], [weight, in_steps(layer)[0]])
    layer.weight_quantizer.register_forward_pre_hook(lambda _, args: seen.append(args))
    layer.simulated_parameters()
    moved, grid = seen[1]
    assert_same_bits(moved, parameters.shifted(weight, offsets, layer.weight_quantizer, grid))


@torch.no_grad()
def test_disabled_quantizer_leaves_the_factors():
    layer = refined_layer()
    layer.weight_quantizer.enabled = False
    expected = layer.refinement.applied_to(layer.weight, layer.bias, False)
    assert_same_bits(layer.simulated_parameters(), expected)


@torch.no_grad()
def test_graphs_hold_only_public_ops(fresh_compiler):
    layer, x = refined_layer(spec="blocks"), torch.randn(3, 40)
    exported = torch.export.export(layer, (x,))
    assert "_fake_quantize_refined" not in str(exported.graph)
    assert_same_bits(exported.module()(x), layer(x))
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
