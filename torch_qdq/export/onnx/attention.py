"""Attention for a query that may see no key, as the padding on the left of a prompt is."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_qdq.readers.mode import name_of


class ZeroingBlindQueries(TorchFunctionMode):
    """torch gives them zeros, but its exporter would write the mean of all values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if name_of(func) != "scaled_dot_product_attention":
            return result
        mask = args[3] if len(args) > 3 else (kwargs or {}).get("attn_mask")
        if mask is None or mask.dtype != torch.bool:
            return result
        return result * mask.any(-1, keepdim=True)
