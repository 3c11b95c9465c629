"""What prepare_graph returns is still the user's model."""

import collections
import copy
import inspect
import io
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_qdq as qdq
from models import (
    Forward,
    Output,
    Residual,
    assert_state_is,
    calibrate,
    perceptron,
    quantized_graph,
    report,
    state_of,
    switched_off,
    with_random_statistics,
)
from support import assert_same_bits
from torch_qdq.integer.freeze import freeze

Pair = collections.namedtuple("Pair", "first second")


class Tagger(nn.Module):
    """Has ties, constants, dropout, a region without gradients and a name that is no identifier."""

    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(20, 8), nn.Dropout(0.5)
        self.parts = nn.ModuleDict({"in": nn.Linear(8, 8), 'a-"b': nn.GELU()})
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.offsets = torch.randn(8)

    def forward(self, ids, extra=None, *, gain=1.0):
        with torch.no_grad():
            positions = torch.arange(ids.size(1), device=ids.device).to(self.head.weight.dtype)
        x = self.embedding(ids) + positions[:, None] / 9 + self.offsets
        x = self.dropout(self.parts['a-"b'](self.parts["in"](x)))
        x = x if extra is None else x + extra["shift"]
        return Output({"pair": Pair(x, [ids.size(0), "text", None])}, self.head(x) * gain)


@pytest.fixture
def ids():
    return torch.randint(20, (4, 5))


@pytest.fixture
def tagger(ids):
    return quantized_graph(Tagger().eval(), ids, learn_ranges=True)


def test_same_class_names_ties_and_structure(ids):
    model = Tagger()
    model.dropout.eval()
    state = state_of(model)
    quantized = quantized_graph(model, ids)
    assert_state_is(model, state)
    assert type(model) is Tagger and len(list(model.modules())) == 7  # noqa: PT018
    assert isinstance(quantized, Tagger)
    assert (quantized.training, quantized.dropout.training) == (True, False)
    assert inspect.signature(quantized.forward) == inspect.signature(model.forward)
    assert list(dict(quantized.named_parameters())) == list(dict(model.named_parameters()))
    assert quantized.head.weight is quantized.embedding.weight is not model.head.weight
    quantized.load_state_dict(state)

    actual, expected = switched_off(quantized)(ids), model(ids)
    assert (type(actual), type(actual.other["pair"])) == (Output, Pair)
    assert actual.other["pair"].second == [4, "text", None]
    torch.testing.assert_close(actual.logits, expected.logits)


def test_arguments_may_be_spelled_in_any_way(ids):
    shift = torch.randn(4, 5, 8)
    quantized = quantized_graph(Tagger().eval(), {"gain": 2, "extra": {"shift": shift}, "ids": ids})
    expected = quantized(ids, {"shift": shift}, gain=2.0).logits
    assert torch.equal(quantized(extra={"shift": shift}, ids=ids, gain=2).logits, expected)
    with pytest.raises(TypeError, match=r"traced with extra\['shift'\], and needs it"):
        quantized(ids, gain=2)
    with pytest.raises(ValueError, match="traced with gain=2, but got 3"):
        quantized(ids, {"shift": shift}, gain=3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, ids: m(ids, gain=2), TypeError, "traced without gain"),
        (lambda m, ids: m(ids, ids=ids), TypeError, "two values for the argument 'ids'"),
        (lambda m, ids: m(ids.numpy()), TypeError, "ids must be a tensor"),
        (lambda m, ids: m(ids[0]), ValueError, r"ids must have the shape \[any, 5\]"),
        (lambda m, ids: m(ids[:, :3]), ValueError, "pass dynamic_shapes"),
    ],
)
def test_other_arguments_are_refused(call, error, message, tagger, ids):
    assert torch.equal(tagger(ids, None, gain=1).logits, tagger(ids).logits)
    with pytest.raises(error, match=message):
        call(tagger, ids)


@pytest.mark.parametrize("traced", [1, 3])
def test_batch_size_is_free(traced):
    model, x = with_random_statistics(Residual()), torch.randn(7, 3, 8, 8)
    quantized = switched_off(qdq.prepare_graph(model, x[:traced]))
    for batch in x[:0], x[:1], x, x.to(memory_format=torch.channels_last):
        torch.testing.assert_close(quantized(batch), model(batch))


def test_model_that_fixes_its_batch_size():
    model, x = Forward(lambda m, x: m.layer(x.view(1, 8)), layer=nn.Linear(8, 2)), torch.ones(2, 8)
    quantized = switched_off(qdq.prepare_graph(model, x[:1]))
    torch.testing.assert_close(quantized(x[:1]), model(x[:1]))
    with pytest.raises(ValueError, match=r"must have the shape \[1, 8\]"):
        quantized(x)


@pytest.mark.parametrize(
    "shapes",
    [({0: "batch", 1: "length"},), {"ids": [torch.export.Dim.AUTO, torch.export.Dim("n", max=9)]}],
)
def test_dynamic_shapes(shapes, ids):
    model = Tagger().eval()
    quantized = switched_off(qdq.prepare_graph(model, ids[:1], dynamic_shapes=shapes))
    torch.testing.assert_close(quantized(ids[:, :2]).logits, model(ids[:, :2]).logits)
    if isinstance(shapes, dict):
        with pytest.raises(ValueError, match=r"\[any, 0 to 9\]"):
            quantized(ids.repeat(1, 2))


def test_each_dropout_follows_its_module(tagger, ids):
    def drops():
        return not torch.equal(tagger(ids).logits, tagger(ids).logits)

    expected = tagger(ids).logits
    assert not drops()
    tagger.dropout.train()
    assert drops()
    assert tagger.train() is tagger and drops()  # noqa: PT018
    tagger.dropout.eval()
    assert torch.equal(tagger(ids).logits, expected)


def test_what_only_training_does():
    def function(m, x):
        hidden = m.first(x).relu()
        if not m.training:
            return m.last(x + hidden)
        return m.last(x + hidden * torch.ones_like(x[:, :1]).bernoulli_(m.keep)), m.auxiliary(
            hidden
        )

    layers = {name: nn.Linear(8, 8) for name in ("first", "last", "auxiliary")}
    x = torch.randn(64, 8)
    always, seldom = (
        quantized_graph(Forward(function, keep=p, **layers).eval(), x) for p in (1.0, 0.5)
    )
    expected = always(x)
    assert torch.equal(always.train()(x)[0], expected)
    main, auxiliary = seldom.train()(x)
    assert 16 < (main == expected).all(1).sum() < 48
    assert auxiliary.shape == (64, 8)
    assert "only in train mode" in dict(seldom.float_ops)["auxiliary"]


@pytest.mark.parametrize("draw", [lambda: torch.rand([]), random.random, np.random.rand])
def test_train_mode_that_cannot_be_traced_keeps_dropout(draw, capsys):
    def function(m, x):
        return x if m.training and draw() < 0.1 else m.dropout(m.layer(x))

    model, x = Forward(function, layer=nn.Linear(8, 8), dropout=nn.Dropout()), torch.randn(9, 8)
    with pytest.warns(UserWarning, match="cannot be traced in train mode"):
        quantized = quantized_graph(model, x)
    assert (quantized(x) == 0).sum() > 20 > (quantized.eval()(x) == 0).sum()
    assert "def forward" not in capsys.readouterr().err


def test_train_mode_that_fixes_the_batch_size_is_not_used():
    model = Forward(lambda m, x: m.layer(x) / (len(x) if m.training else 1), layer=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="fixes a size that is free in eval mode"):
        qdq.prepare_graph(model, torch.randn(4, 8))


def test_training_learns_weights_and_ranges():
    x, model = torch.randn(64, 3, 8, 8), with_random_statistics(Residual())
    wanted = model(x).detach()
    quantized = quantized_graph(model, x, weights=3, activations=3, learn_ranges=True).train()
    optimizer, losses = torch.optim.Adam(quantized.parameters(), 3e-3), []
    for _ in range(30):
        losses.append(F.mse_loss(quantized(x), wanted))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    gains = [each for name, each in quantized.named_parameters() if name.endswith("log_gain")]
    assert len(gains) == 8
    assert all(each.any() for each in gains)


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_stand_alone(duplicate, tagger, ids):
    expected, other = tagger(ids).logits, duplicate(tagger)
    for tensor in tagger.state_dict().values():
        tensor.zero_()
    assert torch.equal(other(ids).logits, expected)
    assert other.head.weight is other.embedding.weight
    assert not torch.equal(other.train()(ids).logits, expected)


def test_state_dict_has_the_ranges_once(tagger, ids):
    fresh = qdq.prepare_graph(Tagger().eval(), ids, learn_ranges=True)
    with pytest.raises(RuntimeError, match=r"quantizer of layer '\w+' has no range yet"):
        fresh(ids)
    fresh.load_state_dict(reloaded(tagger.state_dict()))
    fresh.eval_constant_0.copy_(tagger.offsets)  # The model keeps it out of its state.
    assert torch.equal(fresh(ids).logits, tagger(ids).logits)
    ranges = [each.data_ptr() for name, each in tagger.state_dict().items() if "quantizer" in name]
    assert len(ranges) == len(set(ranges))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_another_dtype_and_device(dtype, tagger, ids, device):
    expected = tagger(ids).logits
    actual = tagger.to(device, dtype)(ids.to(device)).logits
    assert (actual.dtype, actual.device.type) == (dtype, device.type)
    assert (actual.cpu() - expected).abs().max() < 0.05 * expected.abs().max()
    assert tagger.to("meta")(ids.to("meta")).logits.is_meta


def test_hooks_of_the_model_run_once(ids):
    model, x = perceptron(), torch.randn(4, 8)
    model.register_forward_hook(lambda module, args, output: output + 1)
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    torch.testing.assert_close(switched_off(qdq.prepare_graph(model, x))(x), model(x))


def test_branches_and_graph_modules():
    def function(m, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.layer(x),))

    x = torch.rand(4, 8)
    for model in Forward(function, layer=nn.Linear(8, 8)), torch.fx.symbolic_trace(perceptron()):
        quantized = copy.deepcopy(calibrate(qdq.prepare_graph(model, x), x, -x))
        for batch in x, -x:
            assert 0 < (quantized(batch) - model(batch)).abs().max() < 0.03


def test_callers_modes_play_no_part():
    model, x = perceptron(), torch.randn(4, 8)
    with torch.inference_mode(), torch.autocast("cpu"):
        quantized = qdq.prepare_graph(model, x.clone())
    calibrate(quantized, x)(x).sum().backward()
    assert quantized[0].weight.grad.any()
    assert torch.equal(quantized(x), quantized_graph(model, x)(x))


@pytest.mark.parametrize("training", [False, True])
def test_compiles_as_one_graph(training, fresh_compiler):
    x = torch.randn(4, 3, 8, 8)
    model = nn.Sequential(with_random_statistics(Residual()), nn.Tanh())
    quantized = quantized_graph(model, x, learn_ranges=True).train(training)
    compiled = torch.compile(quantized, fullgraph=True, backend="aot_eager")
    results = [
        [(y := each(x)), *torch.autograd.grad(y.sum(), list(quantized.parameters()))]
        for each in (compiled, quantized)
    ]
    torch.testing.assert_close(*results)


def test_compiles_with_containers(tagger, ids, fresh_compiler):
    compiled = torch.compile(tagger, fullgraph=True, backend="eager")
    assert torch.equal(compiled(ids).logits, tagger(ids).logits)


def test_frozen_graph_has_the_same_bits_and_reads_no_weight():
    x = torch.randn(4, 3, 8, 8)
    quantized = quantized_graph(nn.Sequential(with_random_statistics(Residual()), nn.PReLU()), x)
    frozen = freeze(quantized)
    frozen[0].stem.weight = frozen[0].stem_norm.weight = frozen[1].weight = None
    assert_same_bits(frozen(x), quantized(x).detach())


@pytest.mark.long
def test_transformers_outputs_labels_and_padding():
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=16, n_layers=1, n_heads=2, hidden_dim=32
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    mask = (torch.arange(6) < torch.tensor([[6], [3], [2]])).long()
    batch = {"input_ids": torch.randint(30, (3, 6)), "attention_mask": mask, "labels": mask[:, 2]}
    quantized = quantized_graph(model, batch)
    actual, expected = quantized(**batch), model(**batch)
    assert (type(actual), list(actual)) == (type(expected), ["loss", "logits"])
    torch.testing.assert_close(actual.logits, expected.logits, atol=0.003, rtol=0)
    assert quantized.config.dim == 16
    assert "distilbert.transformer.layer.0.ffn.lin1" in str(report(quantized, batch))

    state = state_of(quantized)
    calibrate(quantized, batch | {"input_ids": batch["input_ids"] * mask})
    name = "distilbert.transformer.layer.0.ffn.lin1.linear.output_quantizer.scale"
    torch.testing.assert_close(quantized.state_dict()[name], state[name])


def returning(function):
    return Forward(lambda m, x: function(m.layer(x)), layer=nn.Linear(8, 8))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"model": returning(lambda y: y if y.sum() > 0 else -y)},
            RuntimeError,
            r"(?s)model cannot be traced.*torch_qdq\.prepare quantizes",
        ),
        ({"model": returning(lambda y: (y, object()))}, RuntimeError, r"output\[1\] is a object"),
        ({"model": nn.Flatten()}, ValueError, "no op that the target can run"),
        ({"model": qdq.prepare(perceptron())}, ValueError, "prepared already"),
        ({"model": nn.Sequential(qdq.nn.FakeQuantize())}, ValueError, "has a quantizer already"),
        ({"model": nn.LazyLinear(2)}, ValueError, "lazy parameter"),
        ({"model": len}, TypeError, "model must be an nn.Module"),
        ({"example_args": "text"}, TypeError, "example_args must be a tensor"),
        ({"example_args": (object(),)}, TypeError, "input is a object"),
        ({"example_args": (1,)}, ValueError, "example_args must hold a tensor"),
        ({"example_args": {"x": torch.ones(8)}}, TypeError, "cannot take example_args"),
        ({"example_args": torch.ones(2, 7)}, RuntimeError, "cannot be traced with example_args"),
        ({"dynamic_shapes": {"x": None}}, ValueError, r"dynamic_shapes must be .*\['input'\]"),
        ({"dynamic_shapes": ({2: "n"},)}, ValueError, "dimensions of input, which has 2"),
        ({"dynamic_shapes": ({0: 1.5},)}, ValueError, "dynamic_shapes must map"),
        ({"dynamic_shapes": ({1: "n"},)}, RuntimeError, "a size that dynamic_shapes leaves free"),
        ({"target": "tpu"}, ValueError, "target must be"),
        ({"weights": 1}, ValueError, "weights must be"),
        ({"overrides": ["0"]}, TypeError, "overrides must be"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        qdq.prepare_graph(**{"model": perceptron(), "example_args": torch.ones(2, 8)} | arguments)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="model is TorchScript"):
        qdq.prepare_graph(torch.jit.script(perceptron()), torch.ones(2, 8))


@pytest.mark.parametrize("again", [qdq.prepare, qdq.prepare_graph, qdq.fold_batch_norm])
def test_prepared_graph_is_not_prepared_again(again, tagger, ids):
    with pytest.raises(ValueError, match="prepared already"):
        again(tagger) if again is qdq.prepare else again(tagger, ids)
