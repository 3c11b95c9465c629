"""Refuses a module's computing with a packed weight where the simulation gave it the float one."""

import inspect
from typing import Any

from torch import Tensor, nn

from torch_qdq._compat import COMPILER_OF_FRAMES, never_compile_alone, outside_graphs
from torch_qdq.packed.lazy import FACTS, read_of_class
from torch_qdq.readers.mode import name_of

WAS_SIMULATED = "was_simulated"  # Marks the modules that a model had when it was packed.
_REFUSAL = (
    "{} computes with the packed weight of a layer without calling it, where the simulation gave "
    "it the float weight. To keep that, call torch_qdq.calibrate(model, batches) before convert, "
    "with batches that reach it. To simulate the packed one, prepare with all_weights=True"
)


def refusal_of_read(owner: nn.Module) -> str | None:
    """For the module that is running. The owner and those that were added later may read."""
    reader = _running_module()
    is_refused = reader is not None and reader is not owner and WAS_SIMULATED in vars(reader)
    return _REFUSAL.format(type(reader).__name__) if is_refused else None


def _running_module() -> nn.Module | None:
    """The innermost. Hooks that kept track of that would slow every call, for a rare read."""
    frame: Any = inspect.currentframe()
    while frame := frame.f_back:
        name = frame.f_globals.get("__name__", "")
        if name.startswith(f"{__package__}.") or frame.f_code.co_name == "__getattr__":
            continue
        if name in (nn.Module.__module__, COMPILER_OF_FRAMES):
            return None  # A hook or the like is reading, or the compiler.
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            return module
    return None


class WeightInGraph(Tensor):
    """Tells a compiled graph its shape and dtype. To compute with it leaves the graph."""

    owner: nn.Module

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name not in FACTS:
            for weight in read_of_class(WeightInGraph, name, args, kwargs):
                _check_unsimulated_read(weight.owner)
        return Tensor.__torch_function__(func, (), args, kwargs)


never_compile_alone(WeightInGraph.__torch_function__)


def weight_in_graph(floats: Tensor, owner: nn.Module) -> Tensor:
    weight = floats.as_subclass(WeightInGraph)
    weight.owner = owner
    return weight


@outside_graphs
def _check_unsimulated_read(owner: nn.Module) -> None:
    if refusal := refusal_of_read(owner):
        raise RuntimeError(refusal)
