"""`export_gguf`, read back by the gguf package. `peers/test_llama_cpp.py` runs the files."""

import copy
import importlib.util
import re

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import torch_qdq as qdq
from gguf_templates import converted, fine_tuned, read, write_template
from language_models import ARCHITECTURES, VOCABULARY, language_model, token_batches
from torch_qdq.algorithms.refinement.judging import Outcome
from torch_qdq.export.gguf import blocks

TOKENS = token_batches(1, seed=1)[0]["input_ids"]
EMBEDDING, HEAD, QUERY = "token_embd.weight", "output.weight", "blk.1.attn_q.weight"


def prepared(model, weights="q4_0", **options):
    return qdq.prepare(model, target="gguf", weights=weights, **{"activations": None} | options)


@pytest.fixture
def export(tmp_path):
    def export(quantized, base, tensors=None, **options):
        template = write_template(tmp_path / "float.gguf", base, tensors, **options)
        qdq.export_gguf(quantized, tmp_path / "model.gguf", template=template)
        return read(tmp_path / "model.gguf")

    return export


@torch.no_grad()
def assert_computes(tensors, quantized, model):
    """Loads the file into a float model, by converting one whose values are their own places."""
    loaded, parameters = copy.deepcopy(model).float(), list(model.parameters())
    values = torch.full((sum(each.numel() for each in parameters),), torch.nan)
    nn.utils.vector_to_parameters(torch.zeros_like(values), loaded.parameters())
    offsets = converted(loaded)
    nn.utils.vector_to_parameters(torch.arange(len(values)).float(), loaded.parameters())
    places = converted(loaded)
    assert places.keys() == tensors.keys()
    for name, each in tensors.items():
        values[(places[name] - offsets[name]).long()] = each - offsets[name]
    nn.utils.vector_to_parameters(values, loaded.parameters())
    torch.testing.assert_close(loaded(TOKENS).logits, quantized(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "gemma", "gemma2", "mixtral", "gpt_neox"])
def test_tuned_and_refined_model_fits_the_template_of_its_base(kind, export, monkeypatch):
    monkeypatch.setattr(Outcome, "beats", lambda *_: True)  # A random model's damage is erratic.
    base = language_model(kind)
    quantized = prepared(fine_tuned(base))
    qdq.refine(quantized, token_batches(1), methods="smoothquant")
    assert any(v.ne(1).any() for k, v in quantized.named_buffers() if "input_factors" in k)
    tensors, types, _ = export(quantized, base)
    assert_computes(tensors, quantized, base)
    assert types[EMBEDDING] == "Q8_0"
    assert {v for k, v in types.items() if "ffn_down" in k and "weight" in k} == {"Q4_0"}


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
@pytest.mark.parametrize(("weights", "number"), [("q8_0", 7), ("iq4_nl", 25), ("mxfp4", 38)])
def test_formats_with_learned_ranges_and_blocks_of_zeros(kind, weights, number, export):
    model = language_model(kind)
    with torch.no_grad():
        for each in model.parameters():
            each[:32] *= each.dim() != 2
    quantized = prepared(model, weights, learn_ranges=True)
    with torch.no_grad():
        for name, each in quantized.named_parameters():
            each.add_(torch.randn_like(each), alpha=0.1 * ("quantizer" in name))
    tensors, types, metadata = export(quantized, model)
    assert_computes(tensors, quantized, model)
    assert (types["blk.0.attn_output.weight"], metadata["general.file_type"]) == (
        weights.upper(),
        number,
    )


@pytest.mark.parametrize("kind", ["F32", "BF16"])
def test_metadata_and_constants_are_the_templates(kind, export, tmp_path):
    def edit(writer):
        writer.add_custom_alignment(256)
        writer.add_chat_template("{{ messages }}")
        writer.add_array("numbers", [1.5, 2.0])

    model, factors = language_model(), torch.rand(8)
    like = {"rope_freqs.weight": factors} | converted(model)
    tensors, _, metadata = export(quantized := prepared(model), model, like, kind=kind, edit=edit)
    changes = {"general.file_type": 2, "general.quantization_version": 2}
    assert metadata == read(tmp_path / "float.gguf")[2] | changes
    assert list(tensors) == list(like)
    assert tensors.pop("rope_freqs.weight").equal(factors)
    assert_computes(tensors, quantized, model)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_constant_norms_and_biases_are_decided_by_their_kind(kind, export):
    config = language_model(kind, attention_bias=True).config
    base = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = copy.deepcopy(base)
    with torch.no_grad():
        for each in model.parameters():
            each.add_(torch.randn_like(each), alpha=0.1 * (each.dim() == 1))
    quantized = prepared(model)
    assert_computes(export(quantized, base)[0], quantized, base)


def test_lora_is_merged_first(export):
    base = language_model("gemma3_text")
    config = peft.LoraConfig(target_modules="all-linear")
    quantized = prepared(peft.get_peft_model(copy.deepcopy(base), config))
    optimizer = torch.optim.Adam([p for p in quantized.parameters() if p.requires_grad], 1e-2)
    for _ in range(3):
        quantized(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    with pytest.raises(ValueError, match="merge_and_unload before export_gguf"):
        export(quantized, base)
    assert_computes(export(copy.deepcopy(quantized).merge_and_unload(), base)[0], quantized, base)


def test_fused_and_split_tensors(export):
    model = language_model("qwen3_moe")
    quantized = prepared(model)

    def fused(tensors):
        for block in "blk.0.", "blk.1.":
            parts = [tensors.pop(f"{block}attn_{each}.weight") for each in "qkv"]
            tensors[f"{block}attn_qkv.weight"] = torch.cat(parts)
            parts = [tensors.pop(f"{block}ffn_{each}_exps.weight") for each in ("gate", "up")]
            tensors[f"{block}ffn_gate_up_exps.weight"] = torch.cat(parts, 1)
        return tensors

    expected = fused(export(quantized, model)[0])
    torch.testing.assert_close(export(quantized, model, fused(converted(model)))[0], expected)
    with pytest.raises(ValueError, match=r"k_proj\.weight' as Q8_0.*'blk\.0\.attn_qkv\.weight'"):
        export(prepared(model, overrides={"*.k_proj": 8}), model, fused(converted(model)))

    def split(tensors):
        for name in [name for name in tensors if "qkv" in name]:
            names = [name.replace("qkv", each) for each in "qkv"]
            tensors.update(zip(names, tensors.pop(name).chunk(3), strict=True))
        return tensors

    quantized = prepared(model := language_model("gpt2"))
    expected = split(export(quantized, model)[0])
    torch.testing.assert_close(export(quantized, model, split(converted(model)))[0], expected)


class ListedExperts(nn.ModuleList):
    """As transformers had them before its version 5."""

    def __init__(self, fused):
        super().__init__(nn.Module() for _ in fused.down_proj)
        for each, gate_up, down in zip(self, fused.gate_up_proj, fused.down_proj, strict=True):
            for name, weight in zip(["w1", "w3", "w2"], [*gate_up.chunk(2), down], strict=True):
                each.add_module(name, nn.Linear(*weight.T.shape, bias=False))
                getattr(each, name).weight.data = weight.detach().clone()

    def forward(self, x, chosen, shares):
        result = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            each, share = self[number], (shares * (chosen == number)).sum(1, keepdim=True)
            result += share * each.w2(nn.functional.silu(each.w1(x)) * each.w3(x))
        return result


def test_experts_that_are_layers_are_stacked(export):
    base = language_model("mixtral", num_local_experts=12)
    model = copy.deepcopy(base)
    for layer in model.model.layers:
        layer.mlp.experts = ListedExperts(layer.mlp.experts)
    torch.testing.assert_close(export(prepared(model), base)[0], export(prepared(base), base)[0])
    with pytest.raises(ValueError, match=r"experts\.3\.w1' and .* different formats"):
        prepared(model, overrides={"*.experts.3": None})


def test_padded_vocabulary(export):
    model = language_model()
    quantized, like = prepared(model), converted(model)
    table = export(quantized, model)[0][EMBEDDING]
    padded = like | {EMBEDDING: torch.cat([like[EMBEDDING], torch.zeros(4, 64)])}
    found = export(quantized, model, padded)[0]
    assert found[EMBEDDING].equal(torch.cat([table, torch.zeros(4, 64)]))
    padded[EMBEDDING][-1] = 0.01
    with pytest.raises(ValueError, match=f"it has 100 tokens, and the model {VOCABULARY}"):
        export(quantized, model, padded)
    with pytest.warns(UserWarning, match="last rows of 'model.embed_tokens.weight' are left out"):
        found = export(quantized, model, like | {EMBEDDING: like[EMBEDDING][:90]})[0]
    assert found[EMBEDDING].equal(table[:90])


def test_tied_head_is_stored_once_unless_it_differs(export):
    model = language_model()
    like = converted(model)
    assert HEAD not in export(prepared(model), model, like | {HEAD: like[EMBEDDING]})[0]
    with pytest.warns(UserWarning, match="'model.embed_tokens' and 'lm_head' are tied") as caught:
        quantized = prepared(model, overrides={"lm_head": None})
    assert caught[0].filename == __file__
    tensors, types, _ = export(quantized, model)
    assert (types[EMBEDDING], types[HEAD]) == ("Q8_0", "F32")
    assert_computes(tensors, quantized, language_model(tie_word_embeddings=False))


def test_architecture_without_a_head_refuses_one_that_differs(export):
    model = language_model("gemma2")
    with pytest.raises(ValueError, match=r"'lm_head' are tied .* one tensor for both"):
        prepared(model, overrides={"lm_head": "q4_0"})
    with pytest.raises(ValueError, match="learn their ranges apart"):
        prepared(model, overrides={"lm_head": {"learn_ranges": True}})
    untied = copy.deepcopy(model)
    untied.lm_head.weight = nn.Parameter(model.lm_head.weight + 0.01)
    with pytest.raises(ValueError, match=r"'lm_head\.weight' differs from 'model\.embed_tokens"):
        export(prepared(untied), model)


@pytest.mark.parametrize(
    ("dtype", "stored"), [(torch.float32, "F32"), (torch.bfloat16, "BF16"), (torch.half, "F16")]
)
def test_float_layers_keep_their_values(dtype, stored, export):
    model = language_model("gemma3_text", dtype)
    quantized = prepared(model, overrides={"*.1.self_attn.q_proj": None})
    tensors, types, _ = export(quantized, model)
    assert (types[QUERY], types["output_norm.weight"]) == (stored, "F32")
    for name, each in converted(model).items():
        assert tensors[name].equal(each) == (types[name] in ("F32", stored)), name


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_moe"])
def test_offloaded_model_gives_the_same_file(kind, export, tmp_path):
    model = language_model(kind)
    offloaded = accelerate.disk_offload(copy.deepcopy(model), tmp_path / "disk", "cpu")
    found = export(quantized := prepared(offloaded, inplace=True), model)[0]
    torch.testing.assert_close(found, export(prepared(model), model)[0], atol=0, rtol=0)
    assert quantized.lm_head.weight.is_meta


def test_other_modalities_stay_in_float_and_out_of_the_file(export):
    text = language_model("gemma3_text")
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision)
    config.mm_tokens_per_image = 4
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    torch.testing.assert_close(export(prepared(model), text)[0], export(prepared(text), text)[0])


def swapped_rows(tensor):
    return torch.cat([tensor[:16].flip(0), tensor[16:]])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (QUERY, torch.randn_like),
        (QUERY, swapped_rows),
        (QUERY, lambda each: each * 2),
        (QUERY, lambda each: each[:32]),
        ("blk.0.ffn_up.weight", lambda each: each.roll(1, 1)),
        ("blk.0.ffn_norm.weight", lambda each: each.flip(0)),
        ("blk.0.ffn_norm.weight", lambda each: -each.exp()),
    ],
)
def test_unknown_transform_is_refused_by_name(name, change, export):
    model = language_model()
    like = converted(model)
    with pytest.raises(ValueError, match=f"template's '{name}' does not correspond to model's 'mo"):
        export(prepared(model), model, like | {name: change(like[name])})


def test_template_of_another_model_is_refused(export):
    quantized = prepared(model := language_model())
    other = transformers.AutoModelForCausalLM.from_config(model.config)
    for base, message in [
        (other, "'token_embd.weight' does not correspond"),
        (language_model(num_hidden_layers=1), "model has 'model.layers.1.self_attn.q_proj.weight'"),
        (language_model(num_hidden_layers=3), "template has 'blk.2.attn_q.weight'"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            export(quantized, base)


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "default", "rope_theta": 1e6}, "base of 10000, but model has 1e"),
        ({"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, "scaling of 1, but"),
    ],
)
def test_a_template_with_other_rope_settings_is_refused(rope, message, export):
    quantized = prepared(language_model(rope_parameters=rope))
    with pytest.raises(ValueError, match=f"template has a RoPE {message}"):
        export(quantized, language_model(), edit=lambda writer: writer.add_rope_freq_base(1e4))


@pytest.mark.parametrize("role", ["weight", "input"])
def test_a_quantizer_that_is_switched_off_is_refused(role, export):
    quantized = prepared(model := language_model(), activations=8)
    quantized.model.layers[1].mlp.down_proj.quantizers()[role].enabled = False
    with pytest.raises(ValueError, match=r"1\.mlp\.down_proj' that was changed or switched off"):
        export(quantized, model)


def test_unusable_templates(tmp_path):
    quantized, path = prepared(model := language_model()), tmp_path / "float.gguf"

    def refuses(message, template=path, error=ValueError):
        with pytest.raises(error, match=f"^template .*{message}"):
            qdq.export_gguf(quantized, tmp_path / "model.gguf", template=template)

    refuses("must be a str or a path", None, TypeError)
    refuses("must name a GGUF file", error=FileNotFoundError)
    refuses("must name a GGUF file", tmp_path, FileNotFoundError)
    refuses("is quantized already", write_template(path, model, kind="Q8_0"))
    refuses("has no tensors", write_template(path, model, {}))
    refuses("split", write_template(path, model, edit=lambda w: w.add_uint16("split.count", 2)))
    whole = write_template(path, model).read_bytes()
    for damaged, message in [
        (b"", "damaged"),
        (whole[:300], "damaged"),
        (whole[:-100], "damaged"),
        (whole[:4] + whole[4:8][::-1] + whole[8:], "damaged"),
        (whole[:24] + b"\xff" * 8 + whole[32:], "damaged"),
        (whole.replace(b"llama", b"lemur"), "architecture 'lemur'"),
    ]:
        path.write_bytes(damaged)
        refuses(message)
    assert [*tmp_path.iterdir()] == [path]


def test_unusable_models(export, monkeypatch):
    model = language_model()
    with pytest.raises(ValueError, match="prepare"):
        export(model, model)
    with pytest.raises(ValueError, match="has the target 'onnxruntime'"):
        export(qdq.prepare(model, activations=None), model)
    with pytest.raises(ValueError, match="converted"):
        export(qdq.convert(prepared(model)), model)
    quantized = prepared(model)
    quantized.model.norm.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"not finite in 'model\.norm\.weight'"):
        export(quantized, model)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install gguf"):
        export(quantized, model)


def test_prepare_refuses_experts_whose_rows_do_not_divide():
    with pytest.raises(ValueError, match=r"experts\.down_proj' has no rows that divide"):
        prepared(language_model("qwen3_moe", moe_intermediate_size=48))


def test_failure_leaves_the_earlier_file_even_if_that_is_the_template(
    tmp_path, monkeypatch, capsys
):
    quantized = prepared(model := language_model())
    path = write_template(tmp_path / "model.gguf", model)
    before, pack = path.read_bytes(), blocks.block_bytes
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "block_bytes", lambda *args: pack(*args).flip(0))
        with pytest.raises(RuntimeError, match=r"'token_embd\.weight' differs from the simulation"):
            qdq.export_gguf(quantized, path, template=path)
        assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], before)
        qdq.export_gguf(quantized, tmp_path / "wrong.gguf", template=path, verify=False)
    assert not capsys.readouterr().err
    qdq.export_gguf(quantized, str(path), template=str(path), progress=True)
    assert re.search("Matching.*Writing.*Verifying", capsys.readouterr().err, re.S)
    assert_computes(read(path)[0], quantized, model)
