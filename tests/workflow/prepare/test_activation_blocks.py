"""Activations with a range for each block of channels."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import torch_qdq as qdq
from models import Forward, calibrate, report
from support import assert_same_bits
from torch_qdq import ActivationSpec, WeightSpec
from torch_qdq.nn.settings import with_numbers

BLOCKS = ActivationSpec(8, block_size=32)
SCHEME = {"weights": WeightSpec(4, 32), "activations": BLOCKS}


def rounded(x, dim=-1, most=127):
    def block(values):
        scale = values.abs().amax(dim, keepdim=True) / most
        return ((values * (1 / scale)).round() * scale).nan_to_num()

    return torch.cat([block(each) for each in x.split(32, dim)], dim)


def uneven(*shape):
    return torch.randn(shape) * torch.randn(shape).exp()


def test_values_of_a_short_last_block_and_of_zeros():
    layer = qdq.prepare(nn.Linear(8, 1), activations=ActivationSpec(block_size=3))
    x = torch.tensor([-127, 0.5, 1.5, 0, 0, 0, 254, -5.2])
    assert layer.input_quantizer(x).tolist() == [-127, 0, 2, 0, 0, 0, 254, -6]


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "litert-reference"])
def test_ties_fall_as_with_the_inverse_of_the_scale(target):
    x = (torch.randint(-127, 127, (64, 32)) + 0.5).index_fill(1, torch.tensor(0), 127)
    x *= torch.rand(64, 1) + 1
    layer = qdq.prepare(nn.Linear(32, 1), target=target, **SCHEME)
    assert layer.input_quantizer(x).equal(rounded(x))


@pytest.mark.parametrize("shape", [(64,), (2, 3, 70), (4, 5), (0, 64)])
@pytest.mark.parametrize("is_conv1d", [False, True])
def test_linear_needs_no_calibration(shape, is_conv1d, device):
    layer, x = nn.Linear(shape[-1], 6), uneven(*shape)
    weight = layer.weight.detach()
    if is_conv1d:
        utilities = pytest.importorskip("transformers.pytorch_utils", reason="needs transformers")
        layer = utilities.Conv1D(6, shape[-1])
        layer.weight.data = weight.t().contiguous()
    codes = qdq.fake_quantize_dynamic(
        weight, quant_min=-7, quant_max=7, axis=1, block_size=32, symmetric=True
    )
    expected = functional.linear(rounded(x), codes[0], layer.bias)
    actual = qdq.prepare(layer, **SCHEME).to(device)(x.to(device))
    torch.testing.assert_close(actual.cpu(), expected)


def test_fewer_bits_and_outputs():
    layer, x = nn.Linear(40, 50), uneven(3, 40)
    spec = ActivationSpec(4, block_size=32)
    prepared = qdq.prepare(layer, weights=None, activations=spec, outputs=True)
    assert prepared(x).equal(rounded(layer(rounded(x, most=7)), most=7))


@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("is_graph", [False, True])
def test_convolution_has_blocks_at_each_position(cls, is_graph):
    model, x = nn.Sequential(cls(40, 4, 2)), uneven(2, 40, 3, 3)
    options = {"weights": None, "activations": BLOCKS}
    prepared = qdq.prepare_graph(model, x, **options) if is_graph else qdq.prepare(model, **options)
    assert_same_bits(prepared(x), model(rounded(x, 1)))


@pytest.mark.parametrize(
    ("product", "weight", "input", "dim"),
    [
        (lambda x, w: x @ w, (40, 6), (3, 40), -1),
        (lambda x, w: w @ x, (6, 40), (40, 35), 0),
        (lambda x, w: functional.linear(x, w[1]), (2, 6, 40), (3, 40), -1),
        (torch.bmm, (2, 40, 6), (2, 3, 40), -1),
        (lambda x, w: torch.einsum("eit,eoi->eto", x, w), (2, 6, 40), (2, 40, 35), 1),
        (functional.conv1d, (6, 40, 2), (2, 40, 35), 1),
    ],
)
def test_own_weight_has_blocks_along_the_sum(product, weight, input, dim):
    model = Forward(lambda self, x: product(x, self.w), w=nn.Parameter(torch.randn(weight)))
    prepared = qdq.prepare(model, weights=None, activations=BLOCKS, all_weights=True)
    torch.testing.assert_close(prepared(x := uneven(*input)), model(rounded(x, dim)))


def test_attention_projections():
    attention, x = nn.MultiheadAttention(40, 1, bias=False), uneven(5, 40)
    query, key, value = functional.linear(rounded(x), attention.in_proj_weight).chunk(3, -1)
    mixed = (query @ key.t() / 40**0.5).softmax(-1) @ value
    prepared = qdq.prepare(attention, weights=None, activations=BLOCKS, all_weights=True)
    torch.testing.assert_close(prepared(x, x, x)[0], attention.out_proj(rounded(mixed)))


def test_experts_agree_however_they_are_multiplied():
    from held_models import language_model, tokens

    model, ids = language_model("mixtral"), tokens()
    prepared = qdq.prepare(model, weights=None, activations=BLOCKS, all_weights=True)
    experts, inputs = prepared.model.layers[0].mlp.experts, uneven(6, 32)
    floats, chosen = model.model.layers[0].mlp.experts, torch.full((6, 1), 2)
    gate, up = functional.linear(rounded(inputs), floats.gate_up_proj[2]).chunk(2, -1)
    expected = functional.linear(rounded(functional.silu(gate) * up), floats.down_proj[2])
    for implementation in "eager", "batched_mm", "grouped_mm":
        prepared.set_experts_implementation(implementation)
        torch.testing.assert_close(experts(inputs, chosen, torch.ones(6, 1)), expected)
        assert 0 < (prepared(ids)[0] - model(ids)[0]).abs().max() < 0.1


def test_gradient_passes_and_only_the_weights_learn_ranges():
    layer = qdq.prepare(nn.Linear(70, 4), learn_ranges=True, **SCHEME)
    gains = [name for name, _ in layer.named_parameters() if "gain" in name]
    assert gains == ["weight_quantizer.log_gain"]
    x = uneven(500, 70).requires_grad_()
    assert torch.autograd.grad(layer.input_quantizer(x).sum(), x)[0].eq(1).all()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["llama", "mixtral", "transformer"])
def test_calibrate_report_and_refine(kind):
    from held_models import first_output, held

    model, batch = held(kind)
    prepared = qdq.prepare(model, all_weights=True, **SCHEME)
    before = first_output(prepared(*batch))
    assert_same_bits(first_output(calibrate(prepared, batch)(*batch)), before)
    batches = [held(kind)[1] for _ in range(8)]
    damage = report(prepared, *batches).damage
    qdq.refine(prepared, batches, progress=False)
    assert 0 < report(prepared, *batches).damage < damage


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_size": 0}, ValueError, "block_size must be"),
        ({"block_size": 1.5}, TypeError, "block_size must be"),
        ({"block_size": 32, "format": "e4m3"}, ValueError, "block_size is for integers"),
        ({"block_size": 32, "per_token": True}, ValueError, "block_size .* leave out per_token"),
        ({"block_size": 32, "dynamic": True}, ValueError, "block_size .* leave out dynamic"),
    ],
)
def test_bad_specs(options, error, message):
    with pytest.raises(error, match=message):
        ActivationSpec(**options)


def test_other_numbers_keep_the_finest_range_that_they_can():
    assert with_numbers(BLOCKS, 4) == ActivationSpec(4, block_size=32)
    assert with_numbers(BLOCKS, "e4m3") == ActivationSpec(format="e4m3", per_token=True)
    assert with_numbers(BLOCKS, "nvfp4") == ActivationSpec(format="nvfp4", dynamic=True)


def test_integer_models_refuse_them(tmp_path):
    x = torch.randn(2, 64)
    model = qdq.prepare_graph(nn.Sequential(nn.Linear(64, 4)), x, target="litert", **SCHEME)
    message = "input quantizer of layer '0' is dynamic, and only export_onnx takes those"
    with pytest.raises(ValueError, match=message):
        qdq.convert(model)
    pytest.importorskip("ai_edge_litert", reason="needs the litert extra")
    with pytest.raises(ValueError, match=message):
        qdq.export_litert(model, x, tmp_path / "model.tflite")
