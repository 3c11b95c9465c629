"""A graph reads its submodules' parameters. A call of one would compute in float, so it raises."""

from functools import partial
from typing import Any, NoReturn

from torch import nn

from torch_qdq.nn.place import Place


def refuse_direct_calls(model: nn.Module) -> None:
    """Of each submodule that has a quantized op, at any depth."""
    for name, module in model.named_modules():
        has_op = any(isinstance(each, Place) for each in module.modules())
        if name and has_op and not isinstance(module, Place):
            # Not a hook, which a call of `forward` itself would pass by.
            vars(module)["forward"] = partial(_refuse_call, name)


def _refuse_call(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"Layer {name!r} was called directly, and would compute in float: after prepare_graph, "
        "only the whole model's forward is quantized. To quantize a part or another method, pass "
        "prepare_graph a module whose forward calls it, or use prepare"
    )
