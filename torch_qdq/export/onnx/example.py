"""The arguments that a model is traced with for its file, and their free sizes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from torch_qdq._compat import tree_leaves, tree_map_only
from torch_qdq.export.onnx import ends
from torch_qdq.export.simulation import Simulation
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.signature import Signature
from torch_qdq.graph.structure import Path, shown
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.mixins import Mixin, like_forward_of, mix_in
from torch_qdq.preparation.graph import sizes
from torch_qdq.run.state import copied


class Example:
    """That of a simulation, as the exporter and the check need it."""

    def __init__(self, simulation: Simulation, dynamic_shapes: Any) -> None:
        self.simulation, self._dynamic_shapes = simulation, dynamic_shapes
        if isinstance(simulation.model, QuantizedLayer):
            mix_in(simulation.model, _NamedArguments)

    def to_trace(self, frozen: nn.Module) -> tuple[Any, Any]:
        """The arguments and `dynamic_shapes`, which by default free what may vary in a graph."""
        simulation, dynamic_shapes = self.simulation, self._dynamic_shapes
        arguments = _widened(simulation, dynamic_shapes)
        if dynamic_shapes is not None or not isinstance(simulation.model, QuantizedGraph):
            return arguments, dynamic_shapes
        free = ShapesCollection()
        for tensor, dims in _free_dims(simulation, None).values():
            free[tensor] = dict.fromkeys(dims, Dim.AUTO)
        return arguments, free.dynamic_shapes(frozen, *simulation.arguments)

    def name_inputs(self, model: Any, names: list[Any]) -> list[Any]:
        """Takes the exporter's name for each leaf of the arguments, and returns the file's."""
        if self._dynamic_shapes is None:
            feeds = dict(zip(names, tree_leaves(self.simulation.arguments), strict=True))
            ends.name_sizes(model, feeds, _size_names(self.simulation))
        return names

    def others(self) -> dict[str, Simulation]:
        """Further calls to check the file on, by what an error calls them."""
        return {}

    def as_given(self) -> Simulation:
        """Once the file is checked: with the model's own outputs, and none that the file adds."""
        return self.simulation


class _NamedArguments(Mixin):
    """A prepared layer takes `*args`, which `dynamic_shapes` would have to spell out."""

    @classmethod
    def members_for(cls, float_class: Any) -> dict[str, Any]:
        original = float_class
        while issubclass(original, Mixin):
            original = original.float_class

        @like_forward_of(original)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return float_class.forward(self, *args, **kwargs)

        return {"forward": forward}


def _size_names(simulation: Simulation) -> dict[Tensor, dict[int, str]]:
    """Those that `prepare_graph` was given for the free sizes of each tensor of the example."""
    if not isinstance(simulation.model, QuantizedGraph):
        return {}
    signature = simulation.model.traced_signature
    given = signature.given(*simulation.arguments)
    return {given[path]: names for path, names in (signature.size_names or {}).items()}


def _widened(simulation: Simulation, dynamic_shapes: Any) -> Any:
    """The example, with no free size of 1. torch would write that 1 into the graph's reshapes."""
    try:
        free = _free_dims(simulation, dynamic_shapes).values()
    except ValueError:
        return simulation.arguments  # The exporter takes more forms than we do.
    wider = {id(tensor): sizes.widened(tensor, dims) for tensor, dims in free}
    if any(wider[id(tensor)] is not tensor for tensor, _ in free):
        arguments = tree_map_only(Tensor, lambda t: wider.get(id(t), t), simulation.arguments)
        with contextlib.suppress(Exception):  # The 1 may be there to broadcast.
            args, kwargs = copied(arguments)
            simulation.model(*args, **kwargs)
            return arguments
    return simulation.arguments


@contextlib.contextmanager
def naming_bad_shapes(simulation: Simulation, dynamic_shapes: Any) -> Iterator[None]:
    """The exporter's own errors for these blame the model."""
    try:
        yield
    except Exception as error:
        traced = _free_dims(simulation, None)
        for path, (_, dims) in _free_dims(simulation, dynamic_shapes).items():
            if path in traced and (fixed := dims.keys() - traced[path][1].keys()):
                raise ValueError(
                    f"dynamic_shapes frees dimension {min(fixed)} of {shown(path)}, which is "
                    "fixed in the graph. Pass dynamic_shapes to prepare_graph instead"
                ) from error
        raise


def _free_dims(
    simulation: Simulation, dynamic_shapes: Any
) -> dict[Path, tuple[Tensor, dict[int, Any]]]:
    model, arguments = simulation.model, simulation.arguments
    if dynamic_shapes is None:
        if not isinstance(model, QuantizedGraph):
            return {}
        given = model.traced_signature.given(*arguments)
        return {
            path: (given[path], {d: Dim.DYNAMIC for d, (a, b) in enumerate(bounds) if a != b})
            for path, bounds in model.traced_signature.tensors.items()
        }
    signature = Signature.of(model.forward)
    tensors = {k: v for k, v in signature.given(*arguments).items() if isinstance(v, Tensor)}
    requested = sizes.requested(dynamic_shapes, signature.by_name(*arguments), tensors)
    return {
        path: (tensor, {d: entry for d, entry in (dims or {}).items() if _must_vary(entry)})
        for (path, tensor), dims in zip(tensors.items(), requested, strict=True)
    }


def _must_vary(entry: Any) -> bool:
    """A size that is left to torch may turn out to be fixed, and must then be the example's."""
    return entry == Dim.DYNAMIC or isinstance(entry, Dim | str)
