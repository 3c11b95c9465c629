"""Weights with zero points reach the same kernels as those without, in files about as small."""

import math

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, quantized, quantized_graph
from onnx_support import onnx, optimized_op_types

pytestmark = pytest.mark.long

Types = onnx.TensorProto
DYNAMIC, PER_TOKEN = qdq.ActivationSpec(dynamic=True), qdq.ActivationSpec(per_token=True)


def asymmetric(*args, **options):
    return qdq.WeightSpec(*args, symmetric=False, **options)


def lopsided(model):
    """Each row gets a zero point of its own."""
    for weight in (each.data for each in model.parameters() if each.dim() > 1):
        shifts = torch.randn(len(weight), *[1] * (weight.dim() - 1))
        weight += weight.std() * (shifts + 1.5)
    return model


def stored(path, suffix):
    return [each for each in onnx.load(path).graph.initializer if each.name.endswith(suffix)]


class Branches(nn.ModuleList):
    """One export serves many settings."""

    def forward(self, x):
        return [each(x) for each in self]


def overrides_of(specs):
    return {str(index): {"weights": each} for index, each in enumerate(specs)}


def branches(layers, specs):
    return lopsided(Branches(layers)), overrides_of(specs)


def conv1d(inputs, outputs):
    utilities = pytest.importorskip("transformers.pytorch_utils", reason="needs transformers")
    return utilities.Conv1D(outputs, inputs)


@pytest.mark.parametrize(("inputs", "new_layer"), [(256, conv1d), (203, nn.Linear)])
def test_weight_only_runs_as_matmul_n_bits(inputs, new_layer, path):
    specs = [asymmetric(*each) for each in [(4, 16), (8, 32), (3, 48), (6, 48), (4, 1024), (2,)]]
    specs.append(asymmetric(4, per_channel=False))
    model, overrides = branches([new_layer(inputs, 24) for _ in specs], specs)
    model = qdq.prepare(model, activations=None, overrides=overrides)
    assert qdq.export_onnx(model, torch.randn(2, 3, inputs), path).max_difference < 1e-5
    ops = optimized_op_types(path)
    assert ops.count("MatMulNBits") == len(specs)
    assert set(ops) <= {"MatMulNBits", "Add", "Reshape"}
    for index, spec in enumerate(specs):
        (zero_points,) = stored(path, f"{index}.weight_zero_point")
        count = 24 * math.ceil(inputs / (spec.block_size or inputs))
        assert len(zero_points.raw_data) == count // (2 if spec.num_bits <= 4 else 1)


def test_widened_weights_have_zero_points_as_small_as_their_codes(path):
    specs = [asymmetric(4, 5), asymmetric(8), asymmetric(12, 16), asymmetric(4)]
    layers = [*(nn.Linear(33, 7) for _ in range(3)), nn.ConvTranspose1d(4, 6, 2, groups=2)]
    model, overrides = branches(layers, specs)
    model = qdq.prepare(model, activations=None, overrides=overrides)
    assert qdq.export_onnx(model, torch.randn(2, 4, 33), path).max_difference < 1e-5
    types = [each.data_type for each in stored(path, "weight_zero_point")]
    assert types == [Types.INT4, Types.INT8, Types.INT16, Types.INT4]
    assert "Cast" not in optimized_op_types(path)


@pytest.mark.parametrize(
    ("activations", "kernel"),
    [(8, "QGemm"), (DYNAMIC, "DynamicQuantizeMatMul"), (PER_TOKEN, "MatMulIntegerToFloat")],
)
def test_integer_kernels_do_not_saturate(activations, kernel, path):
    specs = [asymmetric(8), asymmetric(7), asymmetric(4), asymmetric(8, per_channel=False)]
    layers = {str(index): nn.Linear(64, 8) for index in range(len(specs))}
    for layer in layers.values():  # With such inputs, most pairs of products are large.
        layer.weight.data.uniform_(0.9, 1)[:, 0] = -torch.rand(8)
    x = torch.rand(4, 2, 5, 64) / 9 + 1
    x[..., 1] = -torch.rand(4, 2, 5) / 4
    model = Forward(lambda m, x: [each(x[i]) for i, each in enumerate(m.children())], **layers)
    model = quantized(model, x, activations=activations, overrides=overrides_of(specs))
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert optimized_op_types(path).count(kernel) == len(specs)
    types = [each.data_type for each in stored(path, "weight_codes")]
    assert types == [Types.UINT8, Types.INT8, Types.INT4, Types.UINT8]


def test_convolutions_with_one_zero_point_run_in_integers(path):
    layers = nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 1)
    model, x = nn.Sequential(*layers), torch.rand(4, 32, 4, 4) / 9 + 1
    for parameter in model.parameters():
        parameter.data.uniform_(0.9, 1)
    model = quantized_graph(model, x, weights=asymmetric(per_channel=False))
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert optimized_op_types(path).count("QLinearConv") == 2


def test_convolution_with_many_zero_points_stays_in_float_between_grids(path):
    model = lopsided(nn.Sequential(*(nn.Conv1d(4, 4, 2, bias=False) for _ in range(3))))
    x, overrides = torch.randn(2, 4, 9), {"1": {"activations": None}}
    model = quantized_graph(model, x, weights=asymmetric(), overrides=overrides)
    qdq.export_onnx(model, x, path, tolerance=1e-5)
    assert optimized_op_types(path).count("QLinearConv") == 2
    assert qdq.convert(model).float_ops == [("1", "its channels have different zero points")]


def test_embeddings_give_the_same_bits(path):
    specs = [asymmetric(*each) for each in [(8,), (4,), (4, 16), (3, 7), (8, 16), (8, 7), (12,)]]
    specs.append(asymmetric(per_channel=False))
    model, overrides = branches([nn.Embedding(9, 41) for _ in specs], specs)
    model = qdq.prepare(model, embeddings=True, overrides=overrides)
    assert qdq.export_onnx(model, torch.arange(9).view(3, 3), path).max_difference == 0


def test_tied_weight_is_stored_once(path):
    model = lopsided(nn.Sequential(nn.Embedding(50, 41), nn.Linear(41, 50, bias=False)))
    model[1].weight = model[0].weight
    ids = torch.arange(50).view(5, 10)
    model = qdq.prepare(model, weights=asymmetric(4, 16), activations=None, embeddings=True)
    qdq.export_onnx(model, ids, path, tolerance=1e-5)
    large = [each for each in onnx.load(path).graph.initializer if math.prod(each.dims) > 1000]
    assert len(large) == 1
