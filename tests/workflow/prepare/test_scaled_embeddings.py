"""Subclasses of nn.Embedding that have a forward of their own."""

import copy
import pickle

import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import torch_qdq as qdq
from language_models import language_model, token_batches
from torch_qdq.packed.matrix import PackedMatrix

TOKENS = token_batches(1)[0]["input_ids"]


class Scaled(nn.Embedding):
    def forward(self, tokens, gain=3.0):
        return super().forward(tokens) * torch.tensor(gain).to(self.weight.dtype)


class Sliced(nn.Embedding):
    def forward(self, tokens):
        return torch.cat([self.weight, self.weight])[: tokens.size(1)] + self.weight[tokens]


def prepared(model, **options):
    return qdq.prepare(model, activations=None, **{"embeddings": True} | options)


@pytest.mark.parametrize("kind", [Scaled, Sliced])
def test_own_forward_runs_on_the_quantized_weight(kind, tmp_path):
    model = nn.Sequential(kind(96, 32))
    quantized = prepared(model)
    model[0].weight.data = quantized[0].simulated_parameters()[0].detach()
    expected = model(TOKENS)
    assert not model[0].weight.equal(quantized[0].weight)
    for each in quantized, pickle.loads(pickle.dumps(quantized)), qdq.convert(quantized):
        assert each(TOKENS).equal(expected)
        assert each[0](tokens=TOKENS).equal(expected)
    for each in model, quantized:
        each(TOKENS).sum().backward()
    torch.testing.assert_close(quantized[0].weight.grad, model[0].weight.grad)


@pytest.mark.long
def test_onnx_file_has_the_own_forward(tmp_path):
    quantized = prepared(nn.Sequential(Scaled(96, 32))).eval()
    qdq.export_onnx(quantized, TOKENS, path := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {session.get_inputs()[0].name: TOKENS.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), quantized(TOKENS))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiles():
    quantized = prepared(nn.Sequential(Scaled(96, 32)))
    for each in quantized, qdq.convert(quantized):
        assert torch.compile(each, backend="aot_eager")(TOKENS).equal(quantized(TOKENS))


def test_stays_in_float_unless_asked_for_or_with_further_parameters():
    model = nn.Sequential(Scaled(96, 32), nn.Linear(32, 4))
    assert type(prepared(model, embeddings=False)[0]) is Scaled
    model[0].extra = nn.Linear(32, 32)
    with pytest.warns(UserWarning, match="Scaled has a forward of its own"):
        assert type(prepared(model)[0]) is Scaled


@torch.no_grad()
def test_gemma_is_packed_once_and_saved(tmp_path, monkeypatch):
    quantized = prepared(language_model("gemma3_text"), target="gguf", weights="q4_0")
    assert quantized.model.embed_tokens.prepared_with.weights.format == "q8_0"
    packed, expected = qdq.convert(copy.deepcopy(quantized)), quantized(TOKENS).logits
    for name, model in {"simulated": quantized, "packed": packed}.items():
        model.save_pretrained(tmp_path / name)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(loaded(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert loaded.lm_head.packed_weight is loaded.model.embed_tokens.packed_weight

    counts, dequantize = [], PackedMatrix.dequantize

    def counting(matrix, dtype):
        counts.append(len(matrix.codes))
        return dequantize(matrix, dtype)

    monkeypatch.setattr(PackedMatrix, "dequantize", counting)
    loaded(TOKENS[:1, :2])
    assert counts == [2]
