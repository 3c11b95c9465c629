"""`save_pretrained` and then `from_pretrained` give the same quantized model."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch

import torch_qdq as qdq
from held_models import language_model, tokens, transformers
from saved_models import (
    BLOCKS,
    assert_same_model,
    assert_same_outputs,
    description_in,
    load,
    saved,
    trained,
)
from torch_qdq.nn.model_tree import places_of

OPTIONS = {
    "static": {},
    "blocks": BLOCKS,
    "learned": {"weights": qdq.WeightSpec(4, 16, symmetric=False), "learn_ranges": True},
    "tokens": {"activations": qdq.ActivationSpec(per_token=True), "embeddings": True},
    "input_blocks": BLOCKS | {"activations": qdq.ActivationSpec(block_size=32)},
    "tables": {"target": "litert", "tables": True, "outputs": True, "learn_ranges": True},
    "floats": {
        "weights": qdq.WeightSpec(format="mxfp4", scale_rounding="RCEIL"),
        "activations": "e4m3",
        "overrides": {"*.mlp": "nvfp4"},
    },
    "overrides": {"overrides": {"*.0.mlp": None, "*.1.*.q_proj": 4, "lm_head": {"weights": None}}},
}
ALL_WEIGHTS = {"all_weights": True, "learn_ranges": True}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options, tmp_path):
    quantized = saved(tmp_path / "first", **options)
    loaded, report = load(tmp_path / "first", output_loading_info=True)
    assert_same_model(loaded, quantized)
    assert not any(report.values())

    loaded.save_pretrained(tmp_path / "second")
    for file in "config.json", "model.safetensors":
        assert (tmp_path / "first" / file).read_bytes() == (tmp_path / "second" / file).read_bytes()


def test_ties_and_bfloat16(tmp_path):
    language_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float", dtype=torch.bfloat16)
    quantized = trained(model, embeddings=True, learn_ranges=True)
    quantized.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert_same_model(loaded, quantized)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.lm_head.weight.dtype == torch.bfloat16
    assert loaded.lm_head.input_quantizer.scale.dtype == torch.float32


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "mamba"])
def test_all_weights(kind, tmp_path):
    model = language_model(kind)
    quantized = trained(model, **ALL_WEIGHTS)
    quantized.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    assert len(list(tmp_path.glob("first/*.safetensors"))) > 1
    loaded, report = load(tmp_path / "first", output_loading_info=True)
    assert_same_model(loaded, quantized)
    assert not any(report.values())
    loaded.save_pretrained(tmp_path / "second")
    assert_same_model(load(tmp_path / "second"), quantized)

    config = transformers.AutoConfig.from_pretrained(tmp_path / "second")
    del config.quantization_config
    assert_same_model(load(tmp_path / "second", config=config), model)


def test_router_that_an_override_names(tmp_path):
    quantized = saved(tmp_path, "mixtral", all_weights=True, overrides={"*.mlp.gate": 6})
    assert "model.layers.0.mlp.gate.weight" in places_of(quantized)
    assert_same_model(load(tmp_path), quantized)


def refined(kind, **options):
    quantized = trained(language_model(kind), weights=3, **options)
    qdq.refine(quantized, [tokens(16, 32)], methods=["smoothquant", "gptq"])
    assert any(key.endswith(".offsets") for key in quantized.state_dict())
    return quantized


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"activations": 5}), ("mixtral", {"activations": None, "all_weights": True})],
)
def test_refinements_and_offloading(kind, options, tmp_path):
    pytest.importorskip("accelerate", reason="needs the examples extra")
    quantized = refined(kind, **options)
    quantized.save_pretrained(tmp_path / "first")
    assert_same_model(load(tmp_path / "first"), quantized)

    device_map = {"model.layers": "disk", "lm_head": "cpu"}
    device_map |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    offloaded = load(tmp_path / "first", device_map=device_map, offload_folder=tmp_path / "disk")
    assert offloaded.model.layers[0].self_attn.q_proj.weight.is_meta
    assert_same_outputs(offloaded, quantized)
    with pytest.warns(UserWarning, match="offloaded modules"):
        offloaded.save_pretrained(tmp_path / "second")
    assert_same_model(load(tmp_path / "second"), quantized)


def test_layers_that_changed_after_prepare(tmp_path):
    quantized = qdq.prepare(language_model("llama"), **BLOCKS)
    quantized.lm_head = torch.nn.Linear(32, 64, bias=False)
    del quantized.model.layers[0]
    quantized.config.num_hidden_layers = 1
    quantized.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), quantized)


def test_wrapper_that_state_dicts_do_not_name(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    quantized = trained(language_model("llama"))
    wrapped = copy.deepcopy(quantized)
    wrapped.model.layers[0] = checkpoint_wrapper(wrapped.model.layers[0])
    wrapped.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path), quantized)


def test_module_with_two_names(tmp_path):
    class Sharing(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[1].mlp.act_fn = self.model.layers[0].mlp.act_fn

    quantized = trained(Sharing(language_model("llama").config).eval(), tables=True)
    quantized.save_pretrained(tmp_path)
    assert_same_model(Sharing.from_pretrained(tmp_path), quantized)


def test_other_heads(tmp_path):
    quantized = saved(tmp_path / "whole")
    assert_same_model(transformers.AutoModel.from_pretrained(tmp_path / "whole"), quantized.model)
    quantized.model.save_pretrained(tmp_path / "base")
    for folder in "whole", "base":
        loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / folder)
        assert_same_model(loaded.model, quantized.model)
        assert type(loaded.score) is torch.nn.Linear


def lora_model(model=None):
    peft = pytest.importorskip("peft", reason="needs the examples extra")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model or language_model("llama"), config)


@pytest.mark.parametrize("all_weights", [False, True])
def test_merged_adapters(all_weights, tmp_path):
    quantized = trained(lora_model(), all_weights=all_weights, learn_ranges=True)
    copy.deepcopy(quantized).merge_and_unload().save_pretrained(tmp_path)
    assert_same_outputs(load(tmp_path), quantized)


def test_unmerged_adapters_are_saved_alone(tmp_path):
    peft = pytest.importorskip("peft", reason="needs the examples extra")
    model = lora_model()
    quantized = qdq.prepare(model, **BLOCKS)
    with pytest.warns(UserWarning, match="adapters alone.*merge_and_unload"):
        quantized.save_pretrained(tmp_path)
    assert not (tmp_path / "config.json").exists()
    again = peft.PeftModel.from_pretrained(model.unload(), tmp_path)
    assert_same_outputs(qdq.prepare(again, **BLOCKS), quantized)


def trainer_for(model, folder):
    pytest.importorskip("accelerate", reason="needs the examples extra")
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, disable_tqdm=True
    )
    examples = [{"input_ids": each, "labels": each} for each in tokens()]
    return transformers.Trainer(model, arguments, train_dataset=examples)


@pytest.mark.long
def test_trainer(tmp_path):
    quantized = saved(tmp_path / "start", learn_ranges=True)
    trainer = trainer_for(load(tmp_path / "start"), tmp_path / "run")
    trainer.train()
    trainer.save_model(tmp_path / "end")
    gains = [each.lm_head.input_quantizer.log_gain for each in (quantized, trainer.model)]
    assert not torch.equal(*gains)
    for folder in "run/checkpoint-2", "end":
        assert_same_model(load(tmp_path / folder), trainer.model)

    resumed = transformers.Trainer(quantized, trainer.args, train_dataset=trainer.train_dataset)
    resumed.train(resume_from_checkpoint=tmp_path / "run" / "checkpoint-1")
    assert_same_model(quantized, trainer.model)


def weights_in(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def test_load_state_dict_takes_the_keys_that_are_in_hex(tmp_path):
    model = language_model("mixtral")
    quantized = trained(model, **ALL_WEIGHTS)
    quantized.save_pretrained(tmp_path)
    assert not any("quantizer" in key for key in weights_in(tmp_path))
    fresh = qdq.prepare(model, **ALL_WEIGHTS)
    fresh.load_state_dict(weights_in(tmp_path), strict=False)
    assert_same_model(fresh, quantized)


def test_state_dict_argument_is_what_is_saved(tmp_path):
    quantized = trained(language_model("llama"))
    other = trained(language_model("llama"))
    quantized.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same_model(load(tmp_path), other)


def test_a_loaded_model_is_prepared_already_and_its_float_one_is_not(tmp_path):
    options = {"tables": True, "learn_ranges": True}
    quantized = saved(tmp_path, **options)
    with pytest.raises(ValueError, match=r"prepared already.*no quantization_config"):
        qdq.prepare(load(tmp_path))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    del config.quantization_config
    again = qdq.prepare(load(tmp_path, config=config), **options)
    again.load_state_dict(weights_in(tmp_path))
    assert_same_model(again, quantized)


@pytest.mark.parametrize("all_weights", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_save_too(duplicate, all_weights, tmp_path):
    quantized = trained(language_model("llama"), all_weights=all_weights)
    other = duplicate(quantized)
    assert type(other) is type(quantized)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        other.save_pretrained(tmp_path)
    assert description_in(tmp_path)["all_weights"] == all_weights
    assert_same_model(load(tmp_path), quantized)


def test_dropped_model_needs_no_garbage_collection():
    model = language_model("llama")
    gc.disable()
    try:
        reference = weakref.ref(qdq.prepare(model))
        assert reference() is None
    finally:
        gc.enable()
