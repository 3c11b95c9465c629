"""The bytes in which ggml stores rows."""

import torch
from gguf import GGMLQuantizationType, LlamaFileType
from torch import Tensor

from torch_qdq.nn import QuantizedTensor
from torch_qdq.nn.settings import GGML_BLOCK

FLOAT_TYPES = {
    torch.float32: GGMLQuantizationType.F32,
    torch.float16: GGMLQuantizationType.F16,
    torch.bfloat16: GGMLQuantizationType.BF16,
}
FILE_TYPES = {
    GGMLQuantizationType.Q8_0: LlamaFileType.MOSTLY_Q8_0,
    GGMLQuantizationType.Q4_0: LlamaFileType.MOSTLY_Q4_0,
    GGMLQuantizationType.IQ4_NL: LlamaFileType.MOSTLY_IQ4_NL,
    GGMLQuantizationType.MXFP4: LlamaFileType.MOSTLY_MXFP4_MOE,
}


def float_bytes(rows: Tensor, kind: GGMLQuantizationType) -> Tensor:
    dtype = next(dtype for dtype, each in FLOAT_TYPES.items() if each == kind)
    return _bytes(rows.to(dtype)).view(len(rows), -1)


def block_bytes(rows: QuantizedTensor, kind: GGMLQuantizationType) -> Tensor:
    """Each block is its scale and then its codes."""
    codes = _bytes(rows.codes).view(-1, GGML_BLOCK)
    if kind != GGMLQuantizationType.Q8_0:
        low, high = codes.chunk(2, dim=1)
        codes = low | high << 4
    if kind == GGMLQuantizationType.MXFP4:  # A power of two, as float32's exponent bits.
        scales = (rows.scale.float().view(torch.int32) >> 23).to(torch.uint8)
    else:
        scales = rows.scale.half()
    return torch.cat([_bytes(scales).view(len(codes), -1), codes], 1).view(len(rows.codes), -1)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)
