"""Files of language models: with transformers' cache, and from 16-bit floats."""

import copy

import pytest
import torch
from torch import nn
from torch.utils import _pytree

import torch_qdq as qdq
from onnx_support import onnx, run, session_of
from torch_qdq.export.onnx import check
from torch_qdq.export.onnx.cache import example_of
from torch_qdq.export.simulation import Simulation
from torch_qdq.integer.freeze import freeze

transformers = pytest.importorskip("transformers")
DynamicCache = transformers.DynamicCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

FOUR_BITS = {"weights": qdq.WeightSpec(4, block_size=32), "activations": None}
SIZES = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.1},
}


def tiny(kind, dtype=torch.float32, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def call_for(tokens, mask):
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.size(1) :]
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}


def padded_prompts():
    tokens = torch.randint(64, (2, 7))
    return tokens, (torch.arange(7) >= torch.tensor([[3], [0]])).long()


def greedy_logits(step, tokens, mask, count):
    found = []
    for _ in range(count):
        found.append(step(call_for(tokens, mask)))
        tokens = found[-1][:, -1:].argmax(-1)
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
    return torch.cat(found, 1)


def steps_of_model(model):
    cache = DynamicCache(config=model.config)
    return torch.no_grad()(lambda call: model(**call, past_key_values=cache).logits.float())


def steps_of_file(path, batch):
    session = session_of(path)
    past = {
        each.name: torch.zeros(batch, each.shape[1], 0, each.shape[3]).numpy()
        for each in session.get_inputs()
        if each.name.startswith("past_key_values.")
    }
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]

    def step(call):
        logits, *present = session.run(outputs, {k: v.numpy() for k, v in call.items()} | past)
        past.update(zip(past, present, strict=True))
        return torch.from_numpy(logits)

    return step


def assert_generates_alike(model, path):
    prompts = padded_prompts()
    steps = steps_of_file(path, 2), steps_of_model(model)
    actual, expected = (greedy_logits(each, *prompts, 5) for each in steps)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def one_token(cache):
    return call_for(torch.tensor([[3]]), torch.tensor([[1]])) | {"past_key_values": cache}


@pytest.mark.long
def test_one_token_and_an_empty_cache_give_a_file_for_any_lengths(path):
    model, cache = qdq.prepare(tiny("llama"), **FOUR_BITS), DynamicCache()
    registered = set(_pytree.SUPPORTED_NODES)
    result = qdq.export_onnx(model, one_token(cache), path)
    assert_generates_alike(model, path)

    session = session_of(path)
    tokens = ["batch_size", "sequence_length"]
    past, present = (["batch_size", 2, f"{each}_sequence_length", 8] for each in ("past", "total"))
    assert [(each.name, each.shape) for each in session.get_inputs() + session.get_outputs()] == [
        ("input_ids", tokens),
        ("attention_mask", ["batch_size", "total_sequence_length"]),
        ("position_ids", tokens),
        ("past_key_values.0.key", past),
        ("past_key_values.0.value", past),
        ("logits", [*tokens, 64]),
        ("present.0.key", present),
        ("present.0.value", present),
    ]
    assert list(result.optimized.outputs) == ["logits", "present.0.key", "present.0.value"]
    assert not cache.layers
    assert not model._forward_hooks | model._forward_pre_hooks
    assert DynamicCache not in _pytree.SUPPORTED_NODES.keys() - registered


@pytest.mark.long
def test_a_sliding_window_that_has_dropped_tokens(path):
    kinds = ["sliding_attention", "full_attention"]
    model = tiny("gemma3_text", num_hidden_layers=2, layer_types=kinds, sliding_window=4)
    model, cache = qdq.prepare(model, **FOUR_BITS), DynamicCache(config=model.config)
    tokens, mask = padded_prompts()
    model(**call_for(tokens[:, :6], mask[:, :6]), past_key_values=cache)
    example = call_for(tokens[:, 6:], mask) | {"past_key_values": cache}
    before = [each.keys.clone() for each in cache.layers]

    qdq.export_onnx(model, example, path)
    assert_generates_alike(model, path)
    assert all(map(torch.equal, before, (each.keys for each in cache.layers)))
    checked = example_of(Simulation(model, example), None).simulation.run()["logits"]
    torch.testing.assert_close(checked, model(**example).logits)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "qwen3", "mixtral"])
def test_other_families(kind, path):
    model = qdq.prepare(tiny(kind), all_weights=True, **FOUR_BITS)
    config = copy.deepcopy(vars(model.config))
    qdq.export_onnx(model, one_token(DynamicCache(config=model.config)), path)
    assert_generates_alike(model, path)
    assert vars(model.config) == config


@pytest.mark.long
def test_the_check_covers_the_present_at_other_lengths(path, monkeypatch):
    def wrong_after_a_prompt(file, feeds, optimized):
        logits, key, *rest = run_file(file, feeds, optimized)
        return [logits, key.flip(2) if feeds["past_key_values.0.key"].numel() else key, *rest]

    run_file = check._run_file
    monkeypatch.setattr(check, "_run_file", wrong_after_a_prompt)
    example = {"input_ids": torch.tensor([[3, 4]]), "past_key_values": DynamicCache()}
    with pytest.raises(RuntimeError, match=r"'present\.0\.key' on one token after a prompt"):
        qdq.export_onnx(qdq.prepare(tiny("gpt2"), **FOUR_BITS), example, path)
    assert not path.exists()


def filled(batch, layers):
    return DynamicCache([(torch.zeros(batch, 2, 3, 8),) * 2] * layers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"past_key_values": filled(1, 1)}, r"attention_mask of the shape \[1, 4\], for 3 cached"),
        ({"past_key_values": filled(2, 1), "attention_mask": None}, "for a batch of 1"),
        ({"past_key_values": filled(1, 2), "attention_mask": None}, "filled by this model"),
        ({"labels": torch.tensor([[3]])}, "but has 'labels'"),
        ({"input_ids": None}, "needs input_ids or inputs_embeds"),
    ],
)
def test_examples_that_do_not_fit_their_cache(changes, message, path):
    model = qdq.prepare(tiny("llama"), **FOUR_BITS)
    with pytest.raises(ValueError, match=message):
        qdq.export_onnx(model, one_token(DynamicCache()) | changes, path)


def test_caches_that_no_file_serves(path):
    def refuses(model, name, cache, message):
        example = {"input_ids": torch.tensor([[3]]), name: cache}
        with pytest.raises(TypeError, match=f"the cache '{name}'.*{message}"):
            qdq.export_onnx(qdq.prepare(model, **FOUR_BITS), example, path)

    llama = tiny("llama")
    refuses(llama, "past_key_values", transformers.StaticCache(llama.config, 8), "StaticCache")
    refuses(tiny("mamba"), "cache_params", DynamicCache(), "LinearAttentionLayer")
    t5 = transformers.T5Model(
        transformers.T5Config(vocab_size=64, d_model=32, d_ff=32, num_layers=1)
    )
    refuses(t5, "past_key_values", DynamicCache(), "has an encoder")
    both = transformers.EncoderDecoderCache(DynamicCache(), DynamicCache())
    refuses(t5, "past_key_values", both, "EncoderDecoderCache")
    with pytest.raises(ValueError, match="dynamic_shapes must be None"):
        qdq.export_onnx(
            qdq.prepare(llama, **FOUR_BITS), one_token(DynamicCache()), path, dynamic_shapes={}
        )


def with_factors(layer):
    outputs, inputs = layer.weight.shape
    factors = torch.rand(inputs) + 0.5
    layer.refinement.change(column_factors=factors, input_factors=1 / factors)
    layer.refinement.change(row_factors=torch.rand(outputs) + 0.5)
    return layer


def stored_weight(path, name):
    """The codes and scales of a MatMulNBits."""
    stored = {each.name: each for each in onnx.load(path).graph.initializer}
    pairs, scale = (
        torch.tensor(onnx.numpy_helper.to_array(stored[f"{name}_{part}"]))
        for part in ("codes", "scale")
    )
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).to(torch.int8) - 8, scale


@pytest.mark.long
def test_a_bfloat16_model_keeps_its_codes_and_its_dtype(path):
    model = tiny("mixtral", torch.bfloat16, num_local_experts=2)  # Each token goes to both.
    model = qdq.prepare(model, all_weights=True, **FOUR_BITS)
    head, cache = with_factors(model.lm_head), DynamicCache()
    tokens, mask = padded_prompts()
    model(**call_for(tokens[:, :6], mask[:, :6]), past_key_values=cache)
    qdq.export_onnx(model, call_for(tokens[:, 6:], mask) | {"past_key_values": cache}, path)

    assert {each.dtype for each in (*model.parameters(), cache.layers[0].keys)} == {torch.bfloat16}
    (codes, scale), (simulated, _) = (
        stored_weight(path, "lm_head.weight"),
        head.integer_parameters(),
    )
    assert codes.equal(simulated.codes)
    assert scale.equal(simulated.scale)
    assert not codes.equal(copy.deepcopy(head).float().integer_parameters()[0].codes)
    steps = steps_of_file(path, 2), steps_of_model(model)
    torch.testing.assert_close(*(each(call_for(tokens, mask)) for each in steps), rtol=0, atol=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_computed_weight_keeps_the_codes_of_its_dtype(dtype):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256, dtype=dtype))
    with torch.no_grad():
        layer.parametrizations.weight.original0.mul_(1.3)
    layer = with_factors(qdq.prepare(layer, activations=None))
    simulation = Simulation(layer, torch.randn(2, 256, dtype=dtype), widens=True)
    assert simulation.run()["output"].dtype == torch.float32
    assert freeze(simulation.model).stored_weight.codes.equal(layer.integer_parameters()[0].codes)


@pytest.mark.parametrize("dynamic_shapes", [({0: "batch"},), {"input": {0: "batch"}}])
def test_a_bare_layer_takes_dynamic_shapes(dynamic_shapes, path):
    layer, x = qdq.prepare(nn.Linear(32, 4), **FOUR_BITS), torch.randn(5, 32)
    qdq.export_onnx(layer, x[:1], path, dynamic_shapes=dynamic_shapes)
    assert session_of(path).get_inputs()[0].shape == ["batch", 32]
    torch.testing.assert_close(run(path, x)[0], layer(x))
