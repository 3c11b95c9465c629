import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, Residual, perceptron, quantized, quantized_graph
from onnx_support import export, onnx, op_types, run

FP8 = {"weights": "e4m3", "activations": "e4m3"}


def stored_types(path):
    return {each.name: each.data_type for each in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(
    ("format", "stored"),
    [("e4m3", onnx.TensorProto.FLOAT8E4M3FN), ("e5m2", onnx.TensorProto.FLOAT8E5M2)],
)
def test_the_file_has_float8_pairs_and_the_same_bits(format, stored, tmp_path):
    # One input, so that no sum can come in another order.
    x, path = torch.randn(512, 1), tmp_path / "model.onnx"
    model = quantized(nn.Linear(1, 7, bias=False), x / 2, weights=format, activations=format)
    qdq.export_onnx(model, x, path)
    onnx.checker.check_model(path, full_check=True)
    assert stored_types(path)["weight_codes"] == stored
    assert [op_types(path).count(each) for each in ("QuantizeLinear", "DequantizeLinear")] == [1, 2]
    assert run(path, x)[0].equal(model(x))


def clamps_and_moves():
    def forward(self, x):
        x = self.second(nn.functional.max_pool2d(self.first(x).relu(), 2)).clamp(-0.1, 0.2)
        return self.head(self.middle(x.flatten(2).transpose(1, 2)).relu())

    layers = {"first": nn.Conv2d(3, 8, 3, bias=False), "second": nn.Conv2d(8, 8, 1)}
    return Forward(forward, **layers, middle=nn.Linear(8, 8, bias=False), head=nn.Linear(8, 4))


@pytest.mark.parametrize(
    "options",
    [
        FP8,
        FP8 | {"outputs": True, "learn_ranges": True},
        {"weights": "e4m3", "activations": None},
        {"weights": "e4m3", "activations": 8, "outputs": True},
        {"weights": 8, "activations": "e4m3", "outputs": True},
        {"weights": qdq.WeightSpec(4, block_size=4), "activations": "e4m3"},
        {
            "weights": qdq.WeightSpec(format="e4m3", block_size=3),
            "activations": qdq.ActivationSpec(format="e4m3", per_token=True),
            "learn_ranges": True,
        },
        {
            "weights": qdq.WeightSpec(format="e5m2", per_channel=False),
            "activations": qdq.ActivationSpec(format="e4m3", dynamic=True),
        },
        {"outputs": True, "overrides": {"second": "e4m3", "middle": "e4m3"}},
    ],
)
def test_the_runtimes_rewrites_change_nothing(options, tmp_path):
    x = torch.randn(4, 3, 8, 8)
    model = quantized(clamps_and_moves(), x, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("log_gain"):
            parameter.data.uniform_(-0.1, 0.1)
    check = qdq.export_onnx(model, x, tmp_path / "model.onnx")
    assert max(check.optimized.tensors.values()) < 1e-5


def test_a_graph_with_a_free_batch(tmp_path):
    x, path = torch.randn(4, 3, 8, 8), tmp_path / "model.onnx"
    model = quantized_graph(Residual().eval(), x, **FP8)
    qdq.export_onnx(model, x, path)
    nodes = onnx.load(path).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    products = [node for node in nodes if node.op_type in ("Conv", "Gemm")]
    assert [makers[each] for node in products for each in node.input[:2]] == [
        "DequantizeLinear"
    ] * 6
    torch.testing.assert_close(run(path, x[:3])[0], model(x[:3]), rtol=0, atol=0.02)
    assert list(stored_types(path).values()).count(onnx.TensorProto.FLOAT8E4M3FN) >= 3


def test_tied_embeddings_are_stored_once(tmp_path):
    model = nn.Sequential(
        nn.Embedding(20, 8), *perceptron()[:2], nn.Linear(16, 8), nn.Linear(8, 20)
    )
    model[-1].weight = model[0].weight
    tokens, path = torch.randint(20, (2, 5)), tmp_path / "model.onnx"
    qdq.export_onnx(quantized(model, tokens, embeddings=True, **FP8), tokens, path)
    assert sum(name.endswith("weight_codes") for name in stored_types(path)) == 3


@pytest.mark.parametrize(
    "before",
    [torch.relu, lambda x: x.clamp(-0.3, 0.4), lambda x: x.clamp(max=0.4).relu().T.flatten()],
)
def test_the_op_alone_keeps_a_clamp_before_it(before):
    def function(x):
        return qdq.fake_quantize_float(before(x), 0.01)

    x = torch.randn(4, 8)
    assert run(export(function, x), x)[0].equal(function(x))
