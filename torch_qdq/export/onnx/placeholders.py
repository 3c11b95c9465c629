"""Stands one node in for each quantizer, weight and table while torch traces a frozen model.

The exporter's time grows with the nodes that it sees, and it has no 4-bit tensors. How these are
written also depends on their neighbours, which shows only in the ONNX graph.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.graph.ops import FixedGrid, JoinedGrid
from torch_qdq.integer.arithmetic import arithmetic_on, this_cpu
from torch_qdq.integer.chains import Link
from torch_qdq.integer.freeze import FrozenElementwiseOp, StoredParameters
from torch_qdq.integer.grid import Grid
from torch_qdq.integer.lookup import Form, tabulated
from torch_qdq.nn import FakeQuantize, QuantizedTensor, Table
from torch_qdq.nn.model_tree import LoneQuantizer, joined, modules_of, places_of
from torch_qdq.nn.place import Place
from torch_qdq.nn.transposed import by_channel, by_group

DOMAIN = "torch_qdq"


@dataclass(frozen=True, eq=False)
class Bias:
    name: str
    values: QuantizedTensor | Tensor


@dataclass(frozen=True, eq=False)
class Lookup:
    """A function's entries for each byte, as a code of `input`, and any chain that gives them.

    Attributes:
        error: How far a file's result may be from the function's, before either is rounded.
    """

    name: str
    input: Grid
    entries: Tensor
    factors: Tensor | None
    links: list[Link]
    error: float


Item = FakeQuantize | QuantizedTensor | Bias | Lookup  # The tensor is a weight.


def install(frozen: nn.Module, *, has_unsigned_activations: bool, has_tables: bool) -> list[Item]:
    """Returns what the placeholders stand for, by their attribute "index"."""
    items: list[Item] = []

    def added(item: Item) -> int:
        items.append(item)
        return len(items) - 1

    layers = places_of(frozen)
    for layer in layers.values() if has_unsigned_activations else ():
        if not isinstance(layer, Table | LoneQuantizer):
            for tensor, quantizer in layer.quantizers().items():
                if tensor != "weight" and isinstance(quantizer, FakeQuantize):
                    _make_unsigned(quantizer)
    for name, layer in layers.items():
        if isinstance(layer, StoredParameters):
            vars(layer)["simulated"] = _parameters_of(name, layer, added)
        elif has_tables and (lookup := _lookup_of(name, layer)):
            layer.forward = partial(_like, added(lookup))  # type: ignore[method-assign]
    for quantizer in modules_of(frozen, FakeQuantize).values():
        if _has_placeholder(quantizer):
            quantizer.forward = partial(_quantized, added(quantizer), quantizer.forward)  # type: ignore[method-assign]
    return items


def _make_unsigned(quantizer: FakeQuantize) -> None:
    """The same grid. ONNX Runtime's own conversion of int8 can leave a graph that it rejects."""
    if quantizer.code_dtype == torch.int8 and not quantizer.per_call:
        quantizer.quant_min += 128
        quantizer.quant_max += 128
        quantizer.zero_point = (quantizer.zero_point.int() + 128).to(torch.uint8)
        quantizer.symmetric = False


def _has_placeholder(quantizer: Any) -> bool:
    """Any other is traced as the ops that it calls."""
    return (
        type(quantizer) in (FakeQuantize, FixedGrid, JoinedGrid)
        and (quantizer.enabled and quantizer.is_ready)
        and (quantizer.axis is None or quantizer.per_token or quantizer.block_size is not None)
        and (quantizer.is_fused or not quantizer.per_call)
    )


def suits_kernels(quantizer: FakeQuantize) -> bool:
    """Whether the runtime's integer kernels take its codes, and round as it does."""
    rounding = quantizer.round_mode, quantizer.reciprocal
    return quantizer.num_bits <= 8 and rounding == ("HALF_TO_EVEN", False)


def _lookup_of(name: str, op: Place) -> Lookup | None:
    ends: Any = op.input_quantizer, op.output_quantizer
    if not isinstance(op, FrozenElementwiseOp) or not all(
        _has_placeholder(each) and suits_kernels(each) and not each.per_call for each in ends
    ):
        return None
    (input, output), factors = map(Grid.of, ends), op.factors()
    form = Form.of(op.form, op, arithmetic_on(this_cpu(), "onnxruntime"))
    entries, links = tabulated(op, form, factors, input, output)
    codes = (entries.float() - tabulated(op, None, factors, input, output)[0]).abs().max()
    # Half a step for the rounding, and one for a tie within the chain.
    error = (float(codes) + 1.5) * output.scale if links else 0
    return Lookup(name, input, entries, factors, links, error)


def _parameters_of(
    name: str, layer: StoredParameters, added: Callable[[Item], int]
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    weight, bias, groups = layer.stored_weight, layer.stored_bias, layer.stored_weight.groups
    codes = by_channel(weight.codes, groups)  # A file has the scales along one axis.
    index = added(replace(weight, codes=codes, groups=1, name=joined(name, "weight")))
    of_weight, of_bias = partial(_placeholder, index, [], codes.shape), None
    if bias is not None:
        shape = (bias if isinstance(bias, Tensor) else bias.codes).shape
        of_bias = partial(_placeholder, added(Bias(joined(name, "bias"), bias)), [], shape)
    return lambda *_: (by_group(of_weight(), groups), None if of_bias is None else of_bias())


def _placeholder(index: int, inputs: list[Tensor], shape: Any) -> Tensor:
    symbolic = partial(torch.onnx.ops.symbolic, f"{DOMAIN}::Placeholder", version=1)
    return symbolic(inputs, {"index": index}, dtype=torch.float32, shape=shape)


def _like(index: int, input: Tensor) -> Tensor:
    return _placeholder(index, [input], input.shape)


def _quantized(index: int, forward: Any, input: Tensor, grid: Any = None) -> Tensor:
    is_plain = grid is None and input.dtype == torch.float32 and input.dim() > 0
    return _like(index, input) if is_plain else forward(input, grid)
