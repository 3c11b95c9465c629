"""Names a graph's ops after the modules that ran them."""

import collections
from dataclasses import dataclass

from torch import nn
from torch.fx import Node

from torch_qdq.graph.nodes import LABEL, MODULE, STEP_OF, op_of
from torch_qdq.nn.model_tree import joined, names_by_module


@dataclass(frozen=True)
class OpName:
    """A layer's first op has the layer's name. Others add their own, as in "layer1.0.add"."""

    modules: tuple[str, ...]  # All the names of one module.
    attribute: str
    stands_for_parent: bool

    @property
    def path(self) -> str:
        return joined(self.modules[0], self.attribute)

    @property
    def aliases(self) -> list[str]:
        own = "" if self.stands_for_parent else self.attribute
        return [joined(module, own) for module in self.modules]

    def __str__(self) -> str:
        return self.aliases[0]


def is_layer(module: nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


def name_ops(model: nn.Module, ops: dict[Node, Node | None]) -> dict[Node, OpName]:
    """`ops` has the weight of each op, if any. Those that have one come first for a name."""
    names, found = names_by_module(model), dict[Node, OpName]()
    taken: dict[nn.Module, set[str]] = collections.defaultdict(set)
    first_steps: dict[object, Node] = {}
    for node in sorted(ops, key=lambda each: ops[each] is None):
        if (first := first_steps.setdefault(node.meta.get(STEP_OF, node), node)) is not node:
            found[node] = found[first]
            continue
        module = model.get_submodule(_module_of(node, ops[node]))
        stem = attribute = node.meta.get(LABEL, op_of(node)).rpartition(".")[2].strip("_")
        count = 0
        while attribute in taken[module] or hasattr(module, attribute):
            count += 1
            attribute = f"{stem}_{count}"
        found[node] = OpName(
            tuple(names[module]), attribute, is_layer(module) and not taken[module]
        )
        taken[module].add(attribute)
    return found


def _module_of(node: Node, weight: Node | None) -> str:
    """A parent may use a child's weight and never call it, as MultiheadAttention does."""
    running = node.meta[MODULE]
    if weight is None or weight.op != "get_attr":
        return running
    holder, _, name = str(weight.target).rpartition(".")
    is_child = name == "weight" and (not running or holder.startswith(f"{running}."))
    return holder if is_child else running
