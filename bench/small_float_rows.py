"""FP8, MX and NVFP4 beside the compiled formula, and beside torchao's round trips if asked."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import formulas
import torch_qdq as qdq
from formulas import compiled
from rows import Row
from timing import Call


def _torchao_fp8_rows(x: Tensor) -> Tensor:
    from torchao.quantization import Float8Tensor, PerRow

    return Float8Tensor.from_hp(x, granularity=PerRow()).dequantize()


def _torchao_mx(x: Tensor, elements: torch.dtype) -> Tensor:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(x, elements).dequantize(x.dtype)


def _torchao_nvfp4(x: Tensor, tensor_scale: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale).dequantize(x.dtype)


def small_float_rows(x: Tensor, *, with_torchao: bool) -> Iterator[Row]:
    """Every peer has to give our values exactly."""

    def row(name: str, ours: Call, formula: Call, torchao: Call) -> Row:
        peers = {"torch.compile": formula} | ({"torchao": torchao} if with_torchao else {})
        return Row(name, ours, x.neg, peers)

    ours, formula = partial(qdq.fake_quantize_float, x, axis=0), compiled(formulas.fp8_rows, x)
    fp8 = row("FP8 per row", ours, formula, partial(_torchao_fp8_rows, x))
    fp8.peers["compiled cast"] = compiled(formulas.fp8_rows_by_cast, x)
    yield fp8

    for name, format, elements in [
        ("MXFP8", "mxfp8_e4m3", torch.float8_e4m3fn),
        ("MXFP4", "mxfp4", torch.float4_e2m1fn_x2),
    ]:
        ours = partial(qdq.fake_quantize_microscaled, x, format=format)
        yield row(name, ours, compiled(formulas.mx, x, format), partial(_torchao_mx, x, elements))

    scale = x.abs().max() / 2688
    ours = partial(qdq.fake_quantize_microscaled, x, scale, format="nvfp4")
    yield row("NVFP4", ours, compiled(formulas.nvfp4, x, scale), partial(_torchao_nvfp4, x, scale))
