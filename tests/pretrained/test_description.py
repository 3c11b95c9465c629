"""What config.json says of a quantized model, and what happens where it says nothing or wrongly."""

import random
from dataclasses import replace

import pytest
import torch

import torch_qdq as qdq
from held_models import language_model, tokens, transformers
from models import state_of
from saved_models import (
    BLOCKS,
    assert_same_model,
    description_in,
    edit_description,
    load,
    saved,
    trained,
)
from torch_qdq.integrations.pretrained import names


def test_common_settings_stand_once(tmp_path):
    saved(tmp_path, **BLOCKS, overrides={"*.self_attn": None, "lm_head": {"activations": "e4m3"}})
    weights = {"num_bits": 4, "block_size": 16}
    assert description_in(tmp_path) == {
        "quant_method": "torch_qdq",
        "version": 3,
        "target": "onnxruntime",
        "all_weights": False,
        "groups": [
            {
                "weights": weights,
                "activations": None,
                "layers": [f"model.layers.{{0..1}}.mlp.{x}_proj" for x in ("down", "gate", "up")],
            },
            {
                "weights": weights,
                "activations": {"num_bits": 8, "format": "e4m3"},
                "layers": ["lm_head"],
            },
        ],
        "tensors": 45,
    }


def test_abbreviations():
    full = [f"a.{layer}.b.{expert}" for layer in (0, 1, 2, 10) for expert in range(12)]
    assert names.abbreviated([*full, "007"]) == ["007", "a.10.b.{0..11}", "a.{0..2}.b.{0..11}"]
    some = random.Random(0).sample(full, 30)
    again = [name for each in names.abbreviated(some) for name in names.expanded(each)]
    assert sorted(again) == sorted(some)


def in_group(**fields):
    return lambda stored: stored["groups"][0].update(fields)


def at_top(**fields):
    return lambda stored: stored.update(fields)


DAMAGE = {
    "has version 4.*upgrade torch_qdq": at_top(version=4, groups="another layout"),
    "is damaged: version must be an integer": at_top(version="1"),
    "is damaged: it lacks the field 'groups'": lambda stored: stored.pop("groups"),
    "is damaged: it has the unknown field 'bits'": at_top(bits=4),
    "is damaged: groups is empty": at_top(groups=[]),
    "is damaged: a group must be a dict": at_top(groups=[4]),
    "is damaged: all_weights must be True or False": at_top(all_weights=1),
    "is damaged: num_bits must be in 2..16": in_group(weights={"num_bits": 1}),
    "is damaged: weights has the unknown field 'bits'": in_group(weights={"bits": 4}),
    "is damaged: layers must be a list": in_group(layers="lm_head"),
    "is damaged: it has the layer 'lm_head' twice": in_group(layers=["lm_head"] * 2),
    "is damaged: .* has an empty range": in_group(layers=["model.layers.{1..0}"]),
    "has the unknown target 'npu'.*register_target": at_top(target="npu"),
    "has the layer 'model.layers.2', but the model": in_group(layers=["model.layers.{0..99}"]),
    "has the layer 'head', but the model does not": in_group(layers=["head"]),
    "does not fit the model": in_group(layers=["model.norm"]),
    "does not fit the weights files(.|\n)*codes": in_group(activations={"num_bits": 4}),
    "has no use for the tensor": in_group(layers=["lm_head"]),
    "needs, but the weights files lack, the tensor .*log_gain": in_group(learn_ranges=True),
    "expects 1 tensors of quantizers, but the weights files have 150": at_top(tensors=1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_description(message, tmp_path):
    saved(tmp_path)
    edit_description(tmp_path, DAMAGE[message])
    with pytest.raises(ValueError, match=f"quantization_config {message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("head.{0..99999999999}", "far more layers than the model"),
        ("head" + ".{0..99}" * 30, "far more layers than the model"),
        ("head" + ".{0..1}" * 3000, "a name has 3000 ranges"),
    ],
    ids=["long", "nested", "deep"],
)
def test_a_name_that_stands_for_endless_layers_of_another_head(name, message, tmp_path):
    saved(tmp_path)
    edit_description(tmp_path, lambda stored: stored["groups"][0]["layers"].append(name))
    with pytest.raises(ValueError, match=message):
        transformers.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("input_quantizer.scale", each) for each in (0, -1, torch.nan, torch.inf)),
        ("input_quantizer.zero_point", 999),
        ("refinement.input_factors", 0),
        ("refinement.input_factors", 2),
    ],
)
def test_bad_values_are_refused_as_the_folder_is_opened(key, value, tmp_path):
    quantized = saved(tmp_path)
    state = state_of(quantized)
    state[f"lm_head.{key}"].fill_(value)
    quantized.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match=rf"weights files(.|\n)*lm_head\.{key.partition('.')[0]}"):
        load(tmp_path)


def test_the_config_of_a_prepared_model_loads_what_the_folder_holds(tmp_path):
    quantized, model = saved(tmp_path / "quantized"), language_model("llama")
    model.save_pretrained(tmp_path / "float")
    assert_same_model(load(tmp_path / "quantized", config=quantized.config), quantized)
    assert_same_model(load(tmp_path / "float", config=quantized.config), model)
    quantized.config.save_pretrained(tmp_path / "quantized")
    with pytest.raises(ValueError, match="does not describe it"):
        load(tmp_path / "quantized")


def test_registered_target(tmp_path):
    qdq.register_target("npu", replace(qdq.targets.TARGETS["litert"], round_mode="HALF_UP"))
    quantized = saved(tmp_path, target="npu")
    loaded = load(tmp_path)
    assert_same_model(loaded, quantized)
    assert loaded.lm_head.weight_quantizer.round_mode == "HALF_UP"


def test_uncalibrated_model_stays_so(tmp_path):
    qdq.prepare(language_model("llama")).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="has no range yet"):
        load(tmp_path)(tokens())


def test_description_does_not_quantize_a_float_folder(tmp_path):
    saved(tmp_path / "quantized", **BLOCKS)
    language_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"quantization_config is only for loading.*prepare"):
        load(tmp_path, quantization_config=description_in(tmp_path / "quantized"))


def replace_quantizer(model):
    model.lm_head.input_quantizer = qdq.nn.FakeQuantize(4, per_call=True)


def add_quantizer(model):
    model.model.norm = torch.nn.Sequential(model.model.norm, qdq.nn.FakeQuantize(per_call=True))


def switch_off(model):
    model.lm_head.weight_quantizer.enabled = False


@pytest.mark.parametrize("change", [replace_quantizer, add_quantizer, switch_off])
def test_quantizers_that_prepare_did_not_make(change, tmp_path):
    quantized = saved(tmp_path, **BLOCKS)
    change(quantized)
    with pytest.warns(UserWarning, match="will not quantize.*by hand") as caught:
        quantized.save_pretrained(tmp_path)
    assert caught[0].filename == __file__
    assert description_in(tmp_path) is None


def test_another_methods_config_is_kept(tmp_path):
    quantized = qdq.prepare(language_model("llama"), **BLOCKS)
    quantized.config.quantization_config = {"quant_method": "other"}
    with pytest.warns(UserWarning, match="another method's quantization_config"):
        quantized.save_pretrained(tmp_path)
    assert description_in(tmp_path) == quantized.config.quantization_config


def test_folded_batch_norm(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    folded = qdq.fold_batch_norm(transformers.ResNetModel(config).eval(), torch.randn(1, 3, 8, 8))
    with pytest.warns(UserWarning, match="will not quantize.*BatchNorm .* is folded"):
        qdq.prepare(folded).save_pretrained(tmp_path)
    assert description_in(tmp_path) is None


@pytest.mark.long
def test_graph(tmp_path):
    model, batch = language_model("llama", num_hidden_layers=1), tokens()
    quantized = qdq.calibrate(qdq.prepare_graph(model, batch), [batch])
    with pytest.warns(UserWarning, match="will not quantize.*prepare_graph; store it with torch"):
        quantized.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), model)
    torch.save(quantized, tmp_path / "model.pt")
    stored = torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(stored(batch).logits, quantized(batch).logits)


def test_description_that_a_float_model_has_kept_is_replaced(tmp_path):
    saved(tmp_path)
    model = language_model("llama")
    model.config.quantization_config = description_in(tmp_path)
    quantized = trained(model, **BLOCKS)
    quantized.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), quantized)


def test_a_head_that_was_resized_after_prepare(tmp_path):
    ids = tokens(2)
    model = qdq.calibrate(qdq.prepare(language_model("llama", tie_word_embeddings=True)), [ids])
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert load(tmp_path)(ids).logits.equal(model(ids).logits)
