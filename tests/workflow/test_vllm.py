"""`prepare(target="vllm")`: its schemes, its refusals, and what fused layers share."""

import copy
import pickle

import pytest
import torch

import torch_qdq as qdq
from torch_qdq import ActivationSpec, WeightSpec

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from language_models import language_model, token_batches  # noqa: E402
from vllm_schemes import WITH_TENSOR_SCALES, logits, prepared  # noqa: E402

BF16 = torch.bfloat16
FULL = WeightSpec(full_range=True)
PER_TOKEN = ActivationSpec(per_token=True, symmetric=True)


def llama(**options):
    return language_model(num_hidden_layers=1, **options)


def layers_of(model):
    found = model.named_modules()
    return {name: each for name, each in found if isinstance(each, qdq.nn.QuantizedLayer)}


def tensor_scales(model):
    """Asserts that fused layers share them."""
    found = {}
    for name, layer in layers_of(model).items():
        weight, inputs = layer.integer_parameters()[0], layer.input_quantizer
        scale = weight.scale if weight.tensor_scale is None else weight.tensor_scale
        static = inputs.grid()[0] if weight.tensor_scale is None else inputs.scale
        found[name.removesuffix(".base_layer").rpartition(".")[2]] = scale.item(), static.item()
    assert found["q_proj"] == found["k_proj"] == found["v_proj"]
    assert found["gate_proj"] == found["up_proj"]
    return found


def train(model):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    (batch,), losses = token_batches(1), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(model(**batch, labels=batch["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("options", "weights", "activations"),
    [
        ({}, FULL, PER_TOKEN),
        ({"activations": None}, FULL, None),
        ({"weights": 4, "activations": None}, WeightSpec(4, 32, full_range=True), None),
        ({"weights": WeightSpec(4), "activations": None}, WeightSpec(4, full_range=True), None),
        ({"activations": ActivationSpec()}, FULL, ActivationSpec()),
        ({"weights": 4, "activations": None, "overrides": {"*.mlp": 8}}, FULL, None),
        ({"activations": None, "overrides": {"*.mlp": {"activations": 8}}}, FULL, PER_TOKEN),
        (
            {"overrides": {"*.mlp": "e4m3"}},
            WeightSpec(format="e4m3"),
            ActivationSpec(format="e4m3", per_token=True),
        ),
        (
            {"overrides": {"*.mlp": "nvfp4"}},
            WeightSpec(format="nvfp4"),
            ActivationSpec(format="nvfp4"),
        ),
    ],
)
def test_bare_widths_give_the_usual_schemes(options, weights, activations):
    layers = layers_of(qdq.prepare(llama(), target="vllm", **options))
    settings = layers["model.layers.0.mlp.up_proj"].prepared_with
    assert (settings.weights, settings.activations) == (weights, activations)
    assert len(layers) == 7


@pytest.mark.parametrize(("widths", "group"), [((256, 128), 128), ((128, 576), 64)])
def test_one_group_divides_all_rows(widths, group):
    model = torch.nn.ModuleList([torch.nn.Linear(each, 4) for each in (*widths, 20)])
    model = qdq.prepare(model, target="vllm", weights=4, activations=None, overrides={"2": None})
    assert [each.weight_quantizer.block_size for each in model[:2]] == [group] * 2


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"weights": WeightSpec(4, 64), "activations": None}, "down_proj' has rows of 96"),
        ("llama", {"weights": 4}, "q_proj' has activations of 8 beside weights of 4"),
        ("llama", {"weights": "nvfp4"}, "activations=None or 'nvfp4'"),
        ("llama", {"weights": "q4_0"}, "weights of 'q4_0'"),
        ("llama", {"weights": None}, "beside float weights"),
        ("llama", {"weights": WeightSpec(symmetric=False)}, "blocks or zero points"),
        ("llama", {"activations": ActivationSpec(dynamic=True)}, "one dynamic range"),
        ("llama", {"activations": "q8_0"}, "block_size"),
        ("llama", {"outputs": True}, "outputs=True"),
        ("llama", {"tables": True}, "tables=True"),
        ("llama", {"overrides": {"lm_head": {"weights": 8}}}, "'lm_head' has .* tied"),
        ("llama", {"overrides": {"*.k_proj": None}}, "q_proj.*k_proj.*v_proj' have different"),
        ("llama", {"overrides": {"*.up_proj": "e4m3"}}, "gate_proj.*up_proj' have different"),
        ("llama", {"overrides": {"*.mlp": {"weights": 99}}}, r"weights in overrides\['\*.mlp'\]"),
        ("llama", {"embeddings": True}, "embed_tokens' has .* outside an nn.Linear"),
        ("gpt2", {}, "c_attn' has .* outside an nn.Linear"),
        ("qwen3_moe", {}, "gate_up_proj' has experts with integer or static activations"),
        ("qwen3_moe", {"weights": "nvfp4", "activations": None}, "experts in NVFP4"),
        ("qwen3_moe", {"weights": "e4m3", "activations": None}, "FP8 with float activations"),
        ("qwen3_moe", {"activations": None, "overrides": {"*.0.mlp": None}}, "other experts"),
        ("gpt_oss", {"activations": None}, "do not store as linear layers"),
    ],
)
def test_refusals(kind, options, message):
    sizes = {"num_local_experts": 4} if kind == "gpt_oss" else {}
    with pytest.raises(ValueError, match=message):
        qdq.prepare(language_model(kind, **sizes), target="vllm", **options)


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8 static", "FP8", "FP8 static"])
def test_scales_follow_a_cast(scheme):
    quantized = prepared(scheme, llama()).to(BF16)
    for layer in layers_of(quantized).values():
        scale = layer.integer_parameters()[0].scale
        assert scale.equal(scale.to(BF16).float())
        assert {each.scale_dtype for each in layer.quantizers().values()} == {BF16}


@pytest.mark.parametrize("scheme", WITH_TENSOR_SCALES)
def test_shared_scales_survive_training_and_saving(scheme, tmp_path):
    quantized = prepared(scheme, llama(), learn_ranges=True)
    train(quantized)
    quantized.save_pretrained(tmp_path)
    by_state, by_shards = (prepared(scheme, llama(), learn_ranges=True) for _ in range(2))
    state = quantized.state_dict()
    by_state.load_state_dict(state)
    for key in sorted(state, key=lambda key: key.endswith(".weight")):
        by_shards.load_state_dict({key: state[key]}, strict=False)
    by_folder = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    copies = copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))
    for each in by_state, by_shards, by_folder, *copies:
        assert tensor_scales(each) == tensor_scales(quantized)
        assert logits(each).equal(logits(quantized))


@pytest.mark.parametrize("scheme", WITH_TENSOR_SCALES)
def test_shared_ranges_follow_a_float_checkpoint(scheme):
    other = llama()
    other.model.layers[0].self_attn.k_proj.weight.data *= 50
    quantized = prepared(scheme, llama())
    quantized.load_state_dict(other.state_dict())
    qdq.calibrate(quantized, token_batches(2))
    assert logits(quantized).equal(logits(prepared(scheme, other)))


def test_shared_ranges_follow_the_factors_of_refine():
    model = llama()
    model.model.layers[0].input_layernorm.weight.data[::16] *= 16
    quantized = prepared("W8A8 static", model)
    before = tensor_scales(quantized)
    qdq.refine(quantized, token_batches(4))
    assert tensor_scales(quantized)["q_proj"] != before["q_proj"]
    mlp = quantized.model.layers[0].mlp
    weights = torch.cat([e.refined(e.weight, None)[0] for e in (mlp.gate_proj, mlp.up_proj)])
    assert mlp.up_proj.weight_quantizer.ends.equal(torch.stack(weights.aminmax()))


@pytest.mark.parametrize("scheme", WITH_TENSOR_SCALES)
def test_lora_merges_exactly(scheme):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"])
    quantized = prepared(scheme, peft.get_peft_model(llama(), config))
    train(quantized)
    before, scales = logits(quantized), tensor_scales(quantized)
    merged = quantized.merge_and_unload()
    assert logits(merged).equal(before)
    assert tensor_scales(merged) == scales


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8", "MXFP4", *WITH_TENSOR_SCALES])
def test_report_and_convert(scheme, tmp_path):
    model = llama(attention_bias=True)
    quantized = prepared(scheme, model)
    report = qdq.report(quantized, token_batches(1))
    assert len(report.layers) == 7
    assert all(each.damage > 0 for each in report.layers)

    converted, ours = qdq.convert(quantized), logits(quantized)
    assert (logits(converted) - ours).norm() < 0.1 * (ours - logits(model)).norm()
    converted.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert logits(again).equal(logits(converted))


def test_experts_are_refined_saved_and_converted(tmp_path):
    model = language_model("qwen3_moe", num_hidden_layers=1)
    quantized = qdq.refine(prepared("W4A16", model), token_batches(4))
    assert qdq.report(quantized, token_batches(1)).quantized_share > 0.6
    for name, each in ("prepared", quantized), ("converted", qdq.convert(quantized)):
        each.save_pretrained(tmp_path / name)
        again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(logits(again), logits(quantized), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", ["W8A8", "MXFP4", *WITH_TENSOR_SCALES])
def test_compiles_to_one_graph(scheme, fresh_compiler):
    mlp, input = prepared(scheme, llama()).model.layers[0].mlp, torch.randn(2, 5, 64)
    assert torch.compile(mlp, backend="aot_eager", fullgraph=True)(input).equal(mlp(input))
