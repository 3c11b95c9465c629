"""A frozen model holds integers, and computes what the simulation does."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import (
    assert_state_is,
    perceptron,
    quantized,
    state_of,
)
from support import assert_same_bits
from torch_qdq.integer.freeze import freeze


@pytest.mark.parametrize(
    "options",
    [
        {"tables": True, "outputs": True, "learn_ranges": True},
        {"tables": True, "activations": 16, "target": "litert"},
        {"weights": qdq.WeightSpec(4, 3), "activations": qdq.ActivationSpec(per_token=True)},
    ],
)
def test_same_bits_without_the_float_weights(options):
    x = torch.randn(2, 4, 8)
    layers = perceptron(nn.GELU), nn.ConvTranspose1d(4, 6, 2, groups=2)
    model = quantized(nn.Sequential(*layers), x, **options)
    for name, parameter in model.named_parameters():
        parameter.data += 0.05 * name.endswith("log_gain")
    state, expected = state_of(model), model(x)
    frozen = freeze(model)
    assert_state_is(model, state)
    for layer in frozen[0][0], frozen[0][2], frozen[1]:
        assert layer.stored_weight.codes.dtype == torch.int8
        assert layer.stored_weight.num_bits == layer.weight_quantizer.num_bits
        layer.weight = layer.bias = None
    assert_same_bits(frozen(x), expected)
