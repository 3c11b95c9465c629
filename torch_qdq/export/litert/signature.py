"""Builds the graph of a file from its inputs to its outputs."""

from typing import Any

from torch import Tensor

from torch_qdq.export.litert.builder import Builder, Operand, in_order
from torch_qdq.export.litert.graph import DTYPES, Graph, Unsupported, Value
from torch_qdq.export.litert.lowering import Recorder, Result
from torch_qdq.export.litert.micro_ops import for_micro
from torch_qdq.graph import structure
from torch_qdq.graph.nodes import op_of, value_readers
from torch_qdq.integer.freeze import FACTORS
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.model import IntegerModel
from torch_qdq.integer.steps import Quantize
from torch_qdq.run.outputs import named_outputs, unused_name
from torch_qdq.targets import TARGETS, families

TAP, CHOICE = "tensor ", "choice "  # These start the names of outputs that are for the check.


def is_delegated(model: IntegerModel) -> bool:
    return TARGETS[model.target_name].arithmetic == "xnnpack"


def is_for_micro(model: IntegerModel) -> bool:
    return TARGETS[model.target_name].arithmetic == "litert-micro"


def input_names(model: IntegerModel) -> list[str]:
    names: list[str] = []
    for path in model.traced_signature.tensors:
        names.append(unused_name("_".join(map(str, path)).lstrip("*"), names))
    return names


def check_inputs(model: IntegerModel, inputs: list[Tensor]) -> None:
    for name, tensor in zip(input_names(model), inputs, strict=True):
        if tensor.dtype not in DTYPES:
            raise TypeError(f"In example_args, {name} is {tensor.dtype}, which a file cannot take")
        if not tensor.numel():
            raise ValueError(f"In example_args, {name} is empty")
        if tensor.isnan().any() or tensor.isposinf().any():  # A mask may have minus infinity.
            raise ValueError(f"In example_args, {name} is not finite, so LiteRT has no code for it")


def graph_of(
    model: IntegerModel, inputs: list[Tensor], *, integer_io: bool, has_taps: bool = False
) -> Graph:
    """`has_taps` makes each quantized tensor, and all indices that are picked, a further output."""
    add = Builder(is_delegated=is_delegated(model))
    recorder, given = Recorder(model, add), []
    placeholders = model.trace.program.graph().find_nodes(op="placeholder")
    for name, node, tensor in zip(input_names(model), placeholders, inputs, strict=True):
        value = Value(tuple(tensor.shape), tensor.dtype)
        if integer_io and tensor.is_floating_point():
            value.grid = _only_grid(model, name, node)
            value.dtype = value.grid.dtype
        add.graph.inputs[name] = value
        given.append(Result(tensor, in_order(value)))

    for name, result in _named(model, recorder.run(given)).items():
        add.name = name
        try:
            _add_output(add, name, _output(add, recorder, name, result, integer_io))
        except Unsupported as error:
            raise NotImplementedError(
                f"model has an output that cannot be written for LiteRT, {name!r}: it needs an op "
                f"{error}"
            ) from None
    for name, codes in recorder.tensors.items() if has_taps else ():
        _add_output(add, TAP + name, add.as_in_torch(codes))
    for count, indices in enumerate(recorder.choices if has_taps else ()):
        _add_output(add, f"{CHOICE}{count}", add.as_in_torch(indices))
    add.graph.remove_unused()
    return for_micro(add.graph) if is_for_micro(model) else add.graph


def _only_grid(model: IntegerModel, name: str, placeholder: Any) -> Grid:
    steps = [
        model.get_submodule(str(user.target)) if user.op == "call_module" else None
        for user in value_readers(placeholder)
    ]
    if _is_smoothed(placeholder):
        raise ValueError(
            f"integer_io=True needs one grid for each float input, but SmoothQuant has given each "
            f"channel of {name} its own. Leave out integer_io, or prepare the model again and call "
            "refine with methods that lack 'smoothquant'"
        )
    if len(steps) != 1 or not isinstance(steps[0], Quantize):
        raise ValueError(
            f"integer_io=True needs one grid for each float input, but {name} is unused, or is "
            "read in float or on several grids"
        )
    return steps[0].output


def _is_smoothed(node: Any) -> bool:
    moves = families.REARRANGEMENTS + families.SELECTIONS
    return any(
        _is_smoothed(user)
        if op_of(user) in moves
        else any(
            str(each.target).endswith(f"_quantizer.{FACTORS}") for each in user.all_input_nodes
        )
        for user in node.users
    )


def _named(model: IntegerModel, results: list[Result]) -> dict[str, Result]:
    # A copy for each place, since one tensor may be returned twice.
    copies = [r.example.detach() if isinstance(r.example, Tensor) else r.example for r in results]
    by_copy = dict(zip(map(id, copies), results, strict=True))
    outputs = named_outputs(structure.filled(model.trace.outputs, iter(copies)))
    if not outputs:
        raise TypeError("model must return a tensor, or a tuple, dict or dataclass that holds one")
    return {name: by_copy[id(each)] for name, each in outputs.items()}


def _output(add: Builder, recorder: Recorder, name: str, result: Result, integer_io: bool) -> Value:
    x: Operand = add.operand(result.written)
    codes = recorder.codes_behind.get(x)
    if codes is not None and codes.value.grid is not None:
        value = add.as_in_torch(codes)  # Codes are cheaper to transpose.
        if integer_io:
            return value
        return add.unary("DEQUANTIZE", in_order(value), dtype=x.value.dtype).value
    if integer_io and x.value.dtype.is_floating_point:
        raise ValueError(
            f"integer_io=True needs a grid for each float output, but {name} comes of a float op. "
            "Leave out integer_io, which a uint8 input does not need"
        )
    return add.as_in_torch(x)


def _add_output(add: Builder, name: str, value: Value) -> None:
    """An output that is an input, a constant or another output needs a tensor of its own."""
    if value.data is not None or value in (*add.graph.inputs.values(), *add.graph.outputs.values()):
        value = add.op("RESHAPE", [value, value.shape], in_order(value)).value
    add.graph.outputs[name] = value
