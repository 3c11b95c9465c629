"""Modules that read a layer's weight and do not call the layer."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import torch_qdq as qdq
from models import Forward


def _reading(self, x):
    x = self.called(x.to(self.called.weight)) + self.called.weight.new_ones(4)
    x = functional.linear(self.twin(x), weight=self.read.weight) @ self.normed.weight
    return self.both(x) + torch.cat([self.both.weight]).sum(0)


def reader():
    names = "called", "read", "normed", "both", "twin", "unreached"
    model = Forward(_reading, **{name: nn.Linear(4, 4) for name in names})
    model.twin.weight = model.called.weight
    parametrizations.weight_norm(model.normed)
    return qdq.prepare(model, weights=4, overrides={"twin": None}, activations=None)


@pytest.mark.filterwarnings("ignore:These layers saw no data")
def test_a_layer_that_calibrate_saw_read_is_not_packed():
    x = torch.randn(3, 4)
    quantized = qdq.calibrate(reader(), [x])
    with pytest.warns(UserWarning, match="not packed.*: 'read', 'normed', 'both'$"):
        converted = qdq.convert(quantized)
    assert all(hasattr(each, "packed_weight") for each in (converted.called, converted.unreached))
    torch.testing.assert_close(converted(x), quantized(x))


@pytest.mark.parametrize(
    "read",
    [
        lambda weight, x: x @ weight.T,
        lambda weight, x: x + weight[0],
        lambda weight, x: x * weight.data.sum(),
        lambda weight, x: functional.embedding(x.argmax(1), weight),
    ],
)
def test_a_read_that_no_run_has_shown_is_refused(read):
    model = Forward(lambda m, x: read(m.layer.weight, m.layer(x)), layer=nn.Linear(4, 4))
    converted = copy.deepcopy(qdq.convert(qdq.prepare(model, activations=None)))
    with pytest.raises(RuntimeError, match=r"Forward computes with.*calibrate.*all_weights=True"):
        converted(torch.randn(3, 4))


@pytest.mark.slow
def test_a_tracer_does_not_hide_such_a_read(fresh_compiler):
    converted, x = qdq.convert(reader()), torch.randn(3, 4)
    with pytest.raises(RuntimeError, match="without calling it"):
        torch.compile(converted, backend="eager")(x)
    with pytest.raises(RuntimeError, match="without calling it"):
        torch.export.export(converted, (x,))


def test_reads_that_the_simulation_had_no_part_in():
    model = Forward(lambda m, x: m.layer(x.to(m.layer.weight)), layer=nn.Linear(4, 4))
    converted, x, seen = qdq.convert(qdq.prepare(model, activations=None)), torch.randn(3, 4), []
    converted.layer.register_forward_hook(lambda layer, *_: seen.append(layer.weight.sum()))
    later = Forward(lambda m, x: m.inner(x) + m.inner.layer.weight.sum(), inner=converted)
    torch.testing.assert_close(later(x), converted(x) + seen[0])
    converted.register_forward_hook(lambda m, *_: seen.append(m.layer.weight.sum()))
    converted(x)
    converted.apply(lambda m: seen.append(m.layer.weight.sum()) if m is converted else None)
    assert len(set(map(float, seen))) == 1
    assert converted.layer.weight.type() == "torch.FloatTensor"


def _branching(self, x, reads):
    weight = self.layer.weight
    x = self.layer(x.to(weight.dtype).type_as(weight)) + weight.size(0)
    return x @ weight.T if reads else x


def test_a_compiled_graph_breaks_only_for_the_values(fresh_compiler):
    model, x = Forward(_branching, layer=nn.Linear(4, 4)), torch.randn(3, 4)
    converted = qdq.convert(qdq.calibrate(qdq.prepare(model, activations=None), [(x, False)]))
    compiled = torch.compile(converted, backend="eager", fullgraph=True)
    assert compiled(x, False).equal(converted(x, False))
    program = torch.export.export(converted, (x, False), strict=True)
    assert program.module()(x, False).equal(converted(x, False))
    with pytest.raises(RuntimeError, match="without calling it"):
        torch.compile(converted, backend="eager")(x, True)
    own = types.MethodType(lambda self: self.weight.norm(), converted.layer)
    assert torch.compile(own, backend="eager")() == own()
    later = Forward(lambda m, x: x @ m.inner.layer.weight, inner=converted)
    torch.testing.assert_close(torch.compile(later, backend="eager")(x), later(x))
