import copy
import pickle

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from held_models import language_model, tokens, transformers
from models import calibrate, report

peft = pytest.importorskip("peft", reason="needs the examples extra")

BLOCKS = {"weights": qdq.WeightSpec(4, block_size=16), "activations": None}


def adapted(model, targets="all-linear", **options):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, **options)
    )


def train(model, loss_of):
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 1e-2), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    return model.eval()


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    return adapted(
        transformers.GPT2LMHeadModel(config),
        ["c_attn", "c_fc"],
        fan_in_fan_out=True,
        lora_bias=True,
    )


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: adapted(language_model("llama")), BLOCKS),
        (lambda: adapted(language_model("llama").bfloat16(), use_rslora=True), BLOCKS),
        (lambda: adapted(language_model("llama"), ["embed_tokens"]), {"embeddings": True}),
        (
            lambda: adapted(language_model("mixtral"), ["q_proj"]),
            {"all_weights": True, "weights": "mxfp4"},
        ),
        (gpt2, {"weights": 4, "learn_ranges": True}),
    ],
    ids=["blocks", "bfloat16", "embedding", "experts", "gpt2"],
)
@pytest.mark.filterwarnings("ignore:peft's checkpoints")
def test_merging_keeps_every_bit(make, options):
    x = tokens()
    model = calibrate(qdq.prepare(make(), **options), x)
    start = model.eval()(x).logits
    train(model, lambda model: model(x, labels=x).loss)
    trained = {name for name, each in model.named_parameters() if each.grad is not None}
    assert all("lora_" in name or name.endswith("log_gain") for name in trained)
    before, size = model(x).logits, report(model, x).bytes
    assert not before.equal(start)
    merged = model.merge_and_unload()
    assert merged(x).logits.equal(before)
    assert report(merged, x).bytes == size
    assert not any("lora" in type(each).__name__.lower() for each in merged.modules())


def test_convolutions():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1)),
        torch.randn(2, 3, 6, 6),
    )
    model = calibrate(qdq.prepare(adapted(model, ["0", "2"]), weights=4), x)
    before = train(model, lambda model: model(x).square().mean())(x)
    assert model.merge_and_unload()(x).equal(before)


@pytest.fixture
def model():
    return qdq.prepare(
        adapted(language_model("llama"), ["v_proj"], init_lora_weights=False), **BLOCKS
    )


def test_adapters_can_be_switched_combined_and_dropped(model):
    x = tokens()
    first = model(x).logits
    with model.disable_adapter():
        without = model(x).logits
    assert copy.deepcopy(model).unload()(x).logits.equal(without)
    assert pickle.loads(pickle.dumps(model))(x).logits.equal(first)
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    both = model(x).logits
    assert not both.equal(first)
    assert not first.equal(without)
    assert model.merge_and_unload()(x).logits.equal(both)


def test_autocast_does_not_reach_the_merge(model):
    x = tokens()
    merged = copy.deepcopy(model).merge_and_unload()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).logits.equal(merged(x).logits)


def test_refine_and_report_see_the_merged_weight(model):
    x = tokens(16)
    before = report(model, x)
    assert not any("lora" in each.name for each in (*before.layers, *before.skipped))
    qdq.refine(model, [x], progress=False)
    logits = model(x).logits
    assert report(model, x).damage < before.damage
    assert model.merge_and_unload()(x).logits.equal(logits)


def test_dropout_has_no_effect_and_says_so():
    model, x = adapted(language_model("llama"), lora_dropout=0.5, init_lora_weights=False), tokens()
    with pytest.warns(UserWarning, match="dropout.*has no effect"):
        model = qdq.prepare(model, **BLOCKS)
    assert model.train()(x).logits.equal(model.eval()(x).logits)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "options", "config", "message"),
    [
        ("llama", {}, peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "q_proj.*Dora"),
        ("llama", {}, peft.LoHaConfig(target_modules=["q_proj"]), "q_proj.*loha"),
        (
            "llama",
            {"tie_word_embeddings": True},
            peft.LoraConfig(target_modules=["lm_head"]),
            "lm_head.*tied",
        ),
        (
            "mixtral",
            {},
            peft.LoraConfig(target_modules=[], target_parameters=["down_proj"]),
            "experts.*ParamWrapper",
        ),
    ],
)
def test_what_cannot_merge_exactly_is_refused_by_name(kind, options, config, message):
    model = peft.get_peft_model(language_model(kind, **options), config)
    with pytest.raises(ValueError, match=message):
        qdq.prepare(model, inplace=True, all_weights=True)
    assert not any(isinstance(each, qdq.nn.Quantizer) for each in model.modules())
    name = message.partition(".")[0]
    assert qdq.prepare(model, all_weights=True, overrides={f"*.{name}": None}) is not model


def test_later_uses_that_cannot_merge_are_refused(model, tmp_path):
    x = tokens(2)
    with pytest.raises(ValueError, match="merge_and_unload before an export"):
        qdq.export_onnx(model, x, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match=r"adapter_names.*v_proj"):
        copy.deepcopy(model).eval()(x, adapter_names=["default", "__base__"])
    model.add_adapter("dora", peft.LoraConfig(target_modules=["v_proj"], use_dora=True))
    model.set_adapter("dora")
    with pytest.raises(ValueError, match=r"'dora' is Dora.*v_proj"):
        model(x)


def test_the_other_order_runs_the_adapter_beside_the_quantized_layer():
    layer, x = qdq.prepare(nn.Sequential(nn.Linear(16, 4)), **BLOCKS), torch.randn(3, 16)
    base = layer(x)
    model = adapted(layer, ["0"], init_lora_weights=False)
    torch.testing.assert_close(model(x), base + x @ layer[0].get_delta_weight("default").T)


def test_learned_ranges_are_not_in_pefts_checkpoints_and_it_says_so():
    with pytest.warns(UserWarning, match="loses what learn_ranges has trained"):
        model = qdq.prepare(adapted(language_model("llama")), learn_ranges=True)
    assert not any("log_gain" in key for key in peft.get_peft_model_state_dict(model))


def test_a_later_adapter_on_another_layer_is_reported(model):
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"]))
    skipped = [each.name for each in report(model, tokens()).skipped]
    assert any("q_proj.lora_A" in name for name in skipped)
    assert not any("v_proj" in name for name in skipped)


def test_a_layer_that_its_parent_reads_trains_and_merges():
    model, x = adapted(language_model("mamba"), ["dt_proj"]), tokens()
    model = train(qdq.prepare(model, all_weights=True, **BLOCKS), lambda m: m(x, labels=x).loss)
    before = model(x).logits
    assert model.merge_and_unload()(x).logits.equal(before)


@pytest.mark.filterwarnings("error")
def test_the_original_of_a_trained_copy_needs_no_range():
    model, x = adapted(language_model("llama"), ["q_proj"], modules_to_save=["lm_head"]), tokens()
    model = calibrate(qdq.prepare(model), x)
    before = model(x).logits
    with model.disable_adapter():
        torch.testing.assert_close(model(x).logits, before, rtol=0, atol=0.1)
    assert model.merge_and_unload()(x).logits.equal(before)


def test_offloaded_adapters(tmp_path):
    accelerate = pytest.importorskip("accelerate", reason="needs the examples extra")
    model, x = adapted(language_model("llama"), init_lora_weights=False), tokens()
    expected = qdq.prepare(model, **BLOCKS)(x).logits
    accelerate.disk_offload(model, tmp_path, "cpu")
    assert qdq.prepare(model, **BLOCKS)(x).logits.equal(expected)
    with pytest.raises(ValueError, match="offloaded already"):
        qdq.prepare(adapted(accelerate.cpu_offload(language_model("llama"), "cpu")))
