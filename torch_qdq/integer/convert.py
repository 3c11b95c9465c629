"""`convert`, and the way from a calibrated graph to the integers that its target runs."""

from dataclasses import replace
from typing import Any

from torch import fx, nn

from torch_qdq._checks import check_choice, check_flags
from torch_qdq._compat import has_hooks
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.nodes import op_of
from torch_qdq.graph.ops import is_apart
from torch_qdq.graph.program import NAME, SUBPROGRAM, Program, fetch
from torch_qdq.integer.arithmetic import ARITHMETIC, CPUS, this_cpu
from torch_qdq.integer.arithmetic.micro import Micro
from torch_qdq.integer.coded_graph import STEP
from torch_qdq.integer.cpus import switched_to
from torch_qdq.integer.freeze import StoredParameters, freeze
from torch_qdq.integer.layers import convert_layers
from torch_qdq.integer.lowering import IntegerRewriter
from torch_qdq.integer.micro.lowering import MicroRewriter
from torch_qdq.integer.model import IntegerModel
from torch_qdq.integer.steps import Parameters
from torch_qdq.nn import model_tree
from torch_qdq.run import models
from torch_qdq.run.modes import plain_settings
from torch_qdq.targets import TARGETS
from torch_qdq.targets.families import aten


def convert(model: nn.Module, *, cpu: str | None = None, inplace: bool = False) -> Any:
    """Returns a model that has integer weights, and no float copy of them.

    A model from `prepare` keeps its class, and its layers compute with `packed_linear`. One from
    `prepare_graph` becomes an `IntegerModel`, which computes what its target computes, bit for
    bit. Either takes and returns floats as the model did, and is on the model's device.

    Args:
        model: Calibrated, if it has static ranges. A graph must be in float32.
        cpu: "x86_64" or "arm64": the build of the runtime whose bits a graph is to give, on any
            host. The default is this machine's. Packed layers give the same bits on both.
        inplace: For a model from `prepare`, changes it a layer at a time, and makes no copy.
    """
    check_flags(inplace=inplace)
    check_choice("cpu", this_cpu() if cpu is None else cpu, CPUS)
    if not isinstance(models.unwrapped(model), QuantizedGraph):
        return convert_layers(models.unwrapped(model), inplace)
    if inplace:
        raise ValueError("inplace must be False for a model from prepare_graph")
    result = convert_on_cpu(model, cpu)
    # Not the first buffer, which may be a constant that the model's code makes on the CPU.
    return result.to([result.anchor, *model.buffers(), *model.parameters()][-1].device)


def convert_on_cpu(model: nn.Module, cpu: str | None = None) -> IntegerModel:
    model = models.unwrapped(model)
    if not isinstance(model, QuantizedGraph):
        raise TypeError(
            f"model must be the result of prepare_graph, but got a {type(model).__name__}"
        )
    arithmetic = ARITHMETIC[arithmetic_name(model.target_name)]
    check_has_no_hooks(model)
    model_tree.refuse_small_floats(model, "convert")
    _check_quantizers(model)
    with plain_settings():
        frozen = freeze(model)
        graph = frozen.eval_trace.program.graph()
        rewriter = (MicroRewriter if isinstance(arithmetic, Micro) else IntegerRewriter)(
            frozen, graph, arithmetic
        )
        rewriter.run()
        result = IntegerModel(model.traced_signature, model.target_name)
        result.float_ops = [*frozen.float_ops, *rewriter.float_ops]
        _move_state(graph, frozen, result)
        result.trace = replace(frozen.eval_trace, program=Program(graph))
        return switched_to(cpu or this_cpu(), result).eval()


def arithmetic_name(target: str) -> str:
    if target not in TARGETS:
        raise ValueError(f"model has the target {target!r}; call register_target for it first")
    name = TARGETS[target].arithmetic
    if name is None or name not in ARITHMETIC:
        raise ValueError(
            f"model has the target {target!r}, whose arithmetic must be one of "
            f"{list(ARITHMETIC)}, but is {name!r}"
        )
    return name


def check_has_no_hooks(model: nn.Module) -> None:
    """The model's own hooks run around its graph, so the result would lack what they do."""
    if has_hooks(model, "forward", "forward_pre"):
        raise ValueError(
            "model has forward hooks of its own, which are no part of its graph. Remove them, or "
            "to have them traced, put the model in an nn.Sequential before prepare_graph"
        )


def _check_quantizers(model: QuantizedGraph) -> None:
    for layer in model_tree.places_of(model).values():
        for tensor, quantizer in layer.quantizers().items():
            if not (quantizer.enabled or is_apart(quantizer)):
                problem = "is switched off; leave its op in float with overrides"
            elif not quantizer.is_ready:
                problem = "has no range yet; call torch_qdq.calibrate(model, batches)"
            elif quantizer.per_call and tensor != "weight":
                problem = "is dynamic, and only export_onnx takes those"
            else:
                continue
            raise ValueError(f"model needs fixed grids. {quantizer.label} {problem}")


def _move_state(graph: fx.Graph, frozen: QuantizedGraph, result: IntegerModel) -> None:
    """Gives `result` all that the graph still reads, and points the nodes there."""
    names: Any = {layer: name for name, layer in model_tree.places_of(frozen).items()}
    paths: dict[int, str] = {}
    for node in list(graph.nodes):
        if STEP in node.meta:
            node.target = result.add_step(node.meta[NAME], node.meta[STEP])
        elif node.op == "call_module":
            op = frozen.get_submodule(node.target)
            if not isinstance(op, StoredParameters):
                raise ValueError(f"model has a table, {names[op]!r}, whose output has no grid")
            step = Parameters(op.stored_weight, op.stored_bias)
            readers = (reader for item in node.users for reader in item.users)
            step.is_for_linear = all(op_of(reader) in aten("linear") for reader in readers)
            node.target = result.add_step(model_tree.joined(names[op], "weight"), step)
        elif node.op == "get_attr" and SUBPROGRAM not in node.meta:
            value = fetch(frozen, node.target)
            if all(user.target is getattr for user in node.users):
                node.target = "anchor"
            else:
                if id(value) not in paths:
                    paths[id(value)] = result.add_state(node.target, value)
                node.target = paths[id(value)]
