"""An export says how far the model is from the float one, and warns of a ruined one."""

import warnings

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, perceptron, quantized_graph
from refinable import uneven_block

pytest.importorskip("ai_edge_litert", reason="needs the litert extra")


@pytest.mark.long
@pytest.mark.parametrize("export", [qdq.export_litert, qdq.export_onnx])
def test_a_ruined_model_warns_until_it_is_refined(export, path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    model, x = uneven_block(nn.ReLU, spread=500), torch.randn(32, 4, 6, 6)
    quantized = quantized_graph(model, x, target="litert")
    with pytest.warns(UserWarning, match=r"far from the float one.*layer is '[02]'.*refine"):
        assert export(quantized, x, path, verify=False) is None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*far from")
        result = export(qdq.refine(quantized, x.split(8)), x, path)
    expected = (quantized(x) - model(x)).norm() / (model(x) - model(x).mean()).norm()
    assert result.from_float == pytest.approx(expected.item(), 1e-3)
    assert f"Error from float: {result.from_float:.1%}" in str(result)


@pytest.mark.parametrize(
    "last",
    [lambda y: y.argmax(1), lambda y: y > 0, lambda y: ((y * 20).sigmoid() * 255).round().byte()],
)
def test_a_model_that_returns_no_floats_warns_and_can_be_refined(last, tflite):
    model, x = uneven_block(nn.ReLU, spread=500), torch.randn(32, 4, 6, 6)
    model[-1].bias = nn.Parameter(-model(x).mean((0, 2, 3)))
    quantized = quantized_graph(model.append(Forward(lambda m, y: last(y))), x, target="litert")
    with pytest.warns(UserWarning, match="far from the float one"):
        before = qdq.export_litert(quantized, x, tflite).from_float
    qdq.refine(quantized, x.split(8))
    assert quantized(x).dtype == model(x).dtype
    assert qdq.export_litert(quantized, x, tflite).from_float < before / 3


def test_near_scores_that_swap_places_are_no_damage(tflite):
    def best_rows(m, x):
        return x[m.score(x)[:, 0].topk(100).indices]

    x = torch.randn(1000, 4)
    model = Forward(best_rows, score=nn.Linear(4, 1))
    assert qdq.export_litert(quantized_graph(model, x, target="litert"), x, tflite).from_float == 0


def test_there_is_no_float_model_after_training_or_converting(tflite):
    x = torch.randn(4, 8)
    quantized = quantized_graph(perceptron(), x, target="litert")
    assert qdq.export_litert(qdq.convert(quantized), x, tflite).from_float is None
    quantized[0].weight.data += 0.1
    assert qdq.export_litert(quantized, x, tflite).from_float is None
