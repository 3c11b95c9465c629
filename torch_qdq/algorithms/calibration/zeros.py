"""Tells apart the quantizers of a graph that have seen only zeros."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.fx import Node

from torch_qdq.algorithms.calibration.observers import Range
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.nodes import fixed_nodes, op_of
from torch_qdq.graph.program import fetch
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.targets.families import REARRANGEMENTS, SELECTIONS, aten

_ZEROS = aten("zeros zeros_like new_zeros")
_KEEPING_ZEROS = "call_module", *REARRANGEMENTS, *SELECTIONS, *aten("linear")


def settle_zeros(model: nn.Module, ranges: dict[Quantizer, Range]) -> list[Quantizer]:
    """Returns those that would clip other values, as that of a state which starts at 0 cannot.

    A constant that is added, such as a fresh bias, gets the range of the sum, so that it can learn.
    """
    zeros = {each for each in ranges if not _reach(ranges, each)}
    for host in model_tree.modules_of(model, QuantizedGraph).values() if zeros else ():
        graph = host.eval_trace.program.graph()
        fixed, blank, calls = fixed_nodes(graph), set[Node](), dict[Quantizer, list[Node]]()
        for node in graph.nodes:
            op, operands = op_of(node), node.all_input_nodes
            operands = operands if op == "aten.mul" else operands[: op in _KEEPING_ZEROS]
            if op in _ZEROS or (op == "aten.full" and node.args[1] == 0) or blank & {*operands}:
                blank.add(node)
            if op == "call_module" and (module := fetch(host, node.target)) in zeros:
                calls.setdefault(module, []).append(node)
        for quantizer, (first, *others) in calls.items():
            is_addend = all(op_of(each) in aten("add sub") for each in first.users)
            if blank.issuperset([first, *others]):
                zeros.remove(quantizer)
            elif is_addend and not others and first.args[0] in fixed:
                place = fetch(host, str(first.target).rpartition(".")[0])
                if reach := _reach(ranges, place.output_quantizer):
                    ranges[quantizer] = ranges[quantizer][0] - reach, ranges[quantizer][1] + reach
                    zeros.remove(quantizer)
    return [each for each in ranges if each in zeros]


def _reach(ranges: Mapping[Quantizer, Range], quantizer: Quantizer) -> float:
    return float(torch.cat(ranges[quantizer]).abs().max()) if quantizer in ranges else 0
