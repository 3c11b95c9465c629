"""Gives the weights of a recurrent layer their grids. The layer itself computes in float."""

import operator

from torch import fx, nn
from torch.fx import Node

from torch_qdq.graph.nodes import arguments_of, example, op_of, set_argument
from torch_qdq.nn.model_tree import joined
from torch_qdq.nn.place import Place
from torch_qdq.nn.settings import Settings
from torch_qdq.preparation import quantizers
from torch_qdq.run.outputs import unused_name
from torch_qdq.targets.families import RECURRENT


def _layers(graph: fx.Graph) -> list[Node]:
    return [node for node in graph.nodes if op_of(node) in RECURRENT]


def matrices_of(graph: fx.Graph) -> dict[Node, Node]:
    """Each parameter that is a matrix, with its layer."""
    return {
        node: layer
        for layer in _layers(graph)
        for node in arguments_of(layer)["params"]
        if node.op == "get_attr" and example(node).dim() == 2
    }


def add_places(model: nn.Module, settings: dict[Node, Settings]) -> dict[str, str]:
    """Returns the path of each matrix's place, by the matrix's own."""
    paths: dict[str, str] = {}
    for node, each in settings.items():
        path, weight = str(node.target), example(node)
        with weight.device:
            quantizer = quantizers.weight_quantizer(each, weight, 0, 1)
        if quantizer is not None:
            holder, _, name = path.rpartition(".")
            parent, place = model.get_submodule(holder), Place(name)
            quantizer.label, place.prepared_with = f"The quantizer of {path!r}", each
            place.add_quantizer("weight", quantizer)
            attribute = unused_name(f"{name}_place", dir(parent))
            parent.add_module(attribute, place.train(parent.training))
            paths[path] = joined(holder, attribute)
    return paths


def add_calls(graph: fx.Graph, paths: dict[str, str]) -> None:
    for layer in _layers(graph):
        parameters = list(arguments_of(layer)["params"])
        with graph.inserting_before(layer):
            for index, node in enumerate(parameters):
                if node.op == "get_attr" and node.target in paths:
                    pair = graph.call_module(paths[node.target], (node, None))
                    parameters[index] = graph.call_function(operator.getitem, (pair, 0))
        set_argument(layer, "params", parameters)
