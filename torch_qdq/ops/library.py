"""The registered ops, and the library that Python kernels are added to."""

from typing import Any

import torch

import torch_qdq._extension  # noqa: F401  Defines the ops.

ops = torch.ops.torch_qdq
library = torch.library.Library("torch_qdq", "FRAGMENT")


def keyword_defaults(op: torch._ops.OpOverload) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in op._schema.arguments if each.kwarg_only}
    return defaults | {"dtype": torch.float32} if "dtype" in defaults else defaults
