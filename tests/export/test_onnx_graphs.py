"""Models from prepare_graph run as integers in ONNX Runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from models import Forward, Residual, calibrate, quantized_graph, with_random_statistics
from networks import NETWORKS
from onnx_support import onnx, op_types, optimized_graph, optimized_op_types, run
from random_graphs import random_graph

# Of the optimized graph. All others would compute in float.
TAKING_FLOATS = {"QuantizeLinear", "Shape"}


def float_ops(path):
    """Those that read a float which has been codes before."""
    floats, found = set(), []
    for node in optimized_graph(path).graph.node:
        reads_float = not floats.isdisjoint(node.input) and node.op_type not in TAKING_FLOATS
        found += [node.op_type] * reads_float
        if (
            reads_float
            or node.op_type == "DequantizeLinear"
            or (node.op_type == "QGemm" and len(node.input) < 8)
        ):
            floats.update(node.output)
    return sorted(found)


@pytest.mark.long
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_networks(name, path):
    model, shape = NETWORKS[name]()
    x, other = torch.randn(16, *shape), torch.randn(5, *shape)
    quantized = calibrate(qdq.prepare_graph(model, x[:1]), x)
    qdq.export_onnx(quantized, x[:1], path)
    assert float_ops(path) == (["ConvTranspose", "Resize"] if name == "unet" else [])
    expected = model(other)
    assert (run(path, other)[0] - expected).std() < 0.08 * expected.std()
    graph = onnx.load(path).graph
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert onnx.TensorProto.DOUBLE not in {each.data_type for each in graph.initializer}


@pytest.mark.long
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 30)) for seed in range(200)],
)
@pytest.mark.slow
def test_random_graphs(seed, path):
    model, inputs = random_graph(seed)
    quantized = calibrate(qdq.prepare_graph(model, inputs(1 + seed % 3)), inputs(16))
    qdq.export_onnx(quantized, inputs(3), path)
    onnx.checker.check_model(path, full_check=True)
    pairs = zip(run(path, *inputs(16)), tree_leaves(model(*inputs(16))), strict=True)
    for actual, expected in pairs:
        assert (actual - expected).square().mean().sqrt() <= 0.05 * expected.abs().max() + 1 / 512


@pytest.mark.long
@pytest.mark.parametrize("family", ["ViT", "DistilBert"])
def test_transformers_have_every_weight_in_integers(family, path):
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    if family == "ViT":
        config = transformers.ViTConfig(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            image_size=32,
        )
        model = transformers.ViTForImageClassification(config)
        batch = {"pixel_values": torch.randn(3, 3, 32, 32)}
    else:
        config = transformers.DistilBertConfig(
            vocab_size=30, dim=16, n_layers=1, n_heads=2, hidden_dim=32
        )
        model = transformers.DistilBertForSequenceClassification(config)
        batch = {"input_ids": torch.randint(30, (3, 6)), "attention_mask": torch.ones(3, 6).long()}
    qdq.export_onnx(quantized_graph(model.eval(), batch), batch, path)
    linears = sum(isinstance(each, nn.Linear) for each in model.modules())
    assert optimized_op_types(path).count("QGemm") == linears


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda m, x: x - x.flip(1), "QLinearAdd"),
        (lambda m, x: x * m.gain, "QLinearMul"),
        (lambda m, x: x.mean(1, keepdim=True), "QLinearGlobalAveragePool"),
        (lambda m, x: x.softmax(1), "QLinearSoftmax"),
        (lambda m, x: (x @ x.mT).tanh(), "QLinearMatMul"),
        (lambda m, x: F.pad(x, (1, 2, 1, 0)).clamp(max=0.2), "Pad"),
        (lambda m, x: F.max_pool2d(x, 2).clamp(0.1, 0.3), "Clip"),
        (lambda m, x: m.linear(x).relu().sigmoid(), "QGemm"),
    ],
)
@pytest.mark.long
def test_ops_stay_in_integers(function, kernel, path):
    members = {"gain": nn.Parameter(torch.randn(6, 6)), "linear": nn.Linear(6, 3)}
    model = nn.Sequential(nn.Conv2d(3, 4, 3), Forward(function, **members))
    x = torch.randn(4, 3, 8, 8)
    qdq.export_onnx(quantized_graph(model, x), x, path, tolerance=1e-5)
    assert kernel in optimized_op_types(path)
    assert float_ops(path) == []


@pytest.mark.parametrize(
    ("options", "export_options"),
    [
        ({"weights": 4, "activations": 4, "learn_ranges": True}, {}),
        ({"activations": qdq.ActivationSpec(symmetric=True)}, {}),
        (
            {"activations": qdq.ActivationSpec(symmetric=True), "weights": 7},
            {"weight_dtype": torch.int8},
        ),
        ({"activations": 16}, {}),
        ({"activations": None}, {}),
        ({"activations": qdq.ActivationSpec(dynamic=True)}, {}),
        ({"weights": None}, {}),
        ({"weights": qdq.WeightSpec(per_channel=False)}, {"cpu": "vnni"}),
        ({"target": "litert"}, {}),
        ({"overrides": {"0.branch": None, "0.add": 16, "2": None}}, {}),
    ],
    ids=[
        "narrow",
        "symmetric",
        "signed",
        "wide",
        "weights_only",
        "dynamic",
        "activations_only",
        "per_tensor",
        "litert",
        "mixed",
    ],
)
@pytest.mark.long
def test_options(options, export_options, path):
    layers = Residual(), nn.SiLU(), nn.Softmax(1), nn.Linear(5, 3)
    x = torch.randn(4, 3, 8, 8)
    quantized = quantized_graph(with_random_statistics(nn.Sequential(*layers)), x, **options)
    qdq.export_onnx(quantized, x, path, tolerance=1e-4, **export_options)
    types = {each.data_type for each in onnx.load(path).graph.initializer}
    assert onnx.TensorProto.DOUBLE not in types
    assert "Placeholder" not in op_types(path)


@pytest.mark.long
@pytest.mark.parametrize("shapes", [None, ({0: "batch"},)], ids=["graph", "layers"])
def test_free_size_of_one_is_not_written_into_the_file(shapes, path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.Sequential(layer).eval(), torch.randn(3, 5, 8)
    if shapes is None:
        prepared = qdq.prepare_graph(model, x[:1])
    else:
        prepared = qdq.prepare(model, overrides={"0.self_attn": None})
    qdq.export_onnx(calibrate(prepared, x), x[:1], path, dynamic_shapes=shapes)
    torch.testing.assert_close(run(path, x)[0], prepared(x), atol=0.05, rtol=0)
    assert onnx.load(path).graph.output[0].type.tensor_type.shape.dim[0].dim_param


@pytest.mark.long
def test_a_size_keeps_its_name_beside_one_that_starts_with_it(path):
    x, shapes = torch.randn(2, 3, 8), ({0: "n_rows", 1: "n"},)
    qdq.export_onnx(quantized_graph(nn.Linear(8, 8), x, dynamic_shapes=shapes), x, path)
    sizes = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    assert [each.dim_param for each in sizes] == ["n_rows", "n", ""]


def test_size_that_the_graph_has_fixed_cannot_be_freed(path):
    x = torch.randn(2, 3, 8)
    quantized = quantized_graph(nn.Linear(8, 8), x)
    with pytest.raises(ValueError, match="dynamic_shapes frees dimension 1 of input"):
        qdq.export_onnx(quantized, x, path, dynamic_shapes=({1: "length"},))
