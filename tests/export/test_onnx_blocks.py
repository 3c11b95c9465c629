"""Activations with a range for each block, which MatMulNBits finds by itself."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward
from onnx_support import onnx, op_types, optimized_graph, run
from torch_qdq import ActivationSpec, WeightSpec

BLOCKS = ActivationSpec(8, block_size=32)
SCHEME = {"weights": WeightSpec(4, 32), "activations": BLOCKS}


def conv1d(inputs, outputs):
    utilities = pytest.importorskip("transformers.pytorch_utils", reason="needs transformers")
    return utilities.Conv1D(outputs, inputs)


def kernels(path):
    """The block and the accuracy level of each MatMulNBits that the runtime runs."""
    nodes = [each for each in optimized_graph(path).graph.node if each.op_type == "MatMulNBits"]
    options = [{each.name: each.i for each in node.attribute} for node in nodes]
    return [(each["block_size"], each.get("accuracy_level", 0)) for each in options]


def assert_runs_as_simulated(path, model, x):
    """Rounding the input moves the output by about 2e-3 of its largest value."""
    expected = model(x)
    atol = 1e-5 * float(expected.detach().abs().max()) if x.numel() else 0
    torch.testing.assert_close(run(path, x)[0], expected, atol=atol, rtol=0)


def test_layer_is_one_kernel_on_the_float_input(path):
    model = qdq.prepare(nn.Sequential(nn.Linear(64, 24, bias=False)), **SCHEME)
    x = torch.randn(2, 3, 64) * torch.tensor([[0], [1], [20]])
    qdq.export_onnx(model, x, path, tolerance=1e-5, dynamic_shapes=({0: "batch", 1: "length"},))
    assert op_types(path) == ["MatMulNBits"]
    assert kernels(path) == [(32, 4)]
    for other in x, x[:1, 1:2], x[:0], torch.zeros(3, 9, 64):
        assert_runs_as_simulated(path, model, other)


@pytest.mark.parametrize(
    ("weights", "block", "inputs", "new_layer"),
    [
        (WeightSpec(4, 32), 32, 96, conv1d),
        (WeightSpec(4, 16), 16, 37, nn.Linear),
        (WeightSpec(4, 32), 32, 7, nn.Linear),
        (WeightSpec(8, 256), 256, 300, nn.Linear),
        (WeightSpec(4, 64, symmetric=False), 64, 150, nn.Linear),
        (WeightSpec(8, 32, symmetric=False), 32, 70, conv1d),
        (WeightSpec(3, 96, symmetric=False), 32, 200, nn.Linear),
        (WeightSpec(4, 100), 32, 100, nn.Linear),
        (WeightSpec(8), 128, 200, nn.Linear),
        (WeightSpec(6, per_channel=False), 32, 64, nn.Linear),
    ],
)
@pytest.mark.long
def test_kernel_takes_weights_with_one_grid_in_each_block(weights, block, inputs, new_layer, path):
    activations, x = ActivationSpec(8, block_size=block), torch.randn(5, inputs)
    layer = nn.Sequential(new_layer(inputs, 21))
    model = qdq.prepare(layer, weights=weights, activations=activations, learn_ranges=True)
    qdq.export_onnx(model, x, path, tolerance=1e-5, dynamic_shapes=({0: "batch"},))
    assert kernels(path) == [(block, 4)]
    assert "ReduceMax" not in op_types(path)
    for other in x, x[:1]:
        assert_runs_as_simulated(path, model, other)


def test_largest_codes_do_not_saturate(path):
    layer, x = nn.Linear(64, 8), torch.rand(16, 64) / 9 + 1
    layer.weight.data.uniform_(0.9, 1)
    model = qdq.prepare(layer, weights=WeightSpec(8, 32), activations=BLOCKS)
    qdq.export_onnx(model, x, path, verify=False)
    assert_runs_as_simulated(path, model, x)


@pytest.mark.parametrize(
    ("weights", "activations", "expected"),
    [
        (WeightSpec(4, 16), BLOCKS, [(16, 0)]),
        (WeightSpec(4, 48), BLOCKS, [(16, 0)]),
        (WeightSpec(4, 48), ActivationSpec(8, block_size=48), [(16, 0)]),
        (WeightSpec(4, 32), ActivationSpec(8, block_size=8), [(32, 0)]),
        (WeightSpec(4, 32), ActivationSpec(6, block_size=32), [(32, 0)]),
        (WeightSpec(4, 32), ActivationSpec(12, block_size=32), [(32, 0)]),
        (WeightSpec(12, 32), BLOCKS, []),
        ("e4m3", BLOCKS, []),
        (None, BLOCKS, []),
    ],
)
@pytest.mark.long
def test_other_blocks_are_rounded_by_standard_ops(weights, activations, expected, path):
    model = qdq.prepare(nn.Sequential(nn.Linear(100, 9)), weights=weights, activations=activations)
    x = torch.randn(2, 3, 100)
    qdq.export_onnx(model, x, path, tolerance=1e-5, dynamic_shapes=({0: "batch"},))
    assert kernels(path) == expected
    assert_runs_as_simulated(path, model, torch.randn(5, 3, 100))


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{"axis": 0}, {"narrow_range": False}, {"learn_range": True}, {"round_mode": "HALF_UP"}],
)
def test_users_own_rule_is_not_left_to_the_kernel(options, path):
    model, x = qdq.prepare(nn.Linear(64, 9), **SCHEME), torch.randn(40, 64)
    usual = {"symmetric": True, "narrow_range": True, "axis": -1, "block_size": 32}
    model.input_quantizer = qdq.nn.FakeQuantize(per_call=True, **usual | options)
    for gain in model.input_quantizer.parameters():
        gain.data -= 0.05
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert kernels(path) == [(32, 0)]


@pytest.mark.long
def test_portable_file_has_standard_ops_alone(path):
    model, x = qdq.prepare(nn.Linear(40, 9), **SCHEME), torch.randn(3, 40)
    qdq.export_onnx(model, x, path, portable=True, tolerance=1e-5)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}


@pytest.mark.long
def test_convolutions_and_outputs(path):
    layers = nn.Conv2d(40, 36, 2), nn.ConvTranspose2d(36, 4, 2), nn.Flatten(), nn.Linear(36, 40)
    model, x = qdq.prepare(nn.Sequential(*layers), outputs=True, **SCHEME), torch.randn(2, 40, 3, 3)
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert kernels(path) == [(32, 4)]


@pytest.mark.long
def test_graph_whose_layers_share_an_input(path):
    layers = {"gate": nn.Linear(64, 40), "up": nn.Linear(64, 40), "down": nn.Linear(40, 8)}
    model = Forward(lambda self, x: self.down(self.gate(x).sigmoid() * self.up(x)), **layers)
    x = torch.randn(4, 64)
    qdq.export_onnx(qdq.prepare_graph(model, x, **SCHEME), x, path, tolerance=1e-5)
    assert kernels(path) == [(32, 4)] * 3
    assert "ReduceMax" not in op_types(path)


@pytest.mark.long
def test_refined_language_model(path):
    from held_models import language_model, tokens

    model, ids = qdq.prepare(language_model("llama"), **SCHEME), tokens()
    qdq.refine(model, [ids, tokens()], progress=False)
    qdq.export_onnx(model, ids, path, tolerance=1e-5)
    assert kernels(path) == [(32, 4)] * 15


@pytest.mark.long
@pytest.mark.parametrize("symmetric", [False, True])
def test_tied_embedding_is_stored_once(symmetric, path):
    model = nn.Sequential(nn.Embedding(50, 70), nn.Linear(70, 50, bias=False))
    model[1].weight, weights = model[0].weight, WeightSpec(4, 32, symmetric=symmetric)
    model = qdq.prepare(model, weights=weights, activations=BLOCKS, embeddings=True)
    qdq.export_onnx(model, torch.arange(50), path, tolerance=1e-5)
    assert kernels(path) == [(32, 4)]
    assert sum(each.name.endswith("_codes") for each in onnx.load(path).graph.initializer) == 1


@pytest.mark.long
def test_fused_experts_are_multiplied_in_float(path):
    from held_models import language_model, tokens

    model = language_model("mixtral")
    model.set_experts_implementation("batched_mm")  # The float model exports only so.
    qdq.export_onnx(qdq.prepare(model, all_weights=True, **SCHEME), tokens(), path, tolerance=1e-5)
    assert kernels(path) == [(32, 4)] * 5  # Those of the attention and the head.


@pytest.mark.long
def test_attention_projections(path):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    model = qdq.prepare(layer, all_weights=True, **SCHEME)
    qdq.export_onnx(model, torch.randn(2, 5, 32), path, tolerance=1e-5)
    assert kernels(path) == [(32, 4)] * 4


def identity(width):
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data = torch.eye(width)
    return qdq.prepare(layer, **SCHEME)


def test_codes_are_the_runtimes_except_near_a_tie(path):
    model, x = identity(64), torch.randn(2**14, 64) * torch.randn(2**14, 1).mul(3).exp()
    qdq.export_onnx(model, x, path, verify=False)
    steps = model.input_quantizer.step_sizes(x)
    differs = (run(path, x)[0] / steps).round() != model.input_quantizer.quantize(x)
    assert differs.sum() < 20
    assert (((x.double() / steps)[differs].abs().frac() - 0.5).abs() < 3e-5).all()


def test_check_passes_if_every_value_is_near_a_tie(path):
    x = (torch.randint(-127, 127, (64, 32)) + 0.5).index_fill(1, torch.tensor(0), 127)
    model = nn.Sequential(identity(32), qdq.prepare(nn.Linear(32, 8), **SCHEME))
    result = qdq.export_onnx(model, x * torch.rand(64, 1).add(1), path, tolerance=1e-5)
    assert result.max_difference > 0.1  # The kernel has met some of them otherwise.


def test_check_fails_if_the_runtime_does_not_round(path, monkeypatch):
    monkeypatch.setattr("torch_qdq.export.onnx.products._INT8_ACCURACY", 1)
    with pytest.raises(RuntimeError, match="first diverges from the simulation"):
        qdq.export_onnx(identity(64), torch.randn(4, 64), path)
