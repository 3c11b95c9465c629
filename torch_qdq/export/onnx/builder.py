"""Adds nodes and stored tensors to an ONNX graph."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from torch_qdq._integration.onnx.values import ONNX_DTYPES, Shape
from torch_qdq.export.broadcasts import for_a_row
from torch_qdq.export.onnx.placeholders import DOMAIN, Item
from torch_qdq.run.outputs import unused_name

RUNTIME_DOMAIN = "com.microsoft"
FLOAT8 = ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2


class Builder:
    """Also a `Graph` for the ops' own ONNX forms.

    Attributes:
        place: The node before which others are added.
    """

    place: ir.Node

    def __init__(self, model: ir.Model, items: list[Item]) -> None:
        self.opset_version = model.opset_imports[""]
        self._model, self._items = model, items
        self._stored: dict[Any, ir.Value] = {}

    def item_of(self, value: ir.Value | None) -> Item | None:
        node = None if value is None else value.producer()
        if node is None or node.domain != DOMAIN:
            return None
        return self._items[node.attributes["index"].as_int()]

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.ops(op_type, inputs, attributes)[0]

    def ops(
        self, op_type: str, inputs: Sequence[Any], attributes: Any, count: int = 1
    ) -> Sequence[ir.Value]:
        """An input may also be a tensor, or a list of sizes or axes."""
        domain, _, op_type = op_type.rpartition("::")
        values = [
            self.stored("constant", torch.as_tensor(each, dtype=getattr(each, "dtype", torch.long)))
            if isinstance(each, Tensor | list)
            else each
            for each in inputs
        ]
        node = ir.node(op_type, values, dict(attributes), domain=domain, num_outputs=count)
        self.place.prepend(node)
        self._model.opset_imports.setdefault(domain, 1)
        return node.outputs

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        return self.op("Cast", value, to=ONNX_DTYPES[dtype])

    def stored(self, name: str, tensor: Tensor, packed_as: ir.DataType | None = None) -> ir.Value:
        """Equal tensors, such as tied weights, are stored once."""
        array = ir.tensor(tensor.detach().contiguous()).numpy()  # Which knows float8.
        digest = hashlib.sha256(array.ravel().view("u1").data).digest()
        key = array.dtype, array.shape, packed_as, digest
        # One that was unused has been removed.
        if key not in self._stored or not self._stored[key].is_initializer():
            graph = self._model.graph
            name = unused_name(
                f"{name}_{len(self._stored)}" if name == "constant" else name, graph.initializers
            )
            data = ir.Tensor(
                array if packed_as is None else array.astype(packed_as.numpy()), name=name
            )
            self._stored[key] = ir.val(name, data.dtype, data.shape, const_value=data)
            graph.register_initializer(self._stored[key])
        return self._stored[key]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """The node of `old` stays, with nothing to read it."""
        new.type, new.shape = old.type, old.shape
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)

    def constant(self, values: Any, dtype: torch.dtype) -> ir.Value:
        return self.stored("constant", torch.tensor(values, dtype=dtype))

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        dtype: torch.dtype,
        shape: Shape,
    ) -> ir.Value:
        return self.op(op_type, *inputs, **attributes)


def constant_of(value: ir.Value | None) -> Tensor | None:
    data = None if value is None else ir.convenience.get_const_tensor(value)
    if data is None:
        return None
    return torch.tensor(data.numpy().astype("float32") if data.dtype in FLOAT8 else data.numpy())


def beside_image(constant: Tensor, image: Any) -> Tensor:
    """As an operand of an op on `image`, whose width may be free."""
    width = image.shape[-1] if image.shape is not None and image.shape.rank() == 4 else None
    is_known = constant.dim() in (3, 4) and type(width) is int
    return for_a_row(constant, -3, -1, image.shape[-1]) if is_known else constant


def only_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def rank_of(value: ir.Value) -> int:
    assert value.shape is not None
    return value.shape.rank()
