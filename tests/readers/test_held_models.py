import copy
import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_qdq as qdq
from held_models import first_output, held, language_model, tokens
from models import calibrate, quantized, report

KINDS = ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "mamba", "transformer", "lstm", "gru"]
TOKENS = qdq.ActivationSpec(per_token=True)


class FloatProducts(TorchDispatchMode):
    """Finds the parameters that reach a product's kernel through none of our ops."""

    def __init__(self, model):
        super().__init__()
        self.found, self.kept = set(), []
        self.names = {
            each.untyped_storage().data_ptr(): name
            for name, each in model.named_parameters()
            if each.dim() > 1 and "embed" not in name and "bias" not in name
        }

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, kind = func(*args, **(kwargs or {})), func.__name__.partition(".")[0]
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        names = {self.names.get(each.untyped_storage().data_ptr()) for each in tensors} - {None}
        if re.search("mm$|conv|rnn|attention|encoder_layer", kind):
            self.found |= names
        elif names and kind in ("index", "clone", "_to_copy"):
            self.names[result.untyped_storage().data_ptr()] = names.pop()
            self.kept.append(result)
        return result


def weights_in_products(model, batch):
    with FloatProducts(model) as products:
        model(*batch)
    return products.found


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_in_a_product_is_quantized_and_gets_a_gradient(kind):
    model, batch = held(kind)
    weights = weights_in_products(model, batch)
    routers = {each for each in weights if each.endswith((".gate.weight", ".router.weight"))}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        prepared = quantized(model, batch, all_weights=True, learn_ranges=True)
    assert len(weights) > 4
    with torch.no_grad():
        assert weights_in_products(prepared, batch) == routers
    assert weights_in_products(prepared.train(), batch) == routers
    output = first_output(prepared(*batch))
    (output * torch.randn_like(output)).sum().backward()
    for name, parameter in prepared.named_parameters():
        assert parameter.grad is not None, name
        assert parameter.grad.any() or name not in weights, name
    assert dict(model.named_parameters()).keys() <= dict(prepared.named_parameters()).keys()
    assert 0 < report(prepared, batch).damage < 1e-2


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_way_to_run_experts_gives_the_same(kind):
    model, batch = held(kind)
    options = {"weights": qdq.WeightSpec(4, block_size=16), "activations": TOKENS}
    prepared, logits, offsets = qdq.prepare(model, all_weights=True, **options), [], []
    for implementation in "eager", "batched_mm", "grouped_mm":
        prepared.set_experts_implementation(implementation)
        logits.append(prepared(*batch).logits)
        refined = qdq.refine(copy.deepcopy(prepared), [tokens_of_seed()], methods="gptq")
        experts = refined.model.layers[0].mlp.experts
        offsets.append(experts.gate_up_proj_quantizers.refinement.offsets)
    for each, moved in zip(logits, offsets, strict=True):
        torch.testing.assert_close(each, logits[0], rtol=0, atol=2e-3)
        assert (moved == offsets[0]).float().mean() > 0.99
        assert moved.view(4, -1).any(1).all()


def tokens_of_seed():
    return torch.randint(3, 64, (16, 32), generator=torch.Generator().manual_seed(0))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(4, 24, 10))

    def forward(self, *inputs):
        return torch.cat([x @ self.experts[index] for index, x in enumerate(inputs)])


def test_gptq_goes_by_each_experts_own_tokens_and_leaves_a_starved_one():
    mixers = torch.randn(3, 24, 24) * torch.logspace(0, -2, 24)[:, None]

    def inputs(*counts):
        return tuple(
            torch.randn(count, 24) @ each for count, each in zip(counts, mixers, strict=True)
        )

    model, unseen = Routed(), inputs(500, 500, 500)
    plain = qdq.prepare(model, all_weights=True, weights=3, activations=None)
    refined = qdq.refine(copy.deepcopy(plain), [inputs(400, 400, 23)], methods="gptq", metric="mse")
    before, after = (
        (m(*unseen) - model(*unseen)).square().view(3, -1).mean(1) for m in (plain, refined)
    )
    assert (after[:2] < before[:2] / 3).all()
    offsets = refined.experts_quantizers.refinement.offsets
    assert offsets.view(4, -1).any(1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("kind", ["mixtral", "mamba"])
def test_generation_with_a_cache_agrees_with_the_whole_sequence(kind):
    model = qdq.prepare(
        language_model(kind, use_cache=True), all_weights=True, weights=3, activations=None
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(tokens(1, 5), do_sample=False, min_new_tokens=3, **options)
    whole = model(result.sequences[:, :-1], output_hidden_states=True)
    torch.testing.assert_close(
        torch.stack(result.logits, 1), whole.logits[:, 4:], atol=1e-4, rtol=0
    )
    assert len(whole.hidden_states) == 2


def test_bfloat16_and_gradient_checkpointing():
    model, x = language_model("mixtral").bfloat16().train(), tokens()
    prepared, gradients = qdq.prepare(model, all_weights=True, activations=TOKENS), []
    for _ in range(2):
        loss = prepared(x, labels=x).loss
        gradients.append(torch.autograd.grad(loss, prepared.model.layers[0].mlp.experts.down_proj))
        prepared.gradient_checkpointing_enable()
    assert gradients[0][0].equal(gradients[1][0])


@pytest.mark.parametrize(
    ("kind", "share"), [("mixtral", "78%"), ("transformer", "60%"), ("lstm", "99%")]
)
def test_prepare_warns_of_a_gap_and_names_the_option(kind, share):
    with pytest.warns(UserWarning, match="in float") as caught:
        qdq.prepare(held(kind)[0])
    assert re.match(
        f"{share} of the weights stay in float.*all_weights=True", str(caught[-1].message)
    )
    assert caught[-1].filename == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"overrides": {"*.experts": None}}, {"weights": None}])
def test_a_gap_that_was_asked_for_gives_no_warning(options):
    assert isinstance(
        qdq.prepare(language_model("mixtral"), **options).lm_head, qdq.nn.QuantizedLayer
    )


def test_calibrate_names_the_option_for_a_layer_that_its_parent_reads():
    with pytest.warns(UserWarning, match="conv1d.*dt_proj.*all_weights"):
        calibrate(qdq.prepare(language_model("mamba")), tokens())


@pytest.mark.parametrize("all_weights", [False, True])
def test_a_swapped_layer_is_named_with_the_true_reason(all_weights):
    overrides = {"*.0.mlp.up_proj": None}
    model = quantized(
        language_model("llama"), tokens(), overrides=overrides, all_weights=all_weights
    )
    model.resize_token_embeddings(72, mean_resizing=False)
    assert {each.name: each.reason for each in report(model, tokens()).skipped} == {
        "model.embed_tokens": "it needs embeddings=True",
        "model.layers.0.mlp.up_proj": "left in float by request",
        "lm_head": "prepare has not seen it, as when it is added or swapped in later",
    }


def test_calibrating_leaves_one_set_of_hooks_for_hidden_states():
    batch = {"input_ids": tokens(), "output_hidden_states": True}
    model = qdq.calibrate(qdq.prepare(language_model("llama")), [batch, batch])
    assert len(model(**batch).hidden_states) == 3
