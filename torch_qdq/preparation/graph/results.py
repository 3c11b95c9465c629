"""What a graph does after its last layers."""

from torch import Tensor, fx, nn
from torch.fx import Node

from torch_qdq.graph import ElementwiseOp
from torch_qdq.graph.nodes import example, is_float, op_of
from torch_qdq.graph.program import LAST_FLOATS, fetch
from torch_qdq.preparation.graph.masks import is_product
from torch_qdq.targets.families import CONCATENATIONS, aten

_SOURCES = CONCATENATIONS + aten("sigmoid softmax")


def leading_to_products(graph: fx.Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if is_product(node) or node in found:
            found.update([node, *node.all_input_nodes])
    return found


def may_hold_scores(graph: fx.Graph) -> set[Node]:
    """The nodes that come of a probability or a concatenation, and lead to no product."""
    before_products = leading_to_products(graph)
    found: set[Node] = set()
    for node in graph.nodes:
        operands = [each for each in node.all_input_nodes if each not in before_products]
        if node not in before_products and any(
            each in found or op_of(each).removesuffix("_") in _SOURCES for each in operands
        ):
            found.add(node)
    return found


def note_last_floats(graph: fx.Graph, model: nn.Module) -> None:
    """For a model that returns none, as after an argmax. Its damage is then measured on these."""

    def has_floats(node: Node) -> bool:
        return node.op == "call_module" or is_float(node)

    pending = graph.output_node().all_input_nodes
    if any(map(has_floats, pending)):
        return
    seen = set(pending)
    while pending:
        node = pending.pop()
        is_tensor = node.op == "call_module" or isinstance(example(node), Tensor)
        if is_tensor and has_floats(node) and not _is_rounded(node, model):
            node.meta[LAST_FLOATS] = True
        else:
            pending += [each for each in node.all_input_nodes if each not in seen]
            seen.update(pending)


def _is_rounded(node: Node, model: nn.Module) -> bool:
    """Such floats are as good as integers, and have no gradient."""
    if node.op != "call_module":
        return op_of(node) == "aten.round"
    if isinstance(module := fetch(model, str(node.target)), ElementwiseOp):
        return "aten.round" in map(op_of, module.function.graph().nodes)
    return _is_rounded(node.all_input_nodes[0], model)
