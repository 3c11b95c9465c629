"""Calls whose parameters only a kernel can check, by the words of its assertion."""

import torch

import torch_qdq as qdq


def _call(op, *parameters, input_dtype=torch.float32, **options):
    def on(device):
        tensors = [torch.tensor(values, device=device) for values in parameters]
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        return op(torch.ones(3, 2, dtype=input_dtype, device=device), *tensors, **moved)

    return on


BAD_DEVICE_PARAMETERS = {
    "Invalid range": _call(qdq.quantize_and_dequantize, [0.0, 2.0], 1.0, axis=1),
    "num_bits": _call(qdq.quantize_and_dequantize, num_bits=torch.tensor(62)),
    "scale must be positive": _call(qdq.fake_quantize_affine, [1.0, 1.0, 0.0], axis=0),
    "finite and not negative": _call(qdq.requantize, [0.0, -1.0], axis=1, input_dtype=torch.int32),
    "codebook must be finite": _call(qdq.fake_quantize_codebook, [0.0, torch.nan, 1.0], 1.0),
    "of either sign": _call(qdq.fake_quantize_codebook, [0.0], [-1.0, torch.inf], axis=1),
    "gain must be positive": _call(qdq.fake_quantize_dynamic, [1.0, 0.0], axis=1),
    "tensor_scale must be": _call(qdq.fake_quantize_microscaled, 0.0, format="nvfp4"),
    "zero_point must be within": _call(qdq.quantize_affine, 1.0, 128),
}
