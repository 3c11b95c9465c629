"""Functions of one element that a file makes of integer ops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from litert_support import assert_exact, op_names, undelegated
from models import Forward, quantized_graph
from onnx_support import optimized_op_types, run
from refinable import uneven_block
from support import assert_same_bits

FUNCTIONS = {
    "silu": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.1),
    "written_out": lambda x: x * F.relu6(x + 3) / 6,
    "sigmoid": torch.sigmoid,
    "affine": lambda x: x * 3 + 0.1,
}


def side_by_side(target):
    """Each function on grids of several sizes, and an input that reaches every code of each."""

    def forward(m, *inputs):
        return [f(x) for x, f in zip(inputs, [*FUNCTIONS.values()] * 4, strict=True)]

    ranges = [(-1, 2), (-7, 5), (-0.1, 0.2), (-40, 90)]
    inputs = tuple(torch.linspace(*each, 2000) for each in ranges for _ in FUNCTIONS)
    return quantized_graph(Forward(forward), inputs, target=target), inputs


def assert_near_the_functions(integer, quantized, inputs):
    for actual, expected in zip(integer(*inputs), quantized(*inputs), strict=True):
        assert (actual - expected).abs().mean() <= (
            expected.max() - expected.min().clamp(max=0)
        ) / 255


def test_litert(tflite):
    quantized, inputs = side_by_side("litert")
    assert_near_the_functions(assert_exact(quantized, tflite, *inputs), quantized, inputs)
    assert undelegated(tflite) == []


@pytest.mark.long
def test_onnx_runtime(path):
    quantized, inputs = side_by_side("onnxruntime")
    integer = qdq.convert(quantized)
    qdq.export_onnx(quantized, inputs, path)
    assert_same_bits(run(path, *inputs), integer(*inputs))
    assert_near_the_functions(integer, quantized, inputs)
    assert "GatherElements" not in optimized_op_types(path)


@pytest.mark.long
@pytest.mark.parametrize("target", ["litert", "onnxruntime"])
def test_sigmoids_meet_their_ties_as_the_runtime_does(target, path):
    """On these grids, torch's own sigmoid rounds some code the other way."""
    scales, steps = (0.02033, 0.06852, 0.02789), torch.arange(-128.0, 128)
    inputs = tuple(steps * each for each in scales)
    quantized = quantized_graph(
        Forward(lambda m, *xs: [x.sigmoid() for x in xs]), inputs, target=target
    )
    for place, scale in zip(quantized.children(), scales, strict=True):
        place.input_quantizer.set_grid(scale, place.input_quantizer.quant_min + 128)
        place.output_quantizer.set_grid(1 / 256, place.input_quantizer.quant_min)
    exact = qdq.convert(quantized)(*inputs)
    assert not torch.cat(exact).equal(torch.cat(quantized(*inputs)))
    if target == "litert":
        assert_exact(quantized, path, *inputs)
        assert undelegated(path) == []
    else:
        qdq.export_onnx(quantized, inputs, path)
        assert_same_bits(run(path, *inputs), exact)


def test_a_grid_that_needs_a_finer_gate_keeps_the_function(tflite):
    x = torch.linspace(-9, -2, 500)
    quantized = quantized_graph(nn.SiLU(), x, target="litert")
    assert_same_bits([assert_exact(quantized, tflite, x)(x)], [quantized(x)])
    assert undelegated(tflite) == []


def test_the_result_lists_what_the_delegate_leaves(tflite):
    def forward(m, x):
        y = m.linear(x)
        return y, y.relu(), m.mish(y)

    x = torch.randn(4, 8)
    model = Forward(forward, linear=nn.Linear(8, 8), mish=nn.Mish())
    result = qdq.export_litert(quantized_graph(model, x, target="litert"), x, tflite)
    assert result.outside_delegate == (("mish", "CAST"), ("mish", "CAST"), ("mish", "GATHER"))
    assert "Outside the delegate: 2 CAST, 1 GATHER" in str(result)


def test_what_the_delegate_leaves_is_unknown_if_litert_does_not_tell(tflite, monkeypatch):
    monkeypatch.delattr("ai_edge_litert.interpreter.Interpreter._get_ops_details")
    x = torch.randn(4, 8)
    model = quantized_graph(nn.Sequential(nn.Linear(8, 8), nn.Mish()), x, target="litert")
    with pytest.warns(RuntimeWarning, match="_get_ops_details.*outside_delegate is None"):
        result = qdq.export_litert(model, x, tflite)
    assert result.outside_delegate is None
    assert "Outside the delegate: unknown" in str(result)


@pytest.mark.long
@pytest.mark.parametrize("target", ["litert", "litert-reference", "onnxruntime"])
@pytest.mark.parametrize("activation", [nn.SiLU, nn.Hardswish])
def test_gates_with_factors(activation, target, path):
    model, x = uneven_block(activation), torch.randn(32, 4, 6, 6)
    quantized = quantized_graph(model, x, target=target)
    plain = qdq.convert(quantized)
    integer = qdq.convert(qdq.refine(quantized, x.split(8), methods="balancing"))
    assert (integer(x) - model(x)).std() < 0.3 * (plain(x) - model(x)).std()
    plain.load_state_dict(integer.state_dict())
    assert_same_bits([plain(x)], [integer(x)])
    if target == "onnxruntime":
        qdq.export_onnx(quantized, x, path)
        assert_same_bits(run(path, x), [integer(x)])
    else:
        assert_exact(quantized, path, x)
        assert ("GATHER" in op_names(path)) == (target == "litert-reference")


@pytest.mark.parametrize(
    ("channels", "width", "options"),
    [
        (3, 12, (3, 2, 1)),
        (3, 12, (7, 2, 3)),
        (1, 12, (6, 4, 2)),
        (2, 12, (2, 2)),
        (3, 11, (3, 2, 1)),
    ],
)
def test_first_convolutions_take_their_stride_into_the_channels(channels, width, options, tflite):
    x = torch.randn(3, channels, 9, width)
    quantized = quantized_graph(nn.Conv2d(channels, 4, *options), x, target="litert")
    assert_exact(quantized, tflite, x)
    assert undelegated(tflite) == []
