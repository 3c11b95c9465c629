"""The user's model, with a quantized graph in place of its `forward`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import nn

from torch_qdq._compat import is_traced
from torch_qdq._temporary import temporarily
from torch_qdq.graph.channels import ChannelGroup
from torch_qdq.graph.nodes import arguments_of, op_of
from torch_qdq.graph.program import LAST_FLOATS, Program, evaluate, fetch
from torch_qdq.graph.signature import Signature
from torch_qdq.graph.structure import Container, Slot, filled
from torch_qdq.graph.submodules import refuse_direct_calls
from torch_qdq.nn import migration
from torch_qdq.nn.host import Host, PlacedWeight
from torch_qdq.nn.mixins import like_forward_of
from torch_qdq.nn.model_tree import joined
from torch_qdq.nn.refinement import NOT_WHOLE, Refinement
from torch_qdq.targets.families import CONVOLUTIONS


@dataclass(frozen=True)
class Trace:
    """What the model does in one mode. `outputs` is the template of what it returns."""

    program: Program
    outputs: Any


class QuantizedGraph(Host):
    """`prepare_graph` gives a model a subclass of this and of its own class.

    Its submodules still hold the parameters, and now also the quantized ops, but are not called.

    Attributes:
        float_ops: The name of each op that stays in float, and why.
        channel_groups: Where `refine` can scale channels.
        folded_norms: For each BatchNorm that is folded through a reshape, the path of its linear.
    """

    name_prefix = "Quantized"
    traced_signature: Signature
    eval_trace: Trace
    train_trace: Trace
    target_name: str
    float_ops: list[tuple[str, str]]
    channel_groups: Sequence[ChannelGroup] = ()
    folded_norms: Mapping[str, str] = MappingProxyType({})

    __deepcopy__ = None  # That of a GraphModule would bring back the float graph.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not is_traced():  # Factors that one place puts in, another takes out.
            refinements = [each for each in self.modules() if isinstance(each, Refinement)]
            if abs(sum(each.imbalance() for each in refinements)) > 1e-2:
                raise RuntimeError(NOT_WHOLE)
        trace = self.train_trace if self.training else self.eval_trace
        results = trace.program.run(self, *self.traced_signature.inputs(args, kwargs))
        return filled(trace.outputs, iter(results))

    @classmethod
    def members_for(cls, float_class: Any) -> dict[str, Any]:
        @like_forward_of(float_class)
        def forward(self: QuantizedGraph, *args: Any, **kwargs: Any) -> Any:
            return QuantizedGraph.forward(self, *args, **kwargs)

        return {"forward": forward}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for norm, linear in self.folded_norms.items():
            migration.fold_old_norm(
                state_dict, prefix + joined(norm, "batch_norm"), prefix + linear
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # For format 0.2. Unpickling may come here while the model or a submodule is still empty.
        with contextlib.suppress(AttributeError):
            refuse_direct_calls(self)

    @contextlib.contextmanager
    def returning_floats(self) -> Iterator[None]:
        """If it returns none, then for a while it returns those that its outputs are made of."""
        trace, graph = self.eval_trace, self.eval_trace.program.graph()
        if nodes := [each for each in graph.nodes if LAST_FLOATS in each.meta]:
            graph.output_node().args = (nodes,)
            slots = Container(list, dict.fromkeys(range(len(nodes)), Slot()))
            trace = Trace(Program(graph), slots)
        with temporarily([(self, "eval_trace", trace)]):
            yield

    def placed_weights(self) -> list[PlacedWeight]:
        found = {}
        for node in self.eval_trace.program.graph().find_nodes(op="call_module"):
            place = fetch(self, node.target)
            if getattr(place, "weight_quantizer", None) is not None:
                product = next(user for part in node.users for user in part.users)
                groups = 1 if op_of(product) == "aten.linear" else None
                if op_of(product) in CONVOLUTIONS:
                    groups = arguments_of(product)["groups"]
                sources, floats = self._matrices(node.args[0]), partial(evaluate, self, node.args)
                found[place] = PlacedWeight(place, self, sources, floats, groups)
        return list(found.values())

    def _matrices(self, node: Any) -> list[str]:
        value = fetch(self, node.target) if node.op == "get_attr" else None
        if isinstance(value, nn.Parameter):
            return [node.target] * (value.dim() > 1)
        operands = () if node.target is getattr else node.all_input_nodes
        return [name for each in operands for name in self._matrices(each)]


def channel_groups(model: nn.Module) -> list[ChannelGroup]:
    graphs = (each for each in model.modules() if isinstance(each, QuantizedGraph))
    return [group for each in graphs for group in each.channel_groups]
