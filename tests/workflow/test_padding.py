"""Padded batches give the ranges and the report of the same tokens without padding."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_qdq as qdq
from models import (
    calibrate,
    perceptron,
    quantized,
    report,
)

LENGTHS = [2, 7, 4]
MASK = torch.arange(7) < torch.tensor(LENGTHS)[:, None]


def scales(model):
    return {name: each for name, each in model.state_dict().items() if name.endswith(".scale")}


def figures(found):
    """Those that a flipped tie in one of few tokens moves only a little."""
    local = {
        (layer.name, name): error.sqnr
        for layer in found.layers
        for name, error in layer.tensors.items()
    }
    return local | {(layer.name, "damage"): layer.damage for layer in found.layers}


def assert_padding_is_ignored(model, padded, unpadded, *, prepared=None, metric=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These layers stay in float")
        ours, theirs = (qdq.prepare(model, weights=4, **prepared or {}) for _ in range(2))
    calibrate(ours, padded, **options)
    calibrate(theirs, *unpadded)
    torch.testing.assert_close(scales(ours), scales(theirs), rtol=1e-4, atol=0)
    found, wanted = (
        report(ours, padded, metric=metric, **options),
        report(ours, *unpadded, metric=metric),
    )
    assert figures(found) == pytest.approx(figures(wanted), rel=0.02)


@pytest.mark.parametrize("head", ["BertModel", "BertForMaskedLM", "BertForQuestionAnswering"])
@pytest.mark.parametrize("is_positional", [False, True])
def test_bert(head, is_positional):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 11}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model, tokens = getattr(transformers, head)(config), torch.randint(1, 11, (3, 7)) * MASK
    model.get_input_embeddings().weight.data[0, 0] = 99  # An outlier, as padding often is.
    padded = {"input_ids": tokens, "attention_mask": MASK.long()}
    unpadded = [tokens[None, row, :length] for row, length in enumerate(LENGTHS)]
    assert_padding_is_ignored(
        model,
        tuple(padded.values()) if is_positional else padded,
        unpadded,
        prepared={"tables": True, "outputs": True},
    )


def test_encoders_mask_does_not_cover_a_decoder_of_the_same_length():
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    config = transformers.T5Config(
        vocab_size=11, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    model = transformers.T5ForConditionalGeneration(config)
    source, target = torch.randint(1, 11, (2, 3, 7))
    batch = {"input_ids": source * MASK, "attention_mask": MASK, "decoder_input_ids": target}
    unpadded = [
        {"input_ids": source[None, row, :length], "decoder_input_ids": target[None, row]}
        for row, length in enumerate(LENGTHS)
    ]
    found, wanted = (scales(calibrate(qdq.prepare(model), *each)) for each in ([batch], unpadded))
    for name in found:
        if not name.endswith(
            ("EncDecAttention.k.input_quantizer.scale", ".v.input_quantizer.scale")
        ):
            torch.testing.assert_close(found[name], wanted[name], rtol=1e-4, atol=0)


def tokens_with_loud_padding():
    x = torch.randn(3, 7, 8)
    x[~MASK] = functional.one_hot(torch.tensor(0), 8) * 99.0
    return x, [x[None, row, :length] for row, length in enumerate(LENGTHS)]


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_encoder(batch_first):
    x, unpadded = tokens_with_loud_padding()
    if not batch_first:
        x, unpadded = x.transpose(0, 1), [each.transpose(0, 1) for each in unpadded]
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    assert_padding_is_ignored(model, {"src": x, "src_key_padding_mask": ~MASK}, unpadded)


class Tagger(nn.Module):
    """With tokens that are flattened, and then with channels first."""

    def __init__(self):
        super().__init__()
        self.flat, self.pointwise = nn.Linear(8, 8), nn.Conv1d(8, 5, 1)

    def forward(self, x, attention_mask=None):
        return self.pointwise(self.flat(x.flatten(0, 1)).view_as(x).mT).mT


@pytest.mark.parametrize(
    "mask", [MASK, MASK.float(), MASK.float().log()], ids=["bool", "ones", "additive"]
)
def test_other_layouts_and_kinds_of_mask(mask):
    x, unpadded = tokens_with_loud_padding()
    assert_padding_is_ignored(Tagger(), (x, mask), unpadded, prepared={"outputs": True})


class Wrapping(nn.Module):
    def __init__(self, forward, batch_first=True):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.head, self.compute = nn.Linear(8, 2), forward

    def forward(self, x, mask, y=None):
        return self.compute(self, x, mask, y)


def test_head_of_a_wrapper_follows_the_mask_within():
    def forward(model, x, mask, y):
        return model.head(model.encoder(x, src_key_padding_mask=~mask))

    x, rows = tokens_with_loud_padding()
    unpadded = [(each, torch.ones(each.shape[:2]).bool()) for each in rows]
    assert_padding_is_ignored(Wrapping(forward), (x, MASK), unpadded)


def second_sequence(model, x, mask, y):
    return model.head(y) + model.encoder(x, src_key_padding_mask=~mask)[:, :1, :2]


def flattened_after_tokens_first(model, x, mask, y):
    model.encoder(x.transpose(0, 1), src_key_padding_mask=~mask)
    return model.head(x.flatten(0, 1))


@pytest.mark.filterwarnings("ignore:These layers stay in float")
@pytest.mark.parametrize("forward", [second_sequence, flattened_after_tokens_first])
def test_real_token_is_kept_where_the_mask_may_not_apply(forward):
    x, y = torch.randn(2, 3, 7, 8)
    x[1, 5], y[0, 6] = 99, 99
    batch = (x, MASK, y if forward is second_sequence else None)
    model = quantized(Wrapping(forward, batch_first=forward is second_sequence), batch)
    assert model.head.input_quantizer.scale > 99 / 255


def test_mask_that_is_true_at_the_padding_drops_nothing():
    x = torch.randn(3, 7, 8)
    x[0, 0] = 99
    assert quantized(Tagger(), (x, ~MASK)).flat.input_quantizer.scale > 99 / 255


def test_mask_that_the_model_never_sees():
    x, unpadded = tokens_with_loud_padding()
    assert_padding_is_ignored(perceptron(), x, unpadded, mask=lambda batch: batch[..., 0] != 99)


def test_masks_can_be_turned_off():
    x, _ = tokens_with_loud_padding()
    model = calibrate(qdq.prepare(Tagger()), (x, MASK), mask=lambda batch: None)
    assert model.flat.input_quantizer.scale > 99 / 255


def test_users_metric_sees_no_error_at_padding():
    x, _ = tokens_with_loud_padding()
    model = quantized(Tagger(), (x, MASK))
    assert 0 < report(model, (x, MASK), metric=lambda a, b: (a - b).abs().max()).damage < 0.1


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (MASK, TypeError, "mask must be callable"),
        (lambda batch: batch, ValueError, r"mask must return .* but got \[3, 7, 8\]"),
    ],
)
def test_errors(mask, error, message):
    with pytest.raises(error, match=message):
        calibrate(qdq.prepare(perceptron()), torch.ones(3, 7, 8), mask=mask)


class Masked(nn.Module):
    def __init__(self, function, inputs=8):
        super().__init__()
        self.layer, self.function = nn.Linear(inputs, inputs), function

    def forward(self, x, attention_mask):
        return self.function(self, x)


def top_of(model):
    return float(model.layer.input_quantizer(torch.tensor([1e4])))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.layer(x.transpose(0, 1).reshape(-1, 8)),
        lambda m, x: m.layer(x.transpose(0, 1)),
        lambda m, x: m.layer(x.flatten(0, 1).flip(0)).flip(0),
    ],
)
def test_tokens_in_any_order_are_kept_and_padding_is_not(function):
    x, mask = torch.rand(2, 3, 8), torch.tensor([[1, 0, 0], [1, 1, 1]])
    x[1, 0], x[0, 1:] = 100, 1000
    assert top_of(quantized(Masked(function), (x, mask))) == pytest.approx(100, rel=0.01)


def causal_mixing(m, x):
    m.layer.weight.data.tril_()
    return m.layer(x.mT).mT


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda m, x: m.layer(x + x.roll(-1, 1) / 1000), 8),
        (lambda m, x: m.layer(x).mean(1), 8),
        (lambda m, x: m.layer(x.flatten(1)), 24),
        (causal_mixing, 3),
        (lambda m, x: m.layer(x[:, :1].expand(-1, 3, -1).flip(0)), 8),
    ],
)
def test_no_real_value_is_dropped_where_padding_mixes_with_it(function, inputs):
    x, mask = torch.rand(2, 3, 8), torch.tensor([[1, 0, 0], [1, 1, 1]])
    x[0, 0] = 100
    assert top_of(quantized(Masked(function, inputs), (x, mask))) > 99


def test_experts_keep_each_real_token():
    from held_models import language_model

    model, ids = language_model("mixtral", num_hidden_layers=2), torch.randint(3, 64, (3, 7)) * MASK
    model.get_input_embeddings().weight.data[0, 0] = 99
    unpadded = [ids[None, row, :length] for row, length in enumerate(LENGTHS)]
    found, wanted = (
        scales(calibrate(qdq.prepare(model, all_weights=True), *batches))
        for batches in ([{"input_ids": ids, "attention_mask": MASK}], unpadded)
    )
    assert all(found[name] >= wanted[name] * (1 - 1e-5) for name in wanted)
    torch.testing.assert_close(*(each["lm_head.input_quantizer.scale"] for each in (found, wanted)))


def test_a_graph_and_a_model_in_bfloat16():
    x, _ = tokens_with_loud_padding()
    graph = calibrate(qdq.prepare_graph(Tagger(), (x, MASK)), (x, MASK))
    assert graph.flat.linear.input_quantizer.scale < 10 / 255
    assert (
        quantized(Tagger().bfloat16(), (x.bfloat16(), MASK)).flat.input_quantizer.scale < 10 / 255
    )


class Embedding(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.table, self.first, self.second = nn.Embedding(8, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.table.weight.data.uniform_()[0] = 100
        self.function = function

    def forward(self, input_ids, attention_mask):
        return self.function(self, self.table(input_ids.long()), attention_mask)

    def sees_token_0(self, mask, **options):
        ids = torch.where(mask == 0, 0, 2).int()
        model = calibrate(qdq.prepare(self, overrides={"table": None}), (ids, mask), **options)
        return [bool(each.input_quantizer.scale > 10 / 255) for each in (model.first, model.second)]


def both(m, x, mask):
    return m.first(x) + m.second(x)


def test_tokens_are_followed_through_a_copy():
    assert Embedding(both).sees_token_0(MASK) == [False, False]


def test_a_square_mask_may_be_a_causal_one():
    assert Embedding(both).sees_token_0(torch.ones(4, 4).tril()) == [True, True]


@pytest.mark.parametrize(("name", "counts"), [("score", True), ("loss", False)])
def test_padding_that_reaches_a_scalar_counts_unless_that_is_the_loss(name, counts):
    model = Embedding(lambda *call: {"hidden": (y := both(*call)), name: y.mean()})
    assert model.sees_token_0(MASK) == [counts, counts]


def test_a_head_for_training_has_padding_too():
    model = Embedding(lambda m, x, mask: both(m, x, mask) if m.training else m.first(x))
    assert model.sees_token_0(MASK, train_mode=True) == [False, False]
