"""What code gets that reads a packed weight by itself, as experts and attention layers do."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_qdq._compat import (
    attention_in_steps,
    never_compile_alone,
    new_wrapper_tensor,
    tree_leaves,
    tree_map_only,
)
from torch_qdq.packed.matrix import FLOAT_INPUT, PackedMatrix
from torch_qdq.packed.weight import RowLayout
from torch_qdq.readers.mode import name_of, read_by, simulated_input, simulated_output
from torch_qdq.readers.parts import CASTS, MOVES, RESHAPES, VIEWS, Move, moved_like
from torch_qdq.readers.products import PRODUCTS, Role, operands_of

# Questions that need no values.
FACTS = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__", "dtype"),
    *("device", "get_device", "layout", "element_size", "itemsize", "stride", "storage_offset"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "is_floating_point", "is_complex"),
    *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_quantized", "is_contiguous"),
    *("is_mps", "is_xpu", "nbytes", "result_type"),
}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_OTHER = {-1: -2, -2: -1}  # Of a matrix's two dimensions.
_MATMULS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm"}
_READ_ONLY = (
    "A packed weight cannot be changed. Change the model before convert, and keep adapters beside "
    "a converted one. For floats of your own, call the layer's packed_weight.dequantize()"
)


@dataclass(frozen=True, eq=False)
class PackedPart:
    """What `moves` have made of a packed weight.

    Attributes:
        place: Has what the simulation does to the input and the output of a product, if anything.
        refusal: Why nothing may compute with its values, if so.
        like: A meta tensor of its shape.
        is_view: Whether the strides of that tell where its elements are in the matrix.
        chosen: The indices that its last move has gathered along the first axis of a view.
    """

    matrix: PackedMatrix
    layout: RowLayout
    dtype: torch.dtype
    place: Any
    like: Tensor
    is_view: bool
    refusal: str | None
    moves: tuple[Move, ...] = ()
    chosen: list[int] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.like.shape if self.chosen is None else (len(self.chosen), *self.like.shape[1:])

    def check(self) -> None:
        if self.refusal:
            raise RuntimeError(self.refusal)

    def floats(self) -> Tensor:
        self.check()
        return moved_like(self.layout.from_rows(self.matrix.dequantize(self.dtype)), self.moves)

    def first_rows(self, summed: int) -> list[int] | None:
        """Where each of its matrices starts, if they are whole rows that run along that axis."""
        like, length = self.like, self.matrix.length
        if not (self.is_view and like.dim() in (2, 3) and summed in _OTHER and like.numel()):
            return None
        starts = [int(like.storage_offset())]
        if like.dim() == 3:
            indices = range(len(like)) if self.chosen is None else self.chosen
            starts = [starts[0] + index * like.stride(0) for index in indices]
        has_rows = (like.size(summed), like.stride(summed)) == (length, 1)
        has_rows &= like.stride(_OTHER[summed]) == length or like.size(_OTHER[summed]) == 1
        is_aligned = all(start % length == 0 for start in starts)
        return [start // length for start in starts] if has_rows and is_aligned else None


class LazyWeight(Tensor):
    """A tensor whose products run on the packed codes. Any other use of it dequantizes them."""

    part: PackedPart

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in FACTS:
            return super().__torch_function__(func, types, args, kwargs)
        if name == "data_ptr":  # Callers check its alignment, or whether two weights overlap.
            return 0
        if func is functional.multi_head_attention_forward:
            return attention_in_steps(*args, **kwargs)
        if func is functional.embedding and (rows := _looked_up(*args, **kwargs)) is not None:
            return rows
        if name in PRODUCTS:
            return _multiply(name, func, *operands_of(name, args, kwargs))
        if not read_of_class(LazyWeight, name, args, kwargs):
            args, kwargs = tree_map_only(LazyWeight, lambda each: _blank(each.part), (args, kwargs))
            return func(*args, **kwargs)
        first = args[0] if args else next(iter(kwargs.values()))
        if isinstance(kwargs.get("out"), LazyWeight):
            raise RuntimeError(_READ_ONLY)
        if isinstance(first, LazyWeight):
            freezes = name in ("requires_grad_", "__set__") and args[-1] is False
            if name == "data":  # With its values, as it is often assigned to another's data.
                return _standing_for(first.part, replace(first.part, refusal=None).floats())
            if name == "detach" or freezes:
                return first
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                raise RuntimeError(_READ_ONLY)
            if name in MOVES and args:
                return _moved(first, Move(name, func, args[1:], kwargs, None))
        return func(*_in_float(args), **_in_float(kwargs))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For what reads a tensor from C++, as `torch.tensor` does."""
        return func(*_in_float(args), **_in_float(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _standing_for, (self.part,)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self


never_compile_alone(LazyWeight.__torch_function__)


def read_of_class(cls: type, name: str, args: Any, kwargs: Any) -> list[Any]:
    """The tensors of that class whose values a call needs."""
    read = tree_leaves(read_by(name, (*args, *kwargs.values())))
    return [each for each in read if isinstance(each, cls)]


def lazy_weight(
    matrix: PackedMatrix,
    layout: RowLayout,
    dtype: torch.dtype,
    place: Any = None,
    refusal: str | None = None,
) -> Tensor:
    rows = torch.empty(len(matrix.codes), matrix.length, dtype=dtype, device="meta")
    # An exported graph cannot depend on which experts have tokens.
    is_view = layout.groups == 1 and layout.num_bits <= 8 and not torch.compiler.is_exporting()
    return _standing_for(
        PackedPart(matrix, layout, dtype, place, layout.from_rows(rows), is_view, refusal)
    )


def _standing_for(part: PackedPart, values: Tensor | None = None) -> Tensor:
    codes, dtype = part.matrix.codes, part.like.dtype
    if torch.compiler.is_exporting():  # A fake tensor can be given no other class.
        lazy = new_wrapper_tensor(LazyWeight, part.shape, dtype=dtype, device=codes.device)
    else:
        # `other.data = lazy` takes its memory without asking, and would crash on having none.
        lazy = (_blank(part) if values is None else values).as_subclass(LazyWeight)
    lazy.part = part
    return lazy


def _blank(part: PackedPart) -> Tensor:
    return part.matrix.codes.new_full((), torch.nan, dtype=part.like.dtype).expand(part.shape)


def _in_float(tree: Any) -> Any:
    return tree_map_only(LazyWeight, lambda lazy: lazy.part.floats(), tree)


def _moved(lazy: LazyWeight, move: Move) -> Any:
    part = lazy.part
    is_view = part.is_view and part.chosen is None
    index: Any = move.args[0] if move.name == "__getitem__" else None
    if is_view and isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64):
        if index.dim() == 0:
            return _moved(lazy, replace(move, args=(int(index),)))
        if index.dim() == 1 and lazy.dim() == 3:
            chosen = [range(len(lazy))[each] for each in index.tolist()]
            return _standing_for(replace(part, moves=(*part.moves, move), chosen=chosen))
    if move.name in CASTS and move.name != "clone":
        probe = move.applied_to(part.matrix.codes.new_empty([0] * lazy.dim(), dtype=lazy.dtype))
        if isinstance(probe, str):  # From `type()`.
            return probe
        if (probe.dtype, probe.device) == (lazy.dtype, lazy.device):
            return lazy

    pieces = index if isinstance(index, tuple) else [index]
    is_basic = all(each is ... or isinstance(each, int | slice | None) for each in pieces)
    if move.name in VIEWS or (move.name == "__getitem__" and is_basic):
        moved = move.applied_to(part.like if is_view else part.like.new_empty(part.shape))
    elif move.name in RESHAPES:
        moved, is_view = move.applied_to(part.like.new_empty(part.shape)), False
    else:
        # A copy stays lazy only so that a product finds the quantizer of its input.
        floats = move.applied_to(part.floats())
        if part.place is None or floats.device != lazy.device:
            return floats
        moved, is_view = floats.to("meta"), False

    def result(like: Tensor, move: Move) -> Tensor:
        moves = *part.moves, move
        return _standing_for(replace(part, like=like, is_view=is_view, moves=moves, chosen=None))

    if isinstance(moved, Tensor):
        return result(moved, move)
    return tuple(result(each, replace(move, index=at)) for at, each in enumerate(moved))


def _looked_up(input: Tensor, weight: Any, max_norm: Any = None, **_: Any) -> Tensor | None:
    """None unless the entries are the rows of the packed matrix."""
    part = weight.part if isinstance(weight, LazyWeight) else None
    if part is None or part.moves or part.layout.axes != (1,) or max_norm is not None:
        return None
    part.check()
    rows = part.matrix.rows(input.flatten()).dequantize(part.dtype)
    return rows.view(*input.shape, part.matrix.length)


def _multiply(name: str, func: Any, given: list[Any], options: dict[str, Any]) -> Tensor:
    for role in PRODUCTS[name][1](given):
        lazy, at = given[role.place], role.input_place
        if not isinstance(lazy, LazyWeight) or at is None or isinstance(given[at], LazyWeight):
            continue
        lazy.part.check()
        place, output = lazy.part.place, _packed_product(name, role, given, options)
        if output is None:
            if place is not None:
                given[at] = simulated_input(place, role, given[at])
            output = func(*_in_float(given), **_in_float(options))
        return output if place is None else simulated_output(place, role, output)
    return func(*_in_float(given), **_in_float(options))


def _packed_product(
    name: str, role: Role, given: list[Any], options: dict[str, Any]
) -> Tensor | None:
    """None if the op cannot compute it."""
    assert role.input_place is not None
    part, input = given[role.place].part, given[role.input_place]
    is_known = name in _MATMULS or role.bias_place is not None or role.ends_place is not None
    if not is_known or role.is_convolution or any(each is not None for each in options.values()):
        return None
    firsts = part.first_rows(role.summed[0])
    if firsts is None or len(given) > 3 or input.dtype != part.dtype:
        return None
    is_stack, is_grouped = part.like.dim() == 3, role.ends_place is not None
    if (
        is_stack
        and not is_grouped
        and (role.batch_dim is None or input.shape[:-2] != (len(firsts),))
    ):
        return None
    bias = given[role.bias_place] if role.bias_place is not None and len(given) > 2 else None
    count = part.like.size(_OTHER[role.summed[0]])
    if bias is not None and bias.shape != (count,):
        return None

    place, input, fused = part.place, input.movedim(role.input_dim, -1), FLOAT_INPUT
    if place is not None:
        input, fused = place.for_the_op(input, is_split=is_stack)

    def product(first: int, rows: Tensor) -> Tensor:
        return part.matrix.rows(slice(first, first + count)).linear(rows, bias, fused)

    if is_grouped:
        ends = itertools.pairwise([0, *given[role.ends_place].tolist()])  # type: ignore[index]
        output = input.new_zeros(len(input), count)
        for first, (start, end) in zip(firsts, ends, strict=True):
            if start < end:
                output[start:end] = product(first, input[start:end])
    elif is_stack:
        output = torch.stack([*map(product, firsts, input)])
    else:
        output = product(firsts[0], input)
    return output.mT if role.input_dim == -2 else output
