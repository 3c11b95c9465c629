"""`portable=True`, and the names of free sizes."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import calibrate, perceptron, quantized, quantized_graph
from networks import NETWORKS
from onnx_support import onnx, op_types
from torch_qdq.export.onnx.activations import _MOVES

pytestmark = pytest.mark.long


@pytest.mark.parametrize(("name", "own_op"), [("mobilenet_v3", "HardSwish"), ("densenet", "Relu")])
def test_each_op_reads_dequantized_floats(name, own_op, path):
    model, shape = NETWORKS[name]()
    x = torch.randn(4, *shape)
    options = {"activations": qdq.ActivationSpec(symmetric=True)}
    prepared = calibrate(qdq.prepare_graph(model, x, **options), x)
    result = qdq.export_onnx(prepared, x, path, portable=True, weight_dtype=torch.int8)
    assert result.optimized is None
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert own_op in op_types(path)
    sources = {name: node.op_type for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type in (*_MOVES, "Conv", "Gemm", "HardSwish", "HardSigmoid", "ReduceMean"):
            assert sources[node.input[0]] == "DequantizeLinear", node.op_type
        if "QuantizeLinear" in map(sources.get, node.input):
            assert node.op_type == "DequantizeLinear"
    # As TensorRT asks.
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zero_points = [
        stored[n.input[2]] for n in graph.node if "antizeLinear" in n.op_type and n.input[2:]
    ]
    assert {(each.dtype.name, each.any()) for each in zero_points} == {("int8", False)}


@pytest.mark.parametrize(
    "options",
    [
        {"weights": qdq.WeightSpec(4, block_size=16), "activations": None},
        {"activations": qdq.ActivationSpec(per_token=True)},
        {"activations": 4},
    ],
)
def test_no_op_is_onnx_runtimes_own(options, path):
    x = torch.randn(4, 8)
    assert (
        qdq.export_onnx(
            quantized(perceptron(), x, **options), x, path, portable=True
        ).max_difference
        < 1e-5
    )
    assert {node.domain for node in onnx.load(path).graph.node} == {""}


@pytest.mark.parametrize(
    ("shapes", "names"),
    [
        (None, ["batch", "", ""]),
        (({0: "n", 2: torch.export.Dim("length", min=4)},), ["n", "", "length"]),
    ],
)
def test_free_sizes_keep_their_names(shapes, names, path):
    x = torch.randn(3, 2, 8)
    qdq.export_onnx(quantized_graph(nn.Conv1d(2, 2, 3), x, dynamic_shapes=shapes), x, path)
    graph = onnx.load(path).graph
    given, returned = (
        [d.dim_param for d in v[0].type.tensor_type.shape.dim] for v in (graph.input, graph.output)
    )
    assert given == names
    assert returned == [names[0], "", names[2] and "length - 2"]


def test_a_recurrent_layers_weights_are_codes_that_no_dequantize_linear_reads(path):
    """OpenVINO gets slices of those wrong."""
    pytest.importorskip("onnxscript", "0.7", reason="0.6 writes a GRU that does not run")
    model, x = nn.GRU(32, 32, batch_first=True).eval(), torch.randn(2, 3, 32)
    qdq.export_onnx(quantized_graph(model, x), x, path, portable=True)
    assert "DequantizeLinear" not in op_types(path)
    assert path.stat().st_size < 0.5 * sum(each.nbytes for each in model.parameters())
