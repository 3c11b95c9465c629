"""`save_pretrained` and `from_pretrained` for a converted model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_qdq as qdq
from held_models import SIZES, language_model, tokens, transformers
from saved_models import (
    BLOCKS,
    assert_same_model,
    assert_same_outputs,
    description_in,
    edit_description,
    load,
    trained,
)
from support import assert_same_bits


def saved(folder, kind="llama", model_options=(), **options):
    model = language_model(kind, **dict(model_options))
    quantized = (
        trained(model, **options) if options.get("activations") else qdq.prepare(model, **options)
    )
    converted = qdq.convert(quantized)
    converted.save_pretrained(folder)
    return converted


TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("kind", "model_options", "options"),
    [
        ("llama", {}, BLOCKS),
        ("llama", TIED, BLOCKS),
        ("llama", TIED, BLOCKS | {"embeddings": True}),
        ("llama", TIED, BLOCKS | {"embeddings": True, "overrides": {"lm_head": None}}),
        ("llama", TIED, BLOCKS | {"embeddings": True, "overrides": {"lm_head": 8}}),
        ("llama", {"mlp_bias": True}, {"activations": 8, "learn_ranges": True, "tables": True}),
        ("llama", {"dtype": "bfloat16"}, {"weights": "nvfp4", "activations": None}),
        ("llama", {}, {"weights": qdq.WeightSpec(12, symmetric=False), "activations": None}),
        ("mixtral", {}, BLOCKS | {"all_weights": True}),
        ("gpt_oss", {}, {"activations": 8, "all_weights": True}),
        ("mamba", {}, {"activations": 8, "all_weights": True, "embeddings": True}),
    ],
)
def test_round_trip(tmp_path, kind, model_options, options):
    converted = saved(tmp_path / "first", kind, model_options, **options)
    loaded, info = load(tmp_path / "first", output_loading_info=True)
    assert not any(info.values())
    assert_same_model(loaded, converted)
    loaded.save_pretrained(tmp_path / "second", max_shard_size="5kB")
    assert description_in(tmp_path / "second") == description_in(tmp_path / "first")
    assert_same_model(load(tmp_path / "second", config=loaded.config, device_map="cpu"), converted)


@pytest.mark.filterwarnings("ignore:These layers saw no data")
@pytest.mark.parametrize("activations", [None, 8], ids=str)
def test_layers_that_are_read_and_not_called(tmp_path, activations):
    quantized = qdq.prepare(language_model("mamba"), weights=4, activations=activations)
    batch = tokens(1, 3)
    quantized = qdq.calibrate(quantized, [batch]) if activations else quantized
    with pytest.warns(UserWarning, match=r"not packed.*conv1d', '[\w.]*dt_proj'$"):
        converted = qdq.convert(quantized)
    torch.testing.assert_close(converted(batch).logits, quantized(batch).logits)
    converted.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), converted)


def test_gpt2_with_refined_factors(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)
    quantized = trained(transformers.GPT2LMHeadModel(config).eval(), embeddings=True)
    factors = torch.rand(32) + 0.5
    quantized.lm_head.refinement.scale(input_factors=factors, column_factors=1 / factors)
    converted = qdq.convert(quantized)
    assert any(key.endswith("packed_input_factors") for key in converted.state_dict())
    converted.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), converted)


def test_the_file_has_a_tied_weight_once_and_no_float_matrix(tmp_path):
    saved(tmp_path, "llama", TIED, **BLOCKS, embeddings=True)
    stored = load_file(tmp_path / "model.safetensors")
    assert not any(key.startswith("lm_head") for key in stored)
    assert all(key.endswith(("codes", "scale")) for key, each in stored.items() if each.dim() > 1)
    loaded = load(tmp_path)
    assert loaded.lm_head.packed_weight is loaded.model.embed_tokens.packed_weight


def test_loading_allocates_no_float_weight(tmp_path):
    saved(tmp_path, "llama", {"vocab_size": 2**15}, **BLOCKS, embeddings=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        load(tmp_path)
    assert max(each.cpu_memory_usage for each in profile.events()) < 2**15 * 32 * 2


def test_another_head_and_another_dtype(tmp_path):
    converted, batch = saved(tmp_path, "llama", TIED, **BLOCKS, embeddings=True), tokens()
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same_bits(body(batch)[0], converted.model(batch)[0])
    half = load(tmp_path, dtype=torch.bfloat16)
    assert half(batch)[0].dtype == torch.bfloat16
    assert half.lm_head.packed_weight.scale.equal(converted.lm_head.packed_weight.scale)


EXPERTS = {"weights": None, "all_weights": True, "overrides": {"*.experts": {"weights": 4}}}


@pytest.mark.filterwarnings("ignore:.*stay in float")
@pytest.mark.parametrize("options", [{}, {"embeddings": True}, EXPERTS])
def test_loading_as_a_float_model_fails(tmp_path, options):
    """As in a process that has not imported the package."""
    saved(tmp_path, "mixtral", TIED, **BLOCKS | options)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    del config.quantization_config
    with pytest.raises(RuntimeError, match="mismatch"):
        load(tmp_path, config=config)


def test_a_new_head_shares_the_embedding_that_it_is_tied_to(tmp_path):
    model, options = language_model("llama", **TIED), BLOCKS | {"embeddings": True}
    qdq.convert(qdq.prepare(model.model, **options)).save_pretrained(tmp_path)
    loaded, info = load(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_same_outputs(loaded, qdq.convert(qdq.prepare(model, **options)))


def test_a_head_whose_body_lacks_a_layer(tmp_path):
    config = transformers.BertConfig(**SIZES)
    converted = qdq.convert(
        qdq.prepare(transformers.BertForSequenceClassification(config), **BLOCKS)
    )
    converted.eval().save_pretrained(tmp_path)
    assert_same_outputs(transformers.BertForMaskedLM.from_pretrained(tmp_path).bert, converted.bert)


def test_loaded_in_inference_mode_and_trained_with_an_adapter(tmp_path):
    peft = pytest.importorskip("peft", reason="needs the examples extra")
    saved(tmp_path / "base", **BLOCKS)
    with torch.inference_mode():
        loaded = load(tmp_path / "base")
    assert not any(each.is_inference() for k, each in loaded.named_buffers() if "packed" in k)
    model = load(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_outputs(load(tmp_path / "adapter"), model)


KEY = "lm_head.packed_weight."


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("codes", lambda t: t[:-1], "codes must have the shape"),
        ("codes", lambda t: t.float(), "packed must"),
        ("scale", lambda t: t[:, :1].contiguous(), "scale must"),
        ("scale", lambda t: t / 0, "scale is not finite"),
    ],
)
def test_damaged_tensors(tmp_path, name, damage, message):
    saved(tmp_path, **BLOCKS)
    stored = load_file(tmp_path / "model.safetensors")
    stored = {key: each.clone() for key, each in stored.items()}
    save_file(stored | {KEY + name: damage(stored[KEY + name])}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"do not fit 'lm_head': {message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(tied={"lm_head": "model.norm"}), "'model.norm' cannot be tied"),
        (lambda d: d.update(tied=[]), "damaged: tied"),
        (lambda d: d.update(simulated=[1]), "damaged: a simulated"),
        (lambda d: d["groups"][0]["weights"].update(num_bits=8), "do not fit"),
        (lambda d: d["groups"][0].update(axes=[0]), "does not fit the model"),
        (lambda d: d["groups"][1].update(axes=[7]), "do not fit"),
        (lambda d: d["groups"][1].pop("axes"), "does not fit the model"),
    ],
)
def test_damaged_description(tmp_path, edit, message):
    saved(tmp_path, "mixtral", **BLOCKS, all_weights=True)
    edit_description(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_folder_that_could_not_be_loaded_is_not_written(tmp_path):
    quantized = trained(language_model("llama"))
    quantized.lm_head.input_quantizer.enabled = False
    with pytest.raises(ValueError, match="could not load this converted model"):
        qdq.convert(quantized).save_pretrained(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()
