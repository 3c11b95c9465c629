"""ggml's grids, full-range integers, and the codes and scales of every format."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from support import assert_same_bits
from torch_qdq.nn import FakeQuantize, FakeQuantizeCodebook
from torch_qdq.nn.settings import FORMATS, GGML_FORMATS


def layer_with(weights, weight=None, dtype=torch.float32, **options):
    layer = nn.Linear(64, 6, dtype=dtype)
    if weight is not None:
        layer.weight.data.copy_(weight)
    return qdq.prepare(layer, weights=weights, **{"activations": None} | options)


def test_full_range_has_the_lowest_code_too():
    weight = torch.linspace(-8, 7, 64).expand(6, 64)
    narrow, _ = layer_with(4, weight).integer_parameters()
    full, _ = layer_with(qdq.WeightSpec(4, full_range=True), weight).integer_parameters()
    assert (narrow.codes.min(), full.codes.min(), full.codes.max()) == (-7, -8, 7)
    assert full.scale.tolist() == [1] * 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", [*FORMATS, *GGML_FORMATS])
def test_codes_and_scales_give_the_simulated_weight(format, dtype):
    layer = layer_with(format, dtype=dtype)
    layer.weight.data[0, :32] = 0
    stored, _ = layer.integer_parameters()
    assert stored.codes.itemsize == 1
    assert stored.dequantize(dtype).equal(layer.simulated_parameters()[0])
    assert qdq.convert(layer).packed_weight.dequantize().equal(stored.dequantize(dtype))
    assert (stored.tensor_scale is None) == (format != "nvfp4")
    if format in GGML_FORMATS:
        assert stored.scale.shape == (6, 2)
        assert stored.scale.half().float().equal(stored.scale)
        assert not stored.dequantize()[0, :32].any()


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "mxfp4"])
def test_grids_are_those_of_ggml(format):
    """ggml picks codes before it rounds the scale, so a few of its codes are not the nearest."""
    gguf = pytest.importorskip("gguf", reason="needs the gguf extra")
    kind, layer = gguf.GGMLQuantizationType[format.upper()], layer_with(format)
    weight, ours = layer.weight.detach(), layer.simulated_parameters()[0].detach()
    blocks = gguf.quantize(weight.numpy(), kind)
    theirs = torch.tensor(gguf.dequantize(blocks, kind))
    assert (ours == theirs).float().mean() > 0.98
    assert ((ours - weight).abs() <= (theirs - weight).abs()).all()
    if format != "mxfp4":
        scales = torch.tensor(blocks).view(6, 2, -1)[..., :2].contiguous().view(torch.float16)
        assert layer.integer_parameters()[0].scale.equal(scales.squeeze(2).float())


def test_inputs_are_those_of_ggml():
    gguf = pytest.importorskip("gguf", reason="needs the gguf extra")
    x, kind = torch.randn(50, 64) * 10, gguf.GGMLQuantizationType.Q8_0
    x[0], x[1] = 0, x[1] * 1e-12
    quantizer = layer_with("q4_0", target="gguf", activations=8).input_quantizer
    expected = torch.tensor(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))
    torch.testing.assert_close(quantizer(x), expected, rtol=0, atol=1e-25)
    x[2, 0] = torch.nan
    output = quantizer(x.requires_grad_())
    assert output.isnan().nonzero().tolist() == [[2, 0]]
    assert torch.autograd.grad(output.sum(), x)[0].eq(1).all()


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_weights_and_ranges_train(format):
    layer, x = layer_with(format, learn_ranges=True), torch.randn(32, 64)
    optimizer, losses = torch.optim.Adam(layer.parameters(), 1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(layer(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.2 * losses[0]
    assert layer.weight_quantizer.log_gain.any()
    stored, _ = layer.integer_parameters()
    assert stored.scale.half().float().equal(stored.scale)


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_a_weight_of_zeros_trains(format):
    layer = layer_with(format, torch.zeros(6, 64))
    layer(torch.ones(64)).sum().backward()
    assert layer.weight.grad.eq(1).all()


def test_a_scale_takes_the_sign_that_fits_the_furthest_value():
    quantizer = FakeQuantizeCodebook([1, -4, 0, 2], axis=0, range_shape=2)
    x = torch.tensor([[8, -4.2, 1, -1.9], [-2, 0.6, 0.9, 0.1]])
    assert quantizer.grid(x)[0].tolist() == [-2, 0.5]
    assert quantizer(x).tolist() == [[8, -4, 0, -2], [-2, 0.5, 1, 0]]
    assert quantizer.stored(x).codes.tolist() == [[1, 3, 2, 0], [1, 0, 3, 2]]


def test_scales_stay_within_their_dtype():
    quantizer = FakeQuantize(symmetric=True, axis=0, per_call=True, scale_dtype=torch.float16)
    scale, _ = quantizer.grid(torch.tensor([[0], [1e30], [127 * 1.0001]]))
    assert scale.tolist() == [2**-24, 65504, 1]


@pytest.mark.parametrize(
    ("target", "weights", "activations", "dtype"),
    [("gguf", "iq4_nl", 8, torch.float32), ("vllm", 4, None, torch.bfloat16)],
)
def test_a_compiler_keeps_the_rounding_of_scales(
    target, weights, activations, dtype, fresh_compiler
):
    sizes, x = torch.logspace(-9, 2, 6)[:, None], torch.randn(6, 64)
    layer = layer_with(weights, x * sizes, dtype, target=target, activations=activations)

    def rounded(x):
        return layer.simulated_parameters()[0], layer.simulated_input(x * sizes)

    assert_same_bits(torch.compile(rounded, fullgraph=True)(x), rounded(x))


def test_q8_0_goes_to_onnx_too(tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    model, x = qdq.prepare(nn.Sequential(nn.Linear(64, 8)), target="gguf"), torch.randn(3, 64)
    assert qdq.export_onnx(model, x, tmp_path / "model.onnx").from_float < 0.02


def test_a_bare_override_keeps_the_blocks_and_the_activations():
    inputs = qdq.ActivationSpec(per_token=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model = qdq.prepare(model, weights="q4_0", activations=inputs, overrides={"0": 6, "1": "q8_0"})
    assert model[0].prepared_with.weights == qdq.WeightSpec(6, block_size=32)
    assert model[1].prepared_with.weights == qdq.WeightSpec(format="q8_0")
    assert model[1].prepared_with.activations == inputs


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FakeQuantizeCodebook("q5_0"), "codebook must be"),
        (lambda: FakeQuantizeCodebook([1, 1, 2]), "different finite values"),
        (lambda: FakeQuantizeCodebook([0, float("inf")]), "different finite values"),
        (lambda: FakeQuantize(scale_dtype=torch.int8), "scale_dtype must be"),
        (lambda: qdq.WeightSpec(format="q4_0", block_size=64), "has blocks of 32"),
        (lambda: qdq.WeightSpec(format="e4m3", full_range=True), "full_range is for integers"),
        (lambda: qdq.WeightSpec(full_range=1), "full_range must be"),
        (lambda: layer_with(8, activations="q4_0"), "activations must be"),
        (lambda: qdq.prepare_graph(nn.Linear(2, 2), torch.ones(2), target="gguf"), "use prepare"),
        (
            lambda: qdq.choose_precision(layer_with("q8_0"), [torch.ones(64)], max_damage=1),
            "widths are fixed",
        ),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
