"""The tensors that the format has for one quantized layer, from our own codes."""

from collections.abc import Iterator
from typing import Any

import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from torch import Tensor

from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.integrations.stored_names import StoredNames
from torch_qdq.nn import QuantizedTensor

Rows = Tensor | slice


def layers_of(checkpoint: Checkpoint, stored: StoredNames, name: str) -> dict[str, Rows]:
    """What the file calls the layers that a quantized weight becomes, with the rows of each."""
    if checkpoint.places[name].is_whole_layer:
        return {(stored.renamed(name) or name).removesuffix(".weight"): slice(None)}
    return dict(stored.linears_in(name))


def tensors_of(
    checkpoint: Checkpoint, stored: StoredNames, name: str, dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    """Those of each layer in turn."""
    weight = checkpoint.quantized(name)
    inputs = _of_input(weight.place.input_quantizer, dtype)
    for layer, rows in layers_of(checkpoint, stored, name).items():
        tensors = _of_weight(weight.rows, rows, weight.place.prepared_with, dtype) | inputs
        yield {f"{layer}.{key}": each for key, each in tensors.items()}


def _of_weight(
    weight: QuantizedTensor, rows: Rows, settings: Any, dtype: torch.dtype
) -> dict[str, Tensor]:
    codes, format = weight.codes[rows], settings.weights.format
    scale, zero_point = (
        each.reshape(1) if weight.axis is None else each.reshape(len(weight.codes), -1)[rows]
        for each in (weight.scale, weight.zero_point)
    )
    if format in ("mxfp4", "nvfp4"):
        packed = {"weight_packed": codes[:, 0::2] | codes[:, 1::2] << 4}
        if (tensor_scale := weight.tensor_scale) is None:
            return packed | {"weight_scale": compress_mx_scale(scale, torch.uint8)}
        return packed | {
            "weight_scale": (scale / tensor_scale).to(torch.float8_e4m3fn),
            "weight_global_scale": 1 / tensor_scale.reshape(1),
        }
    tensors = {"weight_scale": scale.to(dtype)}
    if format or settings.activations:
        return tensors | {"weight": codes}
    if not weight.symmetric:
        tensors["weight_zero_point"] = pack_to_int32(zero_point, weight.num_bits, packed_dim=0)
    packed = {"weight_packed": pack_to_int32(codes, weight.num_bits)}
    return tensors | packed | {"weight_shape": torch.tensor(codes.shape)}


def _of_input(quantizer: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    if quantizer is None or quantizer.per_call:
        return {}
    if (tensor_scale := quantizer.tensor_scale(quantizer.scale)) is not None:
        return {"input_global_scale": 1 / tensor_scale.reshape(1)}
    scale, zero_point = quantizer.grid()
    zeros = {} if zero_point is None else {"input_zero_point": zero_point.to(torch.int8)}
    return {"input_scale": scale.to(dtype)} | zeros
