"""How a quantizer's state is loaded, and how it knows that it has a range."""

import io

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torch_qdq as qdq
from models import (
    assert_state_is,
    calibrate,
    perceptron,
    quantized,
    state_of,
)
from support import assert_same_bits
from torch_qdq.nn import FakeQuantize, QuantizeAndDequantize


def test_part_of_a_quantizers_state_is_an_error():
    model = qdq.prepare(perceptron())
    state = state_of(model)
    del state["0.input_quantizer.scale"]
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.input_quantizer\.scale"):
        model.load_state_dict(state)


@pytest.mark.parametrize("options", [{"target": "litert"}, {"activations": 4}])
def test_ranges_for_other_codes_are_refused(options):
    state = quantized(perceptron(), torch.randn(4, 8)).state_dict()
    with pytest.raises(RuntimeError, match=r"0.input_quantizer.codes is \[0, 255\] in the state"):
        qdq.prepare(perceptron(), **options).load_state_dict(state)


def test_ranges_that_arrive_without_loading_are_used():
    model, x = qdq.prepare(perceptron()), torch.randn(4, 8)
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(calibrate(model, x))
    assert_same_bits(average(x), model(x))


def test_zero_points_are_refused_by_a_symmetric_grid():
    model, x = perceptron(), torch.randn(32, 8)
    symmetric = quantized(model, x, activations=qdq.ActivationSpec(8, symmetric=True))
    affine, expected = quantized(model, x, target="litert"), symmetric(x)
    with pytest.raises(RuntimeError, match=r"2\.input_quantizer\.zero_point is not 0"):
        symmetric.load_state_dict(affine.state_dict())
    assert_same_bits(symmetric[2].input_quantizer.zero_point, torch.zeros(1).int())

    calibrate(symmetric, x)
    affine.load_state_dict(symmetric.state_dict())  # A symmetric grid is an affine one too.
    torch.testing.assert_close(affine(x), expected)


def learned_blocks(size):
    return FakeQuantize(
        axis=1, block_size=size, range_shape=(2, 2), per_call=True, learn_range=True
    )


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        (FakeQuantize(axis=0, range_shape=4), FakeQuantize(axis=1, range_shape=4), "axis and"),
        (learned_blocks(4), learned_blocks(5), r"block_size are \(1, 4\) in the state dict"),
        (QuantizeAndDequantize().set_range(-1, 1), FakeQuantize(), "input_max is in the state"),
    ],
    ids=["axis", "blocks", "class"],
)
def test_state_for_another_kind_of_grid_is_refused(source, destination, message):
    torch.save(nn.Sequential(source).state_dict(), file := io.BytesIO())
    before = state_of(destination)
    with pytest.raises(RuntimeError, match=message):
        nn.Sequential(destination).load_state_dict(torch.load(io.BytesIO(file.getvalue())), False)
    assert_state_is(destination, before)


@pytest.mark.parametrize(
    ("saved", "loading", "key"),
    [
        ({}, {"activations": qdq.ActivationSpec(per_token=True)}, "0.input_quantizer.scale"),
        ({"activations": None, "learn_ranges": True}, {"activations": None}, "log_gain"),
    ],
)
def test_state_that_would_be_dropped_is_unexpected(saved, loading, key):
    state = quantized(perceptron(), torch.randn(4, 8), **saved).state_dict()
    with pytest.raises(RuntimeError, match=f"Unexpected key.*{key}"):
        qdq.prepare(perceptron(), **loading).load_state_dict(state)


TRACERS = {
    "eager": lambda model, x: model,
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict_export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "inductor": lambda model, x: torch.compile(model, fullgraph=True),
}
each_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


@pytest.mark.usefixtures("fresh_compiler")
@each_tracer
def test_graph_uses_ranges_that_arrived_without_loading(trace):
    model = qdq.prepare(nn.Sequential(nn.Linear(8, 8), QuantizeAndDequantize()))
    model[1].label, x = 'A "label" that C++ would not take \\', torch.randn(4, 8)
    average = AveragedModel(model)
    average.update_parameters(calibrate(model, x))
    torch.testing.assert_close(trace(average, x)(x), model(x))


@pytest.mark.usefixtures("fresh_compiler")
@each_tracer
def test_graph_with_no_range_says_so(trace):
    x = torch.randn(4, 8)
    with pytest.raises(RuntimeError, match="quantizer of layer '0' has no range yet"):
        trace(qdq.prepare(perceptron()), x)(x)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("cls", [FakeQuantize, QuantizeAndDequantize])
@pytest.mark.parametrize("how", ["eager", "compile"])
def test_range_that_was_overwritten_by_none_is_not_used(cls, how):
    average, x = AveragedModel(cls().set_range(-1, 1)), torch.ones(3)
    average.update_parameters(cls())
    with pytest.raises((RuntimeError, ValueError), match=r"no range|Invalid range|scale must be"):
        TRACERS[how](average, x)(x)
    assert not average.module.is_ready


@pytest.mark.parametrize("cls", [FakeQuantize, QuantizeAndDequantize])
def test_ensemble_under_vmap(cls):
    members, x = [cls().set_range(-size, size) for size in (1, 2)], torch.randn(9)
    _, buffers = torch.func.stack_module_state(members)
    outputs = torch.vmap(lambda state: torch.func.functional_call(cls(), state, x))(buffers)
    assert_same_bits(outputs, torch.stack([each(x) for each in members]))
