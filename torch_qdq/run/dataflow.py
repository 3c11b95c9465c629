"""Shows which torch functions read which tensors, by watching one run of a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import tree_leaves

# Takes a torch function, its positional and its keyword arguments, and its result.
OnCall = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]


class _Watcher(TorchFunctionMode):
    def __init__(self, on_call: OnCall) -> None:
        super().__init__()
        self.on_call = on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        reads_only_metadata = isinstance(result, int | torch.Size | torch.dtype | torch.device)
        if not reads_only_metadata:
            self.on_call(func, args, kwargs or {}, result)
        return result


@contextlib.contextmanager
def watching(model: nn.Module, on_call: OnCall) -> Iterator[None]:
    """Keeps the model's outputs alive meanwhile.

    So a tensor that is alive at the end was returned, in whatever container, or kept for later.
    """
    outputs: list[Any] = []
    with model.register_forward_hook(lambda *call: outputs.append(call[-1])), _Watcher(on_call):
        yield


def tensors_in(*trees: Any) -> list[Tensor]:
    return [each for each in tree_leaves(trees) if isinstance(each, Tensor)]
