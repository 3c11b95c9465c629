"""`convert` for a model from `prepare`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from held_models import first_output, held, language_model, tokens, transformers
from models import Forward
from support import assert_same_bits
from torch_qdq import ActivationSpec, WeightSpec

BLOCKS = WeightSpec(4, block_size=16)
TOKENS = ActivationSpec(per_token=True)
WEIGHTS = [
    *(8, 4, 3, 6, 12, BLOCKS, WeightSpec(4, block_size=7), WeightSpec(8, per_channel=False)),
    *(WeightSpec(4, block_size=16, symmetric=False), WeightSpec(8, symmetric=False)),
    *("e4m3", "e5m2", "e2m1", "mxfp4", "nvfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3"),
]
ACTIVATIONS = [
    *(None, 8, 16, TOKENS, ActivationSpec(8, block_size=16), ActivationSpec(7, dynamic=True)),
    *(ActivationSpec(symmetric=True), "e4m3", "mxfp4"),
]


def prepared(model, batch, **options):
    quantized = qdq.prepare(model, **{"activations": None} | options)
    if any(not each.is_ready for each in quantized.modules() if isinstance(each, qdq.nn.Quantizer)):
        qdq.calibrate(quantized, [batch])
    return quantized


@torch.no_grad()
def assert_like_simulation(converted, quantized, *batch, tolerance=1e-5):
    """Only the order of sums differs, though that can flip a code in a later layer."""
    ours, theirs = (first_output(each(*batch)) for each in (converted, quantized))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours - theirs).abs().median() <= tolerance * theirs.abs().mean()


class LargestFloats(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.is_floating_point() and not each.is_meta:
                self.count = max(self.count, each.untyped_storage().nbytes() // each.itemsize)
        return result


LAYERS = {
    "linear": lambda: (nn.Linear(45, 6), torch.randn(2, 3, 45)),
    "conv1d_of_gpt2": lambda: (transformers.Conv1D(6, 45), torch.randn(3, 45)),
    "embedding": lambda: (nn.Embedding(9, 45, padding_idx=0), torch.randint(9, (2, 3))),
    "convolution": lambda: (nn.Conv2d(6, 4, 3, groups=2), torch.randn(2, 6, 5, 5)),
    "transposed": lambda: (nn.ConvTranspose1d(6, 4, 3, groups=2), torch.randn(2, 6, 5)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", LAYERS)
def test_weights_are_the_simulations(kind, dtype):
    layer, x = LAYERS[kind]()
    x = x.to(dtype) if x.is_floating_point() else x
    for weights in WEIGHTS:
        quantized = qdq.prepare(layer.to(dtype), weights=weights, activations=None, embeddings=True)
        converted = qdq.convert(quantized)
        assert isinstance(converted, type(layer))
        assert_same_bits(converted.weight + 0, quantized.simulated_parameters()[0] + 0, weights)
        assert [name for name, _ in converted.named_parameters()] == ["bias"] * (
            kind != "embedding"
        )
        assert_like_simulation(
            converted, quantized, x, tolerance=1e-5 if dtype.itemsize > 2 else 1e-2
        )


@pytest.mark.parametrize("activations", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("kind", ["linear", "conv1d_of_gpt2", "convolution"])
def test_inputs_and_outputs_are_quantized_as_simulated(kind, activations):
    layer, x = LAYERS[kind]()
    nn.init.normal_(layer.bias)
    for options in [{"weights": BLOCKS}, {"learn_ranges": True}, {"outputs": activations == 8}]:
        quantized = prepared(layer, x, activations=activations, **options)
        for name, each in quantized.named_parameters():
            if name.endswith("log_gain"):
                nn.init.normal_(each, std=0.05)
        with torch.no_grad():
            torch.testing.assert_close(qdq.convert(quantized)(2 * x), quantized(2 * x))


@pytest.mark.parametrize(("bits", "size"), [(4, 32 * 64 // 2), (8, 32 * 64)])
def test_stored_layout(bits, size):
    quantized = qdq.prepare(
        nn.Linear(64, 32), weights=WeightSpec(bits, block_size=16), activations=None
    )
    state, (weight, _) = qdq.convert(quantized).state_dict(), quantized.integer_parameters()
    assert list(state) == ["bias", "packed_weight.codes", "packed_weight.scale"]
    assert state["packed_weight.codes"].nbytes == size
    assert qdq.unpack_codes(state["packed_weight.codes"], bits).equal(weight.codes)
    assert state["packed_weight.scale"].equal(weight.scale)


@pytest.mark.parametrize("activations", [None, 8, TOKENS], ids=str)
@pytest.mark.parametrize(
    "kind",
    ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "mamba", "transformer", "lstm", "gru"],
)
def test_weights_that_modules_read_by_themselves(kind, activations):
    model, batch = held(kind)
    quantized = prepared(model, batch, weights=BLOCKS, activations=activations, all_weights=True)
    if activations != 8:  # Or calibrate has run it.
        quantized(*batch)
    converted = qdq.convert(quantized)
    assert type(converted).__name__ == type(model).__name__
    assert_like_simulation(converted, quantized, *batch)
    for each in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_same_bits(first_output(each(*batch)), first_output(converted(*batch)))
    left = [name for name, each in converted.named_parameters() if each.dim() > 1]
    assert all(
        any(word in name for word in ("embed", "gate.", "router", "bias", "A_log")) for name in left
    )


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("activations", [None, TOKENS, ActivationSpec(dynamic=True)], ids=str)
def test_experts_are_never_dequantized(kind, experts, activations):
    model = language_model(kind, experts_implementation=experts)
    quantized = qdq.prepare(model, weights=BLOCKS, activations=activations, all_weights=True)
    converted, batch = qdq.convert(quantized), tokens(1, 3)
    assert_like_simulation(converted, quantized, batch)
    with torch.no_grad(), LargestFloats() as largest:
        converted(batch)
    assert largest.count < 32 * 48


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.T,
        lambda x, w: (w @ x.T).T,
        lambda x, w: w @ x[0],
        lambda x, w: functional.linear(x, w[2:6], x[0, :4]),
        lambda x, w: functional.linear(x, w[::2]),
        lambda x, w: functional.linear(x[:, :8], w[:, 8:]),
        lambda x, w: functional.linear(x, w.chunk(2)[1].contiguous()),
        lambda x, w: functional.linear(x, w[torch.tensor([3, 1])]),
        lambda x, w: functional.linear(x.double(), w.double()),
        lambda x, w: torch.einsum("bi,hoi->bho", x, w.view(2, 4, 16)),
        lambda x, w: torch.addmm(x[0, :8], x, w.t()),
        lambda x, w: x[:, :8] @ w,
    ],
)
@pytest.mark.parametrize("activations", [None, TOKENS], ids=str)
def test_any_product_with_an_own_weight(product, activations):
    model, x = nn.Module(), torch.randn(3, 16)
    model.__class__ = type("Own", (nn.Module,), {"forward": lambda self, x: product(x, self.w)})
    model.w = nn.Parameter(torch.randn(8, 16))
    quantized = qdq.prepare(model, weights=4, activations=activations, all_weights=True)
    with pytest.raises(ValueError, match=r"must be run once before convert.*'w'"):
        qdq.convert(quantized)
    expected = quantized(x)
    torch.testing.assert_close(qdq.convert(quantized)(x), expected)


def tied_model(**options):
    model = language_model("llama", tie_word_embeddings=True, use_cache=True)
    return prepared(model, tokens(), **{"weights": BLOCKS, "embeddings": True} | options)


def test_tied_weights_are_stored_once_and_generate():
    quantized, prompt = tied_model(), tokens(1, 4)
    converted = qdq.convert(quantized)
    assert converted.lm_head.packed_weight is converted.model.embed_tokens.packed_weight
    converted.tie_weights()
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    assert converted.generate(prompt, **options).equal(quantized.generate(prompt, **options))
    with torch.no_grad(), LargestFloats() as largest:
        converted(prompt)
    assert largest.count < 32 * 16


@pytest.mark.parametrize("options", [{"embeddings": False}, {"overrides": {"lm_head": 8}}])
def test_tied_weights_on_different_grids(options):
    quantized = tied_model(**options)
    converted = qdq.convert(quantized)
    converted.tie_weights()
    assert_like_simulation(converted, quantized, tokens())


@pytest.mark.parametrize("activations", [None, 8], ids=str)
def test_refined_model(activations):
    quantized = tied_model(activations=activations)
    plain = qdq.convert(quantized)
    qdq.refine(quantized, [tokens(8) for _ in range(4)], methods=["smoothquant", "gptq"])
    converted = qdq.convert(quantized)
    assert_like_simulation(converted, quantized, tokens())
    assert not any("refinement" in key for key in converted.state_dict())
    plain.load_state_dict(converted.state_dict())
    torch.testing.assert_close(plain.state_dict(), converted.state_dict(), rtol=0, atol=0)


def test_refine_keeps_an_8_bit_head_tied():
    quantized = tied_model(overrides={"lm_head": 8, "model.embed_tokens": 8})
    converted = qdq.convert(qdq.refine(quantized, [tokens(8) for _ in range(4)], methods="gptq"))
    assert quantized.model.layers[0].mlp.up_proj.refinement.offsets.any()
    assert converted.lm_head.packed_weight is converted.model.embed_tokens.packed_weight


def test_the_source_is_left_alone_and_shares_nothing():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(16, 16)), nn.LayerNorm(16))
    quantized, x = prepared(model, torch.randn(8, 16), activations=8), torch.randn(3, 16)
    before, expected = copy.deepcopy(quantized.state_dict()), quantized(x)
    converted = qdq.convert(quantized)
    torch.testing.assert_close(converted(x), expected)
    for each in converted.state_dict().values():
        each.zero_()
    torch.testing.assert_close(quantized.state_dict(), before, rtol=0, atol=0)
    assert_same_bits(quantized(x), expected)


def test_in_place_lets_go_of_each_float_weight_in_turn(monkeypatch):
    quantized, alive = tied_model(), []
    weights = [weakref.ref(each) for each in quantized.parameters() if each.dim() > 1]
    pack = qdq.packed.packing.pack
    monkeypatch.setattr(
        qdq.packed.packing,
        "pack",
        lambda *args: alive.append(sum(each() is not None for each in weights)) or pack(*args),
    )
    gc.disable()
    try:
        assert qdq.convert(quantized, inplace=True) is quantized
        assert alive == [15, *range(15, 0, -1)]
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_casts_leave_the_grid_alone():
    quantized = qdq.prepare(nn.Embedding(8, 32), weights=BLOCKS, activations=None, embeddings=True)
    converted = qdq.convert(quantized)
    indices, expected = torch.arange(8), converted.weight + 0
    assert_same_bits(converted.bfloat16()(indices), expected.bfloat16())
    assert_same_bits(converted.float()(indices), expected)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        converted(indices - 1)


def test_autocast():
    quantized, x = qdq.prepare(nn.Linear(32, 8), activations=None), torch.randn(3, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_simulation(qdq.convert(quantized), quantized, x, tolerance=1e-2)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.copy_(torch.zeros(4, 4)),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.data.view(-1).zero_(),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: setattr(layer.weight, "data", torch.zeros(4, 4)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(4, 4))),
        lambda layer: torch.add(layer.weight, 1, out=layer.weight),
        lambda layer: layer.reset_parameters(),
    ],
)
def test_a_write_to_the_weight_is_refused_and_not_lost(write):
    with pytest.raises((RuntimeError, AttributeError), match="packed"):
        write(qdq.convert(qdq.prepare(nn.Linear(4, 4), activations=None)))


def test_every_read_of_the_weight_gives_its_values():
    layer = qdq.convert(qdq.prepare(nn.Linear(4, 4), activations=None))
    weight, other = layer.weight, nn.Linear(4, 4)
    weight.requires_grad = False
    for each in torch.as_tensor(weight, dtype=torch.float64), torch.asarray(weight, copy=True):
        assert each.float().equal(layer.packed_weight.dequantize())
    other.weight.data = weight.data
    assert other.weight.mul(1).equal(layer.packed_weight.dequantize())
    other.weight.detach().zero_()


def test_modules_to_save_become_float_and_train():
    peft = pytest.importorskip("peft", reason="needs the examples extra")
    quantized, factors, batch = tied_model(), torch.rand(32) + 0.5, tokens()
    quantized.lm_head.refinement.scale(input_factors=factors, column_factors=1 / factors)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(qdq.convert(quantized), config)
    assert_like_simulation(model, quantized, batch)
    model(batch, labels=batch).loss.backward()
    assert model.lm_head.modules_to_save["default"].weight.grad.any()


def test_adapters_train_on_a_packed_base():
    peft = pytest.importorskip("peft", reason="needs the examples extra")
    quantized, batch, found = tied_model(), tokens(), []
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    for base in qdq.convert(quantized), quantized:
        torch.manual_seed(0)
        model = peft.get_peft_model(base, config)
        model(batch, labels=batch).loss.backward()
        found.append({k: v.grad for k, v in model.named_parameters() if v.requires_grad})
    assert len(found[0]) == 8
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("activations", [None, 8, TOKENS], ids=str)
def test_compile_and_export(fresh_compiler, activations):
    converted, batch = qdq.convert(tied_model(activations=activations)), tokens()
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    program = torch.export.export(converted, (batch,), {"use_cache": False})
    with torch.no_grad():
        expected = converted(batch).logits
        assert_same_bits(compiled(batch, use_cache=False).logits, expected)
        assert_same_bits(program.module()(batch, use_cache=False).logits, expected)


@pytest.mark.parametrize("activations", [None, TOKENS], ids=str)
@pytest.mark.parametrize("kind", ["mixtral", "transformer"])
@pytest.mark.slow
def test_compiled_readers(fresh_compiler, kind, activations):
    model, batch = held(kind)
    quantized = qdq.prepare(model, activations=activations, all_weights=True)
    quantized(*batch)
    assert_like_simulation(
        torch.compile(qdq.convert(quantized), backend="eager"), quantized, *batch
    )


@pytest.mark.parametrize("kind", ["mixtral", "transformer"])
def test_exported_readers(kind):
    model, batch = held(kind)
    plain, dynamic = (qdq.prepare(model, activations=a, all_weights=True) for a in (None, TOKENS))
    plain(*batch), dynamic(*batch)
    assert_like_simulation(torch.export.export(qdq.convert(plain), batch).module(), plain, *batch)
    assert_like_simulation(
        torch.export.export(qdq.convert(dynamic), batch).module(), dynamic, *batch
    )


def _both_ways(self, x):
    return x @ self.w @ self.w.T


def with_nan():
    model = qdq.prepare(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), activations=None)
    model[1].weight.data[0, 0] = torch.nan
    return model


def multiplied_both_ways():
    model = Forward(_both_ways, layer=nn.Linear(4, 4))
    model.w = nn.Parameter(torch.randn(4, 4))
    model = qdq.prepare(model, activations=None, all_weights=True)
    model(torch.randn(1, 4))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(4, 4), "has no quantizers"),
        (lambda: qdq.prepare(nn.Sequential(nn.Linear(4, 4))), "'0' has no range yet"),
        (lambda: qdq.prepare(nn.Linear(4, 4), weights=None, activations=TOKENS), "no quantized"),
        (lambda: qdq.prepare(prune.identity(nn.Linear(4, 4), "weight"), activations=None), "prune"),
        (with_nan, "'1' has NaN"),
        (multiplied_both_ways, "'w' is multiplied along two"),
    ],
)
def test_refusals_change_nothing(make, message):
    model = make()
    before = repr(model), list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        qdq.convert(model, inplace=True)
    assert (repr(model), list(model.state_dict())) == before


def test_the_workflow_refuses_a_converted_model(tmp_path):
    x = torch.randn(3, 4)
    converted = qdq.convert(prepared(nn.Sequential(nn.Linear(4, 4)), x, activations=8))
    for call in [
        qdq.prepare,
        qdq.convert,
        lambda model: qdq.calibrate(model, [x]),
        lambda model: qdq.refine(model, [x]),
        lambda model: qdq.report(model, [x]),
        lambda model: qdq.export_onnx(model, (x,), tmp_path / "model.onnx"),
    ]:
        with pytest.raises(ValueError, match="converted already: '0' has a packed weight"):
            call(converted)


@pytest.mark.parametrize(("activations", "op"), [(8, "_packed_sums"), (None, "packed_linear")])
def test_linear_layers_of_a_graph_use_the_kernel(activations, op):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(5, 32)
    quantized = qdq.prepare_graph(model, (x,), activations=activations)
    quantized = qdq.calibrate(quantized, [x]) if activations else quantized
    converted = qdq.convert(quantized)
    with torch.profiler.profile() as profile:
        output = converted(x)
    assert [each.name for each in profile.events()].count(f"torch_qdq::{op}") == 2
    torch.testing.assert_close(output, quantized(x))
