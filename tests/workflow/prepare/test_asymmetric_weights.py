"""`WeightSpec(symmetric=False)`, from `prepare` to the simulation's results."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Residual, quantized, quantized_graph, quantized_names

ASYMMETRIC = qdq.WeightSpec(4, symmetric=False)
both = pytest.mark.parametrize("prepared", [quantized, quantized_graph])


def test_the_flag_is_checked():
    with pytest.raises(TypeError, match="symmetric"):
        qdq.WeightSpec(symmetric="no")


@both
@pytest.mark.parametrize(
    ("options", "convolution_is_symmetric"),
    [
        ({}, True),
        ({"activations": None}, False),
        ({"activations": qdq.ActivationSpec(dynamic=True)}, False),
        ({"weights": qdq.WeightSpec(4, per_channel=False, symmetric=False)}, False),
    ],
)
def test_which_weights_get_zero_points(prepared, options, convolution_is_symmetric):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(4, 2))
    model = prepared(model, torch.randn(2, 2, 5), **{"weights": ASYMMETRIC} | options)
    found = [
        (each.symmetric, each.quant_min, each.quant_max)
        for name, each in model.named_modules()
        if name.endswith("weight_quantizer")
    ]
    assert found == [(True, -7, 7) if convolution_is_symmetric else (False, -8, 7), (False, -8, 7)]


def test_bare_width_keeps_the_zero_points():
    model = qdq.prepare(Residual(), weights=ASYMMETRIC, overrides={"head": 3})
    assert (model.head.weight_quantizer.quant_min, model.head.weight_quantizer.quant_max) == (-4, 3)


@pytest.mark.parametrize("target", ["litert", "litert-reference"])
@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"weights": ASYMMETRIC}, "weights"),
        ({"overrides": {"head": {"weights": ASYMMETRIC}}}, "weights in overrides"),
    ],
)
def test_target_without_zero_points_refuses(target, options, argument):
    model, message = Residual().eval(), f"^{argument} has symmetric=False.* target '{target}' runs"
    with pytest.raises(ValueError, match=message):
        qdq.prepare(model, target=target, inplace=True, **options)
    assert quantized_names(model) == []
    with pytest.raises(ValueError, match=message):
        qdq.prepare_graph(model, torch.randn(2, 3, 4, 4), target=target, **options)
