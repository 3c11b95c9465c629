"""The arguments that a model is traced with for its file."""

import contextlib
from typing import Any

from torch import Tensor
from torch.export import Dim

from torch_qdq._compat import tree_map_only
from torch_qdq.export.simulation import Simulation
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.signature import Signature
from torch_qdq.workflow.batches import cloned
from torch_qdq.workflow.prepare.graph import sizes


def arguments_to_trace(simulation: Simulation, dynamic_shapes: Any) -> Any:
    """The example, with no free size of 1. torch would write that 1 into the graph's reshapes."""
    free = _free_dims(simulation, dynamic_shapes)
    wider = {id(tensor): sizes.widened(tensor, dims) for tensor, dims in free}
    if any(wider[id(tensor)] is not tensor for tensor, _ in free):
        arguments = tree_map_only(Tensor, lambda t: wider.get(id(t), t), simulation.arguments)
        with contextlib.suppress(Exception):  # The 1 may be there to broadcast.
            args, kwargs = cloned(arguments)
            simulation.model(*args, **kwargs)
            return arguments
    return simulation.arguments


def _free_dims(simulation: Simulation, dynamic_shapes: Any) -> list[tuple[Tensor, dict[int, Any]]]:
    model, arguments = simulation.model, simulation.arguments
    if dynamic_shapes is None:
        if not isinstance(model, QuantizedGraph):
            return []
        signature = model.traced_signature
        return [
            (tensor, {dim: Dim.DYNAMIC for dim, (least, most) in enumerate(shape) if least != most})
            for tensor, shape in zip(
                signature.inputs(*arguments), signature.tensors.values(), strict=True
            )
        ]
    signature = Signature.of(model.forward)
    tensors = {k: v for k, v in signature.given(*arguments).items() if isinstance(v, Tensor)}
    try:
        requested = sizes.requested(dynamic_shapes, signature.by_name(*arguments), tensors)
    except ValueError:
        return []  # The exporter takes more forms, and has errors of its own.
    # A size that is left to torch may turn out to be fixed, and must then be the example's.
    return [
        (tensor, {dim: entry for dim, entry in (dims or {}).items() if entry != Dim.AUTO})
        for tensor, dims in zip(tensors.values(), requested, strict=True)
    ]
