"""Runs a layer's own `forward` with another weight, and changes no state of the layer."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_qdq._compat import COMPILES_FUNCTION_MODES, never_compile_alone, outside_graphs


class _Substituting(TorchFunctionMode):
    def __init__(self, old: Tensor, new: Tensor) -> None:
        super().__init__()
        self._old, self._new = old, new

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: self._swapped(each) for name, each in (kwargs or {}).items()}
        return func(*[self._swapped(each) for each in args], **options)

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._swapped(each) for each in value])
        return self._new if value is self._old else value


never_compile_alone(_Substituting.__torch_function__)


def _call_with_weight(
    layer: Any, weight: Tensor, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with _Substituting(layer.weight, weight):
        return forward(*args, **kwargs)


call_with_weight: Callable[..., Any] = (
    _call_with_weight if COMPILES_FUNCTION_MODES else outside_graphs(_call_with_weight)
)
