"""What a graph cannot do raises a clear error, and no override is ignored."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, perceptron, quantized_graph

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.norm, self.head = perceptron(nn.GELU), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward_features(self, x):
        return self.norm(self.blocks(x))

    def forward(self, x):
        return self.head(self.forward_features(x))


@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_submodule_with_quantized_ops_cannot_be_called(duplicate):
    model = Backbone()
    quantized = duplicate(quantized_graph(model, X, overrides={"head": None}))
    for call, name in [
        (quantized.forward_features, "blocks"),
        (quantized.blocks[0], "blocks.0"),
        (quantized.blocks[1].forward, "blocks.1"),
    ]:
        with pytest.raises(RuntimeError, match=f"Layer '{name}' was called directly.*use prepare"):
            call(X)
    features = model.forward_features(X)
    assert torch.equal(quantized.head(quantized.norm(features)), model.head(model.norm(features)))
    assert torch.equal(quantized.blocks[0].weight, model.blocks[0].weight)


def test_submodule_that_refers_to_the_model_can_be_copied():
    quantized = quantized_graph(Backbone(), X)
    quantized.head.owners = [quantized]
    assert torch.equal(copy.deepcopy(quantized.head).owners[0](X), quantized(X))


def test_submodule_of_a_stored_graph_cannot_be_called():
    stored = torch.load(Path(__file__).parents[1] / "stored/0.2/graphs.pt", weights_only=False)
    with pytest.raises(RuntimeError, match="Layer '0' was called directly"):
        stored["models"]["refined"][0](stored["input"])


@pytest.mark.parametrize("layer", [nn.Linear(4, 3), nn.Identity(), None])
def test_replaced_layer_is_named(layer):
    quantized = quantized_graph(Backbone(), X)
    quantized.head = layer
    with pytest.raises(RuntimeError, match=r"Layer 'head' was replaced.*prepare_graph again"):
        quantized(X)


@pytest.mark.parametrize("activation", [nn.GELU, nn.Sigmoid])
def test_tables_false_leaves_a_function_in_float(activation):
    model = perceptron(activation)
    quantized = quantized_graph(model, X, overrides={"*": {"tables": False}})
    assert quantized.float_ops == [("1", "left in float by request")]
    assert torch.equal(quantized(X), quantized_graph(model, X, overrides={"1": None})(X))
    for again in 8, {"activations": 8, "weights": 8}:
        assert not qdq.prepare_graph(model, X, overrides={"*": None, "[012]": again}).float_ops


@pytest.mark.parametrize("outputs", [False, True])
def test_outputs_says_whether_a_linear_returns_codes(outputs):
    quantized = quantized_graph(perceptron(), X, overrides={"2": {"outputs": outputs}})
    assert (quantized[2].linear.output_quantizer is not None) == outputs
    torch.testing.assert_close(qdq.convert(quantized)(X), quantized(X), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("options", "outputs"), [({"target": "litert"}, False), ({"activations": None}, True)]
)
def test_outputs_that_the_kernel_cannot_give(options, outputs):
    with pytest.raises(ValueError, match=f"overrides has outputs={outputs} for '2'"):
        qdq.prepare_graph(perceptron(), X, overrides={"2": {"outputs": outputs}}, **options)


@pytest.mark.parametrize("hold", [nn.Buffer, torch.clone])
def test_a_state_that_is_assigned_for_the_next_call(hold):
    def forward(m, x):
        m.last = m.linear(x) + m.last
        return m.last

    model = Forward(forward, linear=nn.Linear(4, 4), last=hold(torch.zeros(2, 4)))
    with pytest.raises(RuntimeError, match="keeps a state in 'last'"):
        qdq.prepare_graph(model, torch.randn(2, 4))


def _streaming(m, x):
    y, m.last = m.lstm(x, m.last)
    return y


def _difference(m, x):
    before, m.last = getattr(m, "last", x), x
    return m.linear(x - before)


def _history(m, x):
    m.last.append(x)
    return m.linear(sum(m.last))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("forward", "start"),
    [(_streaming, {"last": None}), (_difference, {}), (_history, {"last": []})],
)
def test_a_state_that_starts_as_nothing(forward, start):
    model = Forward(forward, lstm=nn.LSTM(4, 4, batch_first=True), linear=nn.Linear(4, 4), **start)
    with pytest.raises(RuntimeError, match="keeps a state in 'last'"):
        qdq.prepare_graph(model, torch.randn(2, 1, 4))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_cache_and_a_stored_result_are_no_state():
    def forward(m, x):
        m.ramp = torch.arange(4).to(x) + x.new_ones(4) if m.ramp is None else m.ramp
        m.last = m.linear(x + m.ramp)
        return m.last + m.last

    model, x = Forward(forward, linear=nn.Linear(4, 4), ramp=None, last=None), torch.randn(8, 4)
    torch.testing.assert_close(quantized_graph(model, x)(x), model(x), atol=0.1, rtol=0)
