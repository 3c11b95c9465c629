"""From a layer's settings to its quantizers."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._groups import group_shape
from torch_qdq.nn import FakeQuantize, FakeQuantizeFloat, FakeQuantizeMicroscaled, Table
from torch_qdq.nn.codebook import CODEBOOKS, FakeQuantizeCodebook
from torch_qdq.nn.settings import GGML_BLOCK, GGML_FORMATS, ActivationSpec, Settings, WeightSpec
from torch_qdq.nn.small_floats import AnyFakeQuantize
from torch_qdq.nn.transposed import TransposedWeightQuantizer
from torch_qdq.ops.small_floats import FLOAT_FORMATS, MICROSCALED_FORMATS


def weight_quantizer(
    settings: Settings, weight: Tensor, axis: int, groups: int, *, has_shape: bool = True
) -> AnyFakeQuantize | None:
    """`axis` has the output channels. `groups` is a transposed convolution's, or else 1."""
    spec, input_axis = settings.weights, 0 if axis % weight.dim() else min(weight.dim() - 1, 1)
    if spec is None:
        return None
    if spec.format in MICROSCALED_FORMATS:
        return _microscaled(spec, input_axis, per_call=True)
    options: dict[str, Any] = {"per_call": True, "learn_range": settings.learn_ranges}
    if spec.per_channel:
        block_size = GGML_BLOCK if spec.format in GGML_FORMATS else spec.block_size
        block_size = block_size if weight.dim() == 2 else None
        axis = axis if block_size is None else input_axis
        shape = group_shape(weight.shape, axis, block_size) if has_shape else None
        options |= {"axis": axis, "block_size": block_size, "range_shape": shape}
    if spec.format in GGML_FORMATS:
        options["scale_dtype"] = torch.float16
    if spec.format in CODEBOOKS:
        del options["per_call"]
        return FakeQuantizeCodebook(spec.format, **options)
    if spec.format in FLOAT_FORMATS:
        return FakeQuantizeFloat(spec.format, **options)
    is_static = settings.activations is not None and settings.activations.has_fixed_codes
    # In older releases of ONNX Runtime, QLinearConv takes one zero point for all channels.
    symmetric = spec.symmetric or (spec.per_channel and weight.dim() > 2 and is_static)
    options |= {"symmetric": symmetric, "narrow_range": symmetric and not spec.full_range}
    options |= {"round_mode": settings.target.round_mode}
    if spec.per_channel and groups > 1:
        options["range_shape"] = weight.size(axis) * groups
        return TransposedWeightQuantizer(spec.num_bits, groups=groups, **options)
    return FakeQuantize(spec.num_bits, **options)


def quantizer_of_rows(settings: Settings) -> AnyFakeQuantize | None:
    """For a matrix of any shape, which therefore learns one gain for all of its ranges."""
    return weight_quantizer(settings, torch.empty(1, 1), 0, 1, has_shape=False)


def channel_axis_of_activations(weight: Tensor) -> int | None:
    """For the input and the output of a matrix or a convolution, with or without a batch."""
    return 1 - weight.dim() if weight.dim() > 1 else None


def activation_quantizer(settings: Settings, channel_axis: int | None) -> AnyFakeQuantize | None:
    """A tensor has tokens if its `channel_axis` is -1. That is None if no weight tells."""
    spec, target = settings.activations, settings.target
    if spec is None:
        return None
    if spec.format in MICROSCALED_FORMATS:
        return _microscaled(spec, channel_axis or -1, per_call=not spec.is_static)
    if spec.block_size is not None:
        # The kernels for such blocks multiply by the inverse, and have no place for a learned gain.
        return FakeQuantize(
            spec.num_bits,
            symmetric=True,
            narrow_range=True,
            axis=channel_axis or -1,
            block_size=spec.block_size,
            per_call=True,
            reciprocal=True,
        )
    per_token = spec.per_token and channel_axis == -1
    options: dict[str, Any] = {"per_call": not spec.is_static, "per_token": per_token}
    options |= {"learn_range": settings.learn_ranges}
    if spec.format is not None:
        return FakeQuantizeFloat(spec.format, **options)
    symmetric = spec.symmetric or (target.symmetric_past_8_bits and spec.num_bits > 8)
    options |= {"round_mode": target.round_mode} if per_token else target.per_tensor_rounding
    signed = target.signed_activations or symmetric
    return FakeQuantize(spec.num_bits, signed=signed, symmetric=symmetric, **options)


def table(settings: Settings, activation: nn.Module) -> Table:
    is_wide = settings.activations is not None and settings.activations.num_bits > 8
    return Table(
        activation,
        torch.int16 if is_wide else torch.int8,
        learn_range=settings.learn_ranges,
        **settings.target.per_tensor_rounding,
    )


def _microscaled(
    spec: WeightSpec | ActivationSpec, axis: int, *, per_call: bool
) -> FakeQuantizeMicroscaled:
    assert spec.format is not None
    return FakeQuantizeMicroscaled(
        spec.format, axis=axis, scale_rounding=spec.scale_rounding, per_call=per_call
    )
