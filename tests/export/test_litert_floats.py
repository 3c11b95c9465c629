"""Ops that stay in float run in float in a .tflite file, or are refused by name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from litert_support import each_target, op_names, run, tensor_types
from models import Forward, Residual, quantized_graph, with_random_statistics

pytestmark = pytest.mark.long


def after_a_layer(function, **members):
    """All but the layer is in float."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), Forward(function, **members))
    x = torch.randn(3, 3, 8, 9)
    return quantized_graph(model.eval(), x, target="litert", overrides={"*": None, "0": 8}), x


def with_a_mask_made_in_place(x):
    mask = torch.ones(x.size(-1))
    before = x * mask
    mask[:2] = 0
    return before + x * mask


FAMILIES = {
    "norms": lambda m, x: (
        F.layer_norm(x, [6, 7]),
        F.group_norm(x, 2, m.gain, m.gain),
        F.instance_norm(x),
        F.rms_norm(x, [7]),
        F.normalize(x),
        x.var(1),
        x.std((2, 3), correction=0, keepdim=True),
    ),
    "activations": lambda m, x: [
        function(x)
        for function in (
            *(F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.relu6, F.hardsigmoid),
            *(F.hardswish, F.leaky_relu, F.logsigmoid, F.softsign, torch.tanh, torch.square),
            lambda x: F.prelu(x, m.gain),
            lambda x: F.glu(x, 1),
            lambda x: x.log_softmax(1),
        )
    ],
    "arithmetic": lambda m, x: (
        1 - x,
        2 / (x.abs() + 1),
        torch.add(x, x.flip(1), alpha=0.3),
        (x.abs() + 1) ** 1.5,
        x.clamp(x.mean(), None),
        x % 0.37,
        x.relu().rsqrt().clamp(max=9),
        with_a_mask_made_in_place(x),
        x.masked_fill((x > 0.1) & ~(x >= 0.5), -3),
        (x > 0).float() * x.size(1),
    ),
    "reductions": lambda m, x: (
        x.sum(),
        x.max(1),
        x.amin((1, 3)),
        x.argmax(),
        x.cumsum(2),
        x.logsumexp(1),
        (x > 1).any(2),
    ),
    "windows": lambda m, x: (
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 2, ceil_mode=True),
        F.avg_pool3d(x, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, (4, 3)),
        F.max_pool2d(x, 3, 2, 1),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x, size=(9, 4), mode="bicubic"),
        F.pad(x, (1, 0, 0, 2), value=0.7),
    ),
    "products": lambda m, x: (
        F.scaled_dot_product_attention(x, x, x),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.scaled_dot_product_attention(x, x, x, x[..., :6] > 0.3),
        torch.einsum("bchw,bcvw->bhv", x, x),
        F.linear(x, x[0, 0], x[0, 0, :, 0]),
        x.movedim(1, -1) @ m.gain,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_float_ops(family, tflite):
    quantized, x = after_a_layer(FAMILIES[family], gain=nn.Parameter(torch.randn(4)))
    qdq.export_litert(quantized, x, tflite)
    expected = tree_leaves(qdq.convert(quantized)(x))
    torch.testing.assert_close(run(tflite, "litert", x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_plain_integers(dtype, tflite):
    """LiteRT would take the narrow ones for codes."""

    def function(m, x):
        a = (x * 50).int().to(dtype)
        b, narrow = a.flip(1), a.to(torch.int8)
        reduced = a.sum(1, dtype=dtype), a.amax(1), a.any(1), (a > 0).amin(1), narrow.argmax(1)
        return a + b, a - b, a * b, a % 7, narrow // 3, a.abs(), a.sign(), a.relu(), *reduced

    quantized, x = after_a_layer(function)
    qdq.export_litert(quantized, x, tflite, verify=False)
    expected = qdq.convert(quantized)(x)
    torch.testing.assert_close(run(tflite, "litert", x), list(expected), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"batch_first": True, "bidirectional": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 48, "bias": False}),
        (nn.GRU, {"batch_first": True, "bidirectional": True, "num_layers": 2}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers_are_unrolled_and_their_weights_are_codes(kind, options, tflite):
    model, x = kind(256, 128, **options).eval(), torch.randn(2, 3, 256)
    quantized = quantized_graph(model, x, target="litert")
    assert qdq.export_litert(quantized, x, tflite).max_difference < 1e-5
    x = torch.randn(5, 3, 256) if options.get("batch_first") else x
    torch.testing.assert_close(run(tflite, "litert", x), tree_leaves(model(x)), atol=0.02, rtol=0)
    assert tflite.stat().st_size < 0.35 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x.erf(), "at '1': aten.erf"),
        (lambda m, x: x.relu().sort(1)[0], "at '1': aten.sort"),
        (lambda m, x: x.double().sin(), "aten.to in torch.float64"),
        (lambda m, x: x + torch.rand_like(x), "aten.rand_like with torch's random numbers"),
        (lambda m, x: F.dropout(x, training=True), "aten.dropout with torch's random numbers"),
        (lambda m, x: F.conv2d(x, x[:2]), "with a weight that depends on the input"),
        (lambda m, x: x.float().tan().softmax(1), "aten.tan"),
        (lambda m, x: x.long() // 2, "aten.floor_divide in torch.int64"),
        (lambda m, x: x * x.max().item(), "at '1.item': aten.item"),
        (lambda m, x: x.diagonal().mul_(2).sum() + x, "no slice"),
    ],
)
def test_ops_that_litert_lacks(function, message, tflite):
    quantized, x = after_a_layer(function)
    tflite.write_text("before")
    with pytest.raises(NotImplementedError, match=message):
        qdq.export_litert(quantized, x, tflite)
    assert tflite.read_text() == "before"


@each_target
@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({"activations": None}, {"INT8"}),
        ({"activations": None, "weights": 4}, {"INT4"}),
        ({"weights": None}, {"INT8"}),
        ({"weights": qdq.WeightSpec(4, block_size=4)}, {"INT8"}),
        ({"weights": 12}, {"INT8"}),
        ({"overrides": {"branch": None, "head": 16}}, {"INT16"}),
    ],
    ids=["weights_only", "int4_weights_only", "activations_only", "blocks", "wide", "mixed"],
)
def test_layers_in_float(options, types, target, tflite):
    x = torch.randn(8, 3, 8, 8)
    quantized = quantized_graph(with_random_statistics(Residual()), x, target=target, **options)
    qdq.export_litert(quantized, x, tflite)
    assert types <= tensor_types(tflite)
    expected = quantized(x)
    assert (run(tflite, target, x)[0] - expected).abs().max() <= 0.03 * expected.abs().max()


@each_target
@pytest.mark.parametrize("activations", [8, 16])
def test_transformer_encoder(activations, target, tflite):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(30, 16), encoder, nn.Linear(16, 3)).eval()
    tokens = torch.randint(30, (8, 6))
    quantized = quantized_graph(model, tokens, target=target, activations=activations)
    agreement = qdq.export_litert(quantized, tokens[:2], tflite)
    assert agreement.total == 2 * 6 * 3
    assert op_names(tflite).count("FULLY_CONNECTED") == 9
    assert (run(tflite, target, tokens)[0] - model(tokens)).std() < 0.05 * model(tokens).std()


@each_target
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_distilbert_with_padding(attention, target, tflite):
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=16, n_layers=1, n_heads=2, hidden_dim=32, attn_implementation=attention
    )
    model = transformers.DistilBertModel(config).eval()
    batch = {"input_ids": torch.randint(30, (3, 6)), "attention_mask": torch.ones(3, 6).long()}
    quantized = quantized_graph(model, batch, target=target)
    qdq.export_litert(quantized, batch, tflite)
    batch["attention_mask"][1:, 4:] = 0
    expected = qdq.convert(quantized)(**batch).last_hidden_state
    torch.testing.assert_close(run(tflite, target, *batch.values())[0], expected, atol=0.01, rtol=0)
