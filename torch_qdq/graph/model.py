"""The user's model, with a quantized graph in place of its `forward`."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from torch import nn

from torch_qdq.graph.program import Program
from torch_qdq.graph.signature import Signature
from torch_qdq.graph.structure import filled
from torch_qdq.graph.submodules import refuse_direct_calls
from torch_qdq.nn.fake_quantize import load_refinements_anew


@dataclass(frozen=True)
class Trace:
    """What the model does in one mode. `outputs` is the template of what it returns."""

    program: Program
    outputs: Any


class QuantizedGraph(nn.Module):
    """`prepare_graph` gives a model a subclass of this and of its own class.

    Its submodules still hold the parameters, and now also the quantized ops, but are not called.

    Attributes:
        float_ops: The name of each op that stays in float, and why.
    """

    float_class: type[nn.Module]
    traced_signature: Signature
    eval_trace: Trace
    train_trace: Trace
    target_name: str
    float_ops: list[tuple[str, str]]

    __deepcopy__ = None  # That of a GraphModule would bring back the float graph.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trace = self.train_trace if self.training else self.eval_trace
        results = trace.program.run(self, *self.traced_signature.inputs(args, kwargs))
        return filled(trace.outputs, iter(results))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        load_refinements_anew(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # For format 0.2. Unpickling may come here while the model or a submodule is still empty.
        with contextlib.suppress(AttributeError):
            refuse_direct_calls(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_model, (self.float_class,), self.__getstate__()


@functools.cache
def graph_class(float_class: Any) -> type[QuantizedGraph]:
    # Exporters and trainers read the names of the arguments.
    @functools.wraps(float_class.forward, updated=())
    def forward(self: QuantizedGraph, *args: Any, **kwargs: Any) -> Any:
        return QuantizedGraph.forward(self, *args, **kwargs)

    members = {"float_class": float_class, "forward": forward}
    return type(f"Quantized{float_class.__name__}", (QuantizedGraph, float_class), members)


def _new_model(float_class: type) -> QuantizedGraph:
    return object.__new__(graph_class(float_class))
