"""The inputs of the target "vllm", held to the functions of compressed-tensors."""

import pytest
import torch

import torch_qdq as qdq

pytest.importorskip("compressed_tensors", reason="needs the compressed-tensors extra")

from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from vllm_schemes import SCHEMES

# The package's own name for each, and what differs from that.
PRESETS = {
    "W8A8": ("W8A8", {}),
    "W8A8 asymmetric": ("W8A8", {"symmetric": False}),
    "W8A8 static": ("W8A8", {"dynamic": False, "strategy": "tensor"}),
    "W8A8 static asymmetric": ("W8A8", {"dynamic": False, "strategy": "tensor"}),
    "FP8": ("FP8_DYNAMIC", {}),
    "FP8 static": ("FP8", {}),
    "NVFP4": ("NVFP4", {}),
    "MXFP4": ("MXFP4", {}),
}


def quantizer_of(scheme, dtype=torch.float32, **options):
    weights, activations = SCHEMES[scheme]
    options |= {"target": "vllm", "weights": weights, "activations": activations}
    quantizer = qdq.prepare(torch.nn.Linear(64, 4), **options).to(dtype).input_quantizer
    return quantizer if quantizer.per_call else quantizer.set_range(-21.7, 33.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scheme", PRESETS)
def test_values_are_the_packages(scheme, dtype):
    sizes = torch.randn(4, 256, 1).mul(6).exp2()
    input = (torch.randn(4, 256, 64) * sizes).to(dtype)
    input[0, 0], input[0, 1], input[0, 2, :32] = 0, input[0, 1].abs(), 0
    input[1] = torch.randint(-28, 29, (256, 64)) / 8  # With many ties.
    quantizer, (preset, changes) = quantizer_of(scheme, dtype), PRESETS[scheme]
    arguments = preset_name_to_scheme(preset, []).input_activations.model_copy(update=changes)

    global_scale = 1 / quantizer.tensor_scale(input).view(1) if scheme == "NVFP4" else None
    if arguments.dynamic:
        scale, zero_point = compute_dynamic_scales_and_zp(input, arguments, None, global_scale)
    else:
        scale, zero_point = quantizer.grid()
        scale = scale.to(dtype)
    expected = fake_quantize(input, scale, zero_point, arguments, global_scale)
    for is_trained in False, True:
        found = quantizer(input.requires_grad_(is_trained))
        assert found.dtype == dtype
        assert found.equal(expected)
    assert quantizer(input[:0]).shape == (0, 256, 64)


@pytest.mark.parametrize("scheme", PRESETS)
def test_gradients_pass_unless_a_stored_range_clips(scheme):
    quantizer, input = quantizer_of(scheme, learn_ranges=True), torch.randn(3, 64)
    input[0, 0] = 100
    quantizer(input.requires_grad_()).sum().backward()
    assert input.grad[0, 0] == ("static" not in scheme)
    assert (input.grad[1:] == 1).all()
    assert [bool(each.grad) for each in quantizer.parameters()] == [True] * ("static" in scheme)


@pytest.mark.parametrize("scheme", ["FP8 static", "W8A8 static"])
def test_a_quotient_that_overflows_float16_is_clipped(scheme):
    quantizer = quantizer_of(scheme, torch.float16)
    assert 33 < quantizer(torch.full((64,), 6e4, dtype=torch.float16)).max() < 34
