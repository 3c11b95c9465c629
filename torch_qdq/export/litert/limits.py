"""What LiteRT's kernels take. Past these limits they fail, abort the process, or are wrong."""

import torch

from torch_qdq.export.litert.graph import Unsupported, Value

_ANY_RANK = "RESHAPE GATHER CAST DEQUANTIZE"
_MOST_AXES = {"BATCH_MATMUL": 5, **dict.fromkeys(_ANY_RANK.split(), torch.inf)}

_ANY_TYPE = (
    f"{_ANY_RANK} QUANTIZE TRANSPOSE STRIDED_SLICE CONCATENATION PAD PADV2 SELECT_V2 "
    "RESIZE_NEAREST_NEIGHBOR LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL "
    "TRANSPOSE_CONV"  # Whose first input is a shape.
)
_ON_INT64 = (
    "ADD SUB MUL FLOOR_MOD NEG MAXIMUM MINIMUM SUM CUMSUM REDUCE_PROD REDUCE_MAX REDUCE_MIN "
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL TOPK_V2"
)
_ON_INT32 = f"{_ON_INT64} FLOOR_DIV POW ARG_MAX ARG_MIN"


def check_rank(code: str, values: list[Value]) -> None:
    rank = max(len(each.shape) for each in values)
    if rank > _MOST_AXES.get(code, 6):
        raise Unsupported(f"on {rank} dimensions")


def working_dtype(code: str, x: Value) -> torch.dtype:
    """The type in which a builtin has to get `x`. Most would take narrow integers for codes."""
    if x.dtype.is_floating_point or x.grid is not None or code in _ANY_TYPE.split():
        return x.dtype
    is_wide = x.dtype == torch.int64
    if code not in (_ON_INT64 if is_wide else _ON_INT32).split():
        raise Unsupported(f"in {x.dtype}")
    return torch.int64 if is_wide else torch.int32


def check_sums(bound: int) -> None:
    """For a kernel that adds in int32."""
    if bound >= 2**31:
        raise Unsupported("with sums that can pass 32 bits; leave it in float with overrides")
