"""Our GGUF files in llama.cpp, with templates from its own converter."""

import io
from pathlib import Path
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers

import llama_cpp
import torch_qdq as qdq
from gguf_templates import fine_tuned
from language_models import language_model, token_batches
from support import ROOT, run_python
from torch_qdq.algorithms.refinement.judging import Outcome

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(bool(llama_cpp.missing()), reason=llama_cpp.missing() or ""),
]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join(topics["execmodel"].split())
PIECES, PAIRS = 352, 49152  # The sizes of two tokenizers.
_LLAMA_3 = {
    **{"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
}
_GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 16}  # llama.cpp takes the head's size.
MODELS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": _LLAMA_3, "max_position_embeddings": 131072}),
    "biased": ("llama", {"attention_bias": True, "tie_word_embeddings": False}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 6}),
    "gpt2": ("gpt2", {"vocab_size": PAIRS, "n_ctx": 128}),
    "qwen3_moe": ("qwen3_moe", {"vocab_size": PAIRS, "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "phi3": ("phi3", {}),
}


def tiny(name):
    kind, options = MODELS[name]
    return language_model(kind, **{"vocab_size": PIECES} | options)


def round_gelu(model):
    """ggml looks it up in a table of float16, which would move some inputs' codes."""
    for each in model.modules():
        if "GELU" in type(each).__name__:
            each.register_forward_pre_hook(lambda _, args: args[0].half().float())
            each.register_forward_hook(lambda _, args, output: output.half().float())


@pytest.fixture(scope="module")
def smol_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def templates(tmp_path_factory, smol_folder):
    from sentencepiece import SentencePieceTrainer

    root, pieces = tmp_path_factory.mktemp("templates"), io.BytesIO()
    options = {"vocab_size": PIECES, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
    options["user_defined_symbols"] = ["<|endoftext|>"]  # llama.cpp looks for it in Phi-3.
    lines = iter(TEXT.split(". "))
    SentencePieceTrainer.train(sentence_iterator=lines, model_writer=pieces, **options)
    for name in MODELS:
        (model := tiny(name)).save_pretrained(root / name)
        if model.config.vocab_size == PAIRS:  # The converter takes only byte pairs that it knows.
            transformers.AutoTokenizer.from_pretrained(smol_folder).save_pretrained(root / name)
        else:
            (root / name / "tokenizer.model").write_bytes(pieces.getvalue())
    folders = {name: root / name for name in MODELS} | {"smol": smol_folder}
    llama_cpp.convert({folder: root / f"{name}.gguf" for name, folder in folders.items()})
    yield {name: root / f"{name}.gguf" for name in folders}
    (root / "smol.gguf").unlink()


def prepared(model, weights="q4_0", activations=8, **options):
    return qdq.prepare(model, target="gguf", weights=weights, activations=activations, **options)


@torch.no_grad()
def assert_llama_cpp_computes(quantized, model, template, path):
    """To a tenth of the quantization's error, at the median token, as a code may flip."""
    qdq.export_gguf(quantized, path, template=template)
    # Batches under 32 go to ggml's own kernels, which quantize their inputs, and not to BLAS.
    options = *llama_cpp.EXACT_ATTENTION, "--ubatch-size", 16, "--ctx-size", 128
    tokens, theirs = llama_cpp.logits(path, TEXT[:120], *options)
    round_gelu(quantized)
    ours, floats = (each(tokens[None]).logits[0] for each in (quantized, model))
    gap, error = ((each - ours).norm(dim=1).median() for each in (theirs, floats))
    assert gap < 0.1 * error


@pytest.mark.parametrize("name", MODELS)
def test_architecture_after_training_and_refining(name, templates, tmp_path, monkeypatch):
    monkeypatch.setattr(Outcome, "beats", lambda *_: True)  # A random model's damage is erratic.
    model = fine_tuned(tiny(name))
    quantized = prepared(model)
    qdq.refine(quantized, token_batches(1))
    assert_llama_cpp_computes(quantized, model, templates[name], tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("weights", ["q8_0", "iq4_nl", "mxfp4"])
def test_formats(name, weights, templates, tmp_path):
    model = tiny(name)
    quantized = prepared(model, weights)
    assert_llama_cpp_computes(quantized, model, templates[name], tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_tied_head_with_a_grid_of_its_own(name, templates, tmp_path):
    model = tiny(name)
    with pytest.warns(UserWarning, match="tied but get different grids"):
        quantized = prepared(model, "q8_0", overrides={"lm_head": "q4_0"})
    assert_llama_cpp_computes(quantized, model, templates[name], tmp_path / "model.gguf")


def test_float_layers_and_a_quantized_router(templates, tmp_path):
    model = tiny("qwen3_moe")
    overrides = {"*.0.mlp.experts": None, "*.q_proj": None, "model.layers.1.mlp.gate": "q8_0"}
    quantized = prepared(model, overrides=overrides)
    assert_llama_cpp_computes(quantized, model, templates["qwen3_moe"], tmp_path / "model.gguf")


@pytest.mark.parametrize("is_tuned", [False, True])
def test_perplexity_of_a_real_model(is_tuned, smol_folder, templates, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids[0]
    if is_tuned:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    model = prepared(model, activations=None, inplace=True)
    if is_tuned:
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
        for batch in tokens[-192:].view(3, 1, 64):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    predicted = llama_cpp.predicted_perplexity(model.eval(), tokens, 256, 2)
    path = tmp_path / "model.gguf"
    qdq.export_gguf(
        model.merge_and_unload() if is_tuned else model, path, template=templates["smol"]
    )
    assert path.stat().st_size < 92e6
    found = llama_cpp.perplexity(path, TEXT, 256, 2)
    assert found == pytest.approx(predicted, rel=0.002)
    path.unlink()


def test_example(smol_folder, tmp_path):
    model = language_model(vocab_size=PAIRS, max_position_embeddings=512, num_hidden_layers=1)
    for each in model, transformers.AutoTokenizer.from_pretrained(smol_folder):
        each.save_pretrained(tmp_path)
    tools = "--converter", llama_cpp.CONVERTER, "--llama-cli", llama_cpp.PROGRAMS / "llama-cli"
    options = "--passages", 2, "--output", tmp_path / "model.gguf", "--prompt", "Say hello"
    done = run_python(ROOT / "examples" / "to_gguf.py", tmp_path, *tools, *options)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "Say hello" in done.stdout.partition("model.gguf has")[2]
