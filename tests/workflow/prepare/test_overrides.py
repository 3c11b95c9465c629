"""Which layers an override reaches, and what it changes in them."""

import numpy as np
import pytest
from torch import nn

import torch_qdq as qdq
from models import (
    perceptron,
    quantized_names,
)


def test_overrides():
    model = nn.ModuleDict({"a": perceptron(), "b": perceptron(), "ab": nn.Linear(2, 2)})
    overrides = {"a": None, "*.2": {"weights": 4}, "b.0": 6}
    prepared = qdq.prepare(model, overrides=overrides)
    widths = {
        name: [each and each.num_bits for each in (layer.weight_quantizer, layer.input_quantizer)]
        for name in quantized_names(prepared)
        for layer in [prepared.get_submodule(name)]
    }
    assert widths == {"a.2": [4, None], "b.0": [6, 6], "b.2": [4, 8], "ab": [8, 8]}


BLOCKS = qdq.WeightSpec(4, block_size=4)
TOKENS = qdq.ActivationSpec(per_token=True)


@pytest.mark.parametrize(
    "options",
    [
        {"overrides": {"*": {"weights": BLOCKS, "activations": TOKENS}, "0": 3}},
        {"weights": BLOCKS, "activations": TOKENS, "overrides": {"0": np.int64(3)}},
        {"weights": None, "overrides": {"*": {"weights": BLOCKS, "activations": TOKENS}, "0": 3}},
        {"weights": BLOCKS, "activations": TOKENS, "overrides": {"*": None, "0": 3}},
    ],
)
def test_bare_width_changes_only_the_width(options):
    layer = qdq.prepare(perceptron(), **options)[0]
    assert (layer.weight_quantizer.num_bits, layer.weight_quantizer.block_size) == (3, 4)
    assert (layer.input_quantizer.num_bits, layer.input_quantizer.per_token) == (3, True)


@pytest.mark.parametrize(
    "options",
    [{"weights": None, "overrides": {"0": 3}}, {"overrides": {"*": {"weights": None}, "0": 3}}],
)
def test_bare_width_leaves_float_weights_in_float(options):
    layer = qdq.prepare(perceptron(), **options)[0]
    assert (layer.weight_quantizer, layer.input_quantizer.num_bits) == (None, 3)


def test_width_in_a_dict_is_a_whole_spec():
    layer = qdq.prepare(perceptron(), weights=BLOCKS, overrides={"0": {"weights": 8}})[0]
    assert (layer.weight_quantizer.num_bits, layer.weight_quantizer.block_size) == (8, None)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a.*", ["a.0", "a.2"]),
        ("a*", ["a.0", "a.2", "ab", "a[0]"]),
        ("*.2", ["a.2", "b.2"]),
        ("?.[0.1.2]", ["a.0", "a.2", "b.0", "b.2"]),
        ("a[0]", ["a[0]"]),
    ],
)
def test_patterns(pattern, expected):
    layers = {"a": perceptron(), "b": perceptron(), "ab": nn.Linear(2, 2), "a[0]": nn.Linear(2, 2)}
    overrides = {"*": None, pattern: 4}
    assert quantized_names(qdq.prepare(nn.ModuleDict(layers), overrides=overrides)) == expected
