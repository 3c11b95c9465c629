"""Gives a converted model the bits of one CPU."""

from dataclasses import replace

from torch.fx import Node

from torch_qdq.graph.nodes import is_volatile, op_of
from torch_qdq.integer.arithmetic import Arithmetic, builds_of
from torch_qdq.integer.arithmetic.xnnpack import Xnnpack
from torch_qdq.integer.kernels import KernelStep
from torch_qdq.integer.model import IntegerModel
from torch_qdq.integer.steps import Lookup
from torch_qdq.targets.families import BLIND


def switched_to(cpu: str, model: IntegerModel) -> IntegerModel:
    """In place.

    A LiteRT file stores the result of a step that the inputs' values do not reach, as x86 gives it.
    """
    reached: set[Node] = set()

    def build_for(node: Node, arithmetic: Arithmetic) -> Arithmetic:
        is_stored = isinstance(arithmetic, Xnnpack) and node not in reached
        return builds_of(arithmetic)["x86_64" if is_stored else cpu]

    for node in model.trace.program.graph().nodes:
        follows = op_of(node) not in BLIND and not reached.isdisjoint(node.all_input_nodes)
        if follows or node.op == "placeholder" or is_volatile(node):
            reached.add(node)
        step = model.get_submodule(node.target) if node.op == "call_module" else None
        if isinstance(step, KernelStep):
            step.arithmetic = build_for(node, step.arithmetic)
        elif isinstance(step, Lookup) and step.form is not None:
            step.use(replace(step.form, arithmetic=build_for(node, step.form.arithmetic)))
    model.cpu_name = cpu
    return model
