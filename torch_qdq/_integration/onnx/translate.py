"""From a call of an op to its ONNX form."""

from typing import Any

import torch

from torch_qdq._compat import outside_the_trace
from torch_qdq._integration.definition import Arguments, OnnxForm, OpDefinition
from torch_qdq._integration.onnx.values import Value


def translate(definition: OpDefinition, given: Arguments) -> Any:
    """Takes arguments by name, with `Value`s for tensors. Returns the outputs' handles."""
    arguments = definition.defaults | given
    check_exportable(definition, arguments)
    input = arguments["input"]
    # Constants are 1-d. With a Reshape beside int8 codes, ONNX Runtime can break its own graph.
    if input.rank == 0:
        arguments["input"] = input.node("Expand", input.constant([1], torch.int64), shape=(1,))
    result = _form_of(definition).translate(**arguments)
    first, *others = result if isinstance(result, tuple) else [result]
    first = first.take(first.constant(0, torch.int64)) if input.rank == 0 else first
    return (first.handle, *(each.handle for each in others)) if others else first.handle


def check_exportable(definition: OpDefinition, arguments: Arguments) -> None:
    """Also raises what the op would for its options, by running it on one element."""
    form = _form_of(definition)
    if refusal := form.refusal(definition.defaults | arguments):
        raise NotImplementedError(refusal)
    fills = form.valid_parameters(arguments)

    def stand_in(name: str, value: Any) -> Any:
        if not isinstance(value, Value | torch.Tensor):
            return value
        shape = () if name in definition.parameters else value.shape
        shape = (1,) * len(shape) if name in definition.data else shape
        shape = tuple(size if type(size) is int else 1 for size in shape)  # Or it is dynamic.
        return torch.full(shape, fills.get(name, 1), device="cpu").to(value.dtype)

    with outside_the_trace():
        definition.op(**{name: stand_in(name, value) for name, value in arguments.items()})


def _form_of(definition: OpDefinition) -> OnnxForm:
    if definition.onnx is None:
        raise NotImplementedError(f"{definition.op} has no ONNX form")
    return definition.onnx
