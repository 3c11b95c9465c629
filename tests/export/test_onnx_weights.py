"""How weights are stored, and which of ONNX Runtime's kernels read them."""

import math

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import quantized, quantized_graph
from onnx_support import onnx, op_types, optimized_graph, optimized_op_types, run

Types = onnx.TensorProto
DYNAMIC, PER_TOKEN = qdq.ActivationSpec(dynamic=True), qdq.ActivationSpec(per_token=True)


def stored(path, suffix="weight_codes"):
    return [each for each in onnx.load(path).graph.initializer if each.name.endswith(suffix)]


def conv1d(inputs, outputs):
    utilities = pytest.importorskip("transformers.pytorch_utils", reason="needs transformers")
    return utilities.Conv1D(outputs, inputs)


@pytest.mark.parametrize(
    ("weights", "inputs", "new_layer"),
    [
        (qdq.WeightSpec(4, 32), 256, nn.Linear),
        (qdq.WeightSpec(4, 32), 256, conv1d),
        (qdq.WeightSpec(8, 32), 256, nn.Linear),
        (qdq.WeightSpec(3, 48), 251, nn.Linear),
        (qdq.WeightSpec(4, 1024), 251, conv1d),
        (qdq.WeightSpec(4), 256, conv1d),
        (qdq.WeightSpec(4, per_channel=False), 251, nn.Linear),
    ],
)
@pytest.mark.long
def test_weight_only_runs_as_matmul_n_bits(weights, inputs, new_layer, path):
    x = torch.randn(2, 3, inputs)
    model = qdq.prepare(new_layer(inputs, 96), weights=weights, activations=None)
    assert qdq.export_onnx(model, x, path).max_difference < 1e-5
    assert "MatMulNBits" in optimized_op_types(path)
    (codes,) = stored(path)
    assert len(codes.raw_data) == 96 * 256 // (2 if weights.num_bits <= 4 else 1)
    (scales,) = stored(path, "weight_scale")
    assert math.prod(scales.dims) == 96 * math.ceil(inputs / (weights.block_size or inputs))


@pytest.mark.parametrize(
    ("weights", "stored_as"),
    [(qdq.WeightSpec(4, 5), Types.INT4), (8, Types.INT8), (qdq.WeightSpec(12, 16), Types.INT16)],
)
def test_other_weights_are_widened_once_and_in_float32(weights, stored_as, path):
    model = qdq.prepare(nn.Linear(33, 7), weights=weights, activations=None)
    assert qdq.export_onnx(model, torch.randn(4, 33), path).max_difference < 1e-5
    assert stored(path)[0].data_type == stored_as
    assert optimized_op_types(path) in (["Gemm"], ["MatMul", "Add"])
    casts = [node for node in onnx.load(path).graph.node if node.op_type == "Cast"]
    assert Types.DOUBLE not in {node.attribute[0].i for node in casts}


@pytest.mark.parametrize("activations", [None, DYNAMIC])
def test_float_convolutions_widen_their_weights_once(activations, path):
    layers = nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(6, 4, 2, groups=2)
    model = qdq.prepare(nn.Sequential(*layers), activations=activations)
    qdq.export_onnx(model, torch.randn(2, 4, 5, 5), path, tolerance=1e-5)
    assert [each.data_type for each in stored(path)] == [Types.INT8] * 2
    graph = optimized_graph(path).graph
    weights = [node.input[1] for node in graph.node if "Conv" in node.op_type]
    assert len(weights) == 2
    assert {each.name for each in graph.initializer}.issuperset(weights)


@pytest.mark.parametrize(
    ("weight_dtype", "stored_as"), [(None, Types.INT4), (torch.uint8, Types.UINT4)]
)
def test_packed_weights_reach_the_integer_kernels(weight_dtype, stored_as, path):
    x = torch.randn(4, 3, 5, 5)
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(45, 3))
    qdq.export_onnx(quantized_graph(model, x, weights=4), x, path, weight_dtype=weight_dtype)
    assert [(each.data_type, len(each.raw_data)) for each in stored(path)] == [(stored_as, 68)] * 2
    assert {"QLinearConv", "QGemm"} <= set(optimized_op_types(path))


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"activations": DYNAMIC}, "DynamicQuantizeMatMul"),
        (
            {"activations": DYNAMIC, "weights": qdq.WeightSpec(4, per_channel=False)},
            "DynamicQuantizeMatMul",
        ),
        ({"activations": PER_TOKEN}, "MatMulIntegerToFloat"),
        ({"activations": PER_TOKEN, "learn_ranges": True, "weights": 7}, "MatMulIntegerToFloat"),
        (
            {"activations": qdq.ActivationSpec(5, per_token=True, symmetric=True)},
            "MatMulIntegerToFloat",
        ),
        ({"activations": qdq.ActivationSpec(dynamic=True, symmetric=True)}, "MatMulIntegerToFloat"),
        ({"activations": qdq.ActivationSpec(6, dynamic=True)}, "MatMulIntegerToFloat"),
    ],
)
@pytest.mark.long
def test_dynamic_activations(options, kernel, path):
    model = qdq.prepare(nn.Sequential(nn.Linear(24, 24), nn.ReLU(), conv1d(24, 5)), **options)
    for name, parameter in model.named_parameters():
        parameter.data -= 0.05 * name.endswith("log_gain")
    x = torch.randn(2, 3, 24) * torch.tensor([[0], [1], [20]])
    qdq.export_onnx(model, x, path, tolerance=1e-5, dynamic_shapes=({0: "batch", 1: "length"},))
    assert optimized_op_types(path).count(kernel) == 2
    for other in x[:1, 1:2], torch.zeros(3, 24, 24), torch.rand(1, 5, 24):
        torch.testing.assert_close(run(path, other)[0], model(other), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"activations": DYNAMIC}, 1),
        ({"activations": 8}, 1),
        ({"activations": None, "weights": qdq.WeightSpec(4, 16)}, 1),
        ({"activations": None, "weights": qdq.WeightSpec(8, 16)}, 1),
        ({"activations": None, "weights": qdq.WeightSpec(3, 7)}, 2),
        ({"activations": None, "weights": 12}, 1),
    ],
)
@pytest.mark.long
def test_embeddings_and_ties(options, copies, path):
    model = nn.Sequential(nn.Embedding(50, 41, padding_idx=0), nn.Linear(41, 50, bias=False))
    model[1].weight = model[0].weight
    ids = torch.arange(50).view(5, 10)
    model = quantized(model, ids, embeddings=True, **options)
    qdq.export_onnx(model, ids, path, tolerance=1e-5)
    large = [each for each in onnx.load(path).graph.initializer if math.prod(each.dims) > 1000]
    assert len(large) == copies
    assert Types.FLOAT not in {each.data_type for each in large}


def test_embedding_gives_the_same_bits(path):
    model = qdq.prepare(nn.Embedding(9, 5), weights=qdq.WeightSpec(4, 2), embeddings=True)
    assert qdq.export_onnx(model, torch.tensor(3), path).max_difference == 0
    assert op_types(path).index("Gather") < op_types(path).index("Cast")


@pytest.mark.parametrize(
    ("bits", "cpu", "types"),
    [
        (8, "any", [Types.INT8, Types.UINT8, Types.UINT8]),
        (7, "any", [Types.INT8] * 3),
        (8, "vnni", [Types.INT8] * 3),
    ],
)
@pytest.mark.long
def test_weights_are_int8_wherever_that_is_safe(bits, cpu, types, path):
    layers = nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 1), nn.Flatten(), nn.Linear(128, 8)
    model, x = nn.Sequential(*layers), torch.rand(4, 32, 4, 4) / 9 + 1
    for parameter in model.parameters():
        parameter.data.uniform_(0.9, 1)  # With such inputs, every pair of products is large.
    qdq.export_onnx(quantized_graph(model, x, weights=bits), x, path, cpu=cpu, tolerance=1e-5)
    assert [each.data_type for each in stored(path)] == types
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("activations", [8, DYNAMIC, PER_TOKEN])
@pytest.mark.long
def test_saturation_is_named_with_the_way_out(activations, path):
    layer, x = nn.Linear(64, 8), torch.rand(16, 64)
    layer.weight.data.uniform_(0.9, 1)
    model = quantized(layer, x, activations=activations)
    assert qdq.export_onnx(model, x, path, weight_dtype=torch.int8, verify=False) is None
    if (run(path, x)[0] - model(x)).abs().max() < 1:
        pytest.skip("this CPU does not saturate")
    path.unlink()
    with pytest.raises(RuntimeError, match=r"no VNNI.*weights=7.*cpu='vnni'"):
        qdq.export_onnx(model, x, path, weight_dtype=torch.int8)
    assert not list(path.parent.iterdir())


@pytest.mark.exhaustive
@pytest.mark.slow
def test_file_of_over_two_gigabytes(path):
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(10)))
    overrides = {"[2-9]": None}
    model = qdq.prepare(model, activations=DYNAMIC, overrides=overrides, inplace=True)
    assert qdq.export_onnx(model, torch.randn(2, 8192), path).max_difference < 1e-3
    assert sum(each.stat().st_size for each in path.parent.iterdir()) > 2**31
    assert run(path, torch.ones(2, 8192))[0].isfinite().all()
