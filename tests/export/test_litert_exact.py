"""LiteRT's interpreter gives the bits that `convert` does."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from kernel_cases import KERNEL_CASES, kernel_case
from litert_support import (
    assert_every_tensor_agrees,
    assert_exact,
    each_target,
    op_names,
    run,
    tensor_types,
    undelegated,
)
from models import Forward, Residual, calibrate, quantized_graph, with_random_statistics
from networks import NETWORKS
from random_graphs import random_graph
from support import assert_same_bits


@each_target
@pytest.mark.parametrize("name", KERNEL_CASES)
def test_kernels(name, target, tflite):
    quantized, inputs = kernel_case(name, target=target)
    assert assert_exact(quantized, tflite, *inputs).float_ops == []


@pytest.mark.long
@each_target
@pytest.mark.parametrize("name", [each for each in KERNEL_CASES if each != "softmax"])
def test_int16_kernels(name, target, tflite):
    quantized, inputs = kernel_case(name, target=target, activations=16)
    float_ops = assert_exact(quantized, tflite, *inputs).float_ops
    assert len(float_ops) == (target == "litert" and name in ("add", "sub"))
    assert ("INT16" in tensor_types(tflite)) == (name != "embedding")


@each_target
def test_matmul_with_no_zero_point(target, tflite):
    """The delegate takes only this kind."""
    symmetric = qdq.ActivationSpec(symmetric=True)
    quantized, inputs = kernel_case("matmul", target=target, activations=symmetric)
    assert_exact(quantized, tflite, *inputs)


@each_target
def test_int16_ties_at_the_end_of_a_tensor(target, tflite):
    quantized = quantized_graph(nn.Tanh(), torch.ones(2), target=target, activations=16)
    quantized.tanh.input_quantizer.set_grid(2**-12)
    assert_exact(quantized, tflite, (torch.arange(15) * 2 + 0.5) * 2**-12)


@pytest.mark.long
@each_target
@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name, target, tflite):
    model, shape = NETWORKS[name]()
    x, other = torch.randn(16, *shape), torch.randn(9, *shape)
    quantized = calibrate(qdq.prepare_graph(model, x[:1], target=target), x)
    integer = assert_exact(quantized, tflite, other)
    assert integer.float_ops == []
    assert (integer(other) - model(other)).std() < 0.08 * model(other).std()
    ops = op_names(tflite)
    assert ops.count("TRANSPOSE") == {"unet": 2, "audio": 0}.get(name, 1)
    assert ops.count("QUANTIZE") == ops.count("DEQUANTIZE") == 1
    if target == "litert":
        tables = {"CAST", "GATHER", "HARD_SWISH"} if name[:3] in ("mob", "eff", "aud") else set()
        assert set(undelegated(tflite)) <= tables | {"AVERAGE_POOL_2D", "RESIZE_NEAREST_NEIGHBOR"}
        assert not (name.startswith("resnet") and undelegated(tflite))


@pytest.mark.long
@each_target
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 20)) for seed in range(200)],
)
@pytest.mark.slow
def test_random_graphs(seed, target, tflite):
    model, inputs = random_graph(seed)
    quantized = calibrate(qdq.prepare_graph(model, inputs(1 + seed % 3), target=target), inputs(16))
    integer, x = qdq.convert(quantized), inputs(24)
    agreement = qdq.export_litert(quantized, x, tflite)
    assert agreement.equal == agreement.total or integer.float_ops
    assert_every_tensor_agrees(integer, *x)
    for actual, expected in zip(run(tflite, target, *x), tree_leaves(quantized(*x)), strict=True):
        assert (actual - expected).square().mean().sqrt() <= 0.02 * expected.abs().max()


@pytest.mark.long
@each_target
@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({"activations": 16}, {"INT16", "INT8", "INT64"}),
        ({"weights": 4}, {"INT4"}),
        ({"weights": 4, "activations": 16}, {"INT4", "INT16"}),
        ({"weights": 3, "activations": 4, "learn_ranges": True}, {"INT4"}),
        ({"weights": qdq.WeightSpec(per_channel=False)}, {"INT8"}),
        ({"activations": qdq.ActivationSpec(symmetric=True)}, {"INT8"}),
    ],
    ids=["int16", "int4", "int16_int4", "narrow", "per_tensor", "symmetric"],
)
def test_widths(options, types, target, tflite):
    # The last layer's rows do not end on a byte.
    model = with_random_statistics(nn.Sequential(Residual(), nn.SiLU(), nn.Linear(5, 3)))
    quantized = quantized_graph(model, torch.randn(8, 3, 8, 8), target=target, **options)
    assert_exact(quantized, tflite, torch.randn(64, 3, 8, 8))
    assert types <= tensor_types(tflite)


@each_target
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.roll((1, -2), (1, 3)).flip(2),
        lambda m, x: x[:, 1::2, -1].repeat(1, 2, 3),
        lambda m, x: x.mean(1, keepdim=True).expand_as(x).unbind(2),
        lambda m, x: nn.functional.pad(x, (2, -1, 0, 1)).amax(1),
        lambda m, x: nn.functional.pad(x, (1, 2, 2, 1), "circular").relu(),
        lambda m, x: nn.functional.max_pool2d(x, 2, 1, 1, dilation=2),
        lambda m, x: nn.functional.adaptive_max_pool2d(x, (4, 5)),
        lambda m, x: nn.functional.interpolate(x, scale_factor=1.7),
        lambda m, x: nn.functional.pixel_unshuffle(x, 2)[:, [3, 0, 0]],
        lambda m, x: nn.functional.channel_shuffle(x, 2).movedim(1, -1),
        lambda m, x: x.gather(2, (x[:, :2] > 0).long()),
    ],
)
@pytest.mark.long
def test_moves(function, target, tflite):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), Forward(function)), torch.randn(3, 3, 8, 8)
    quantized = quantized_graph(model, x, target=target)
    integer = assert_exact(quantized, tflite, x)
    torch.testing.assert_close(integer(x)[0], quantized(x)[0], atol=0.1, rtol=0)


@each_target
def test_scales_that_no_kernel_takes(target, tflite):
    """A dead tensor has the least scale there is."""
    model = Forward(lambda m, x: m.second(m.first(x).relu() + x))
    model.first, model.second = nn.Linear(4, 4), nn.Linear(4, 4)
    nn.init.constant_(model.first.bias, -50)
    x = torch.randn(32, 4)
    quantized = quantized_graph(model, x, target=target)
    integer = assert_exact(quantized, tflite, x)
    assert integer.float_ops[0] == ("first", "its scales are too far apart for LiteRT's kernel")
    torch.testing.assert_close(integer(x), model(x), atol=0.05, rtol=0)


@each_target
def test_long_flat_rows_of_a_softmax(target, tflite):
    x = torch.randn(4, 8)
    quantized = quantized_graph(nn.Sequential(nn.Linear(8, 2000), nn.Softmax(1)), x, target=target)
    qdq.export_litert(quantized, x / 100, tflite)
    assert bool(qdq.convert(quantized).float_ops) == (target == "litert-reference")


@pytest.mark.parametrize("dim", [1, (0, 1)])
def test_mean_of_many_neighbours(dim, tflite):
    """XNNPACK's sum of those overflows."""
    x = torch.rand(4, 20000) / 10 + torch.tensor([[0.0], [1], [1], [1]])
    quantized = quantized_graph(Forward(lambda m, x: x.mean(dim)), x, target="litert")
    assert_exact(quantized, tflite, x)


def test_transposed_convolution_with_gaps(tflite):
    x = torch.randn(8, 4, 9, 9)
    quantized = quantized_graph(nn.ConvTranspose2d(4, 4, (3, 1), (4, 2)), x, target="litert")
    assert_exact(quantized, tflite, x)
    assert undelegated(tflite) == []


def test_no_dimensions(tflite):
    model, x = Forward(lambda m, x: x.mean().mean().softmax(0)), torch.randn(3, 4)
    assert_exact(quantized_graph(model, x, target="litert"), tflite, x)


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "shape", "bits", "message"),
    [
        (lambda m, x: x.mean(1), (2, 70000), 16, "can pass 32 bits"),
        (lambda m, x: nn.functional.avg_pool2d(x, 300), (2, 1, 300, 600), 16, "can pass 32 bits"),
        (lambda m, x: x @ x.mT, (2, 2, 40000), 8, "can pass 32 bits"),
        (lambda m, x: nn.functional.linear(x, m.weight), (2, 70000), 8, "can pass 32 bits"),
        (lambda m, x: x @ x.mT, [2] * 6, 8, "on 6 dimensions"),
        (lambda m, x: x * x.flip(1), [2] * 7, 8, "on 7 dimensions"),
        (lambda m, x: x.tanh().view([2] * 7).transpose(1, 3), [128], 8, "'output'.* 7 dimensions"),
    ],
)
def test_sizes_that_no_kernel_takes(function, shape, bits, message, tflite):
    model, x = Forward(function, weight=nn.Parameter(torch.ones(2, 70000))), torch.rand(*shape)
    quantized = quantized_graph(model, x, target="litert", activations=bits)
    with pytest.raises(NotImplementedError, match=message):
        qdq.export_litert(quantized, x, tflite, verify=False)


def test_a_converted_model_exports_the_same_file(tflite):
    x = torch.randn(4, 3, 8, 8)
    quantized = quantized_graph(with_random_statistics(Residual()), x, target="litert")
    qdq.export_litert(quantized, x, tflite)
    qdq.export_litert(qdq.convert(quantized), x, tflite.with_name("other"))
    assert tflite.read_bytes() == tflite.with_name("other").read_bytes()
    assert_same_bits(run(tflite, "litert", x), [qdq.convert(quantized)(x)])
