"""What code gets that reads a packed weight by itself, as experts and attention layers do."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_qdq._compat import attention_in_steps, never_compile_alone, tree_map_only
from torch_qdq.packed.matrix import FLOAT_INPUT, PackedMatrix, options_for
from torch_qdq.packed.weight import RowLayout
from torch_qdq.readers.mode import name_of, simulated_input, simulated_output
from torch_qdq.readers.parts import CASTS, MOVES, VIEWS, Move, moved_like
from torch_qdq.readers.products import PRODUCTS, Role, operands_of

# Questions that need no values.
_FACTS = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__", "dtype"),
    *("device", "get_device", "layout", "element_size", "itemsize", "stride", "storage_offset"),
    *("requires_grad", "grad", "grad_fn"),
}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_MATMULS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm"}
_READ_ONLY = "A packed weight cannot be changed. Change the model before convert"


@dataclass(frozen=True, eq=False)
class PackedPart:
    """What `moves` have made of a packed weight.

    Attributes:
        place: Has what the simulation does to the input and the output of a product, if anything.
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
    moves: tuple[Move, ...] = ()
    chosen: list[int] | None = None

    def floats(self) -> Tensor:
        return moved_like(self.layout.from_rows(self.matrix.dequantize(self.dtype)), self.moves)

    def first_rows(self, summed: int) -> list[int] | None:
        """Where each of its matrices starts, if they are whole rows that run along that axis."""
        like, length = self.like, self.matrix.length
        if not (self.is_view and like.dim() in (2, 3) and summed in (-1, -2) and like.numel()):
            return None
        starts = [int(like.storage_offset())]
        if like.dim() == 3:
            indices = range(len(like)) if self.chosen is None else self.chosen
            starts = [starts[0] + index * like.stride(0) for index in indices]
        has_rows = (like.size(summed), like.stride(summed)) == (length, 1)
        has_rows &= like.stride(-3 - summed) == length or like.size(-3 - summed) == 1
        is_aligned = all(start % length == 0 for start in starts)
        return [start // length for start in starts] if has_rows and is_aligned else None


class LazyWeight(Tensor):
    """A tensor whose products run on the packed codes. Any other use of it dequantizes them."""

    part: PackedPart

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _FACTS or name.startswith("is_"):
            return super().__torch_function__(func, types, args, kwargs)
        if name == "data_ptr":  # Callers check its alignment, or whether two weights overlap.
            return 0
        if func is functional.multi_head_attention_forward:
            return attention_in_steps(*args, **kwargs)
        if name in PRODUCTS:
            return _multiply(name, func, *operands_of(name, args, kwargs))
        first = args[0] if args else next(iter(kwargs.values()))
        if isinstance(kwargs.get("out"), LazyWeight):
            raise RuntimeError(_READ_ONLY)
        if isinstance(first, LazyWeight):
            if name in ("data", "detach") or (name == "requires_grad_" and args[1:] == (False,)):
                return first
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                raise RuntimeError(_READ_ONLY)
            if name in MOVES and args:
                return _moved(first, Move(name, func, args[1:], kwargs, None))
        return func(*_in_float(args), **_in_float(kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _standing_for, (self.part, self.dtype)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self


never_compile_alone(LazyWeight.__torch_function__)


def lazy_weight(
    matrix: PackedMatrix, layout: RowLayout, dtype: torch.dtype, place: Any = None
) -> Tensor:
    like = layout.from_rows(torch.empty(len(matrix.codes), matrix.length, device="meta"))
    is_view = layout.groups == 1 and layout.num_bits <= 8
    return _standing_for(PackedPart(matrix, layout, dtype, place, like, is_view), dtype)


def _standing_for(part: PackedPart, dtype: torch.dtype) -> Tensor:
    shape = part.like.shape if part.chosen is None else (len(part.chosen), *part.like.shape[1:])
    # NaN, in case code outside Python should ever read it.
    lazy = part.matrix.codes.new_full((), torch.nan, dtype=dtype).expand(shape)
    lazy = lazy.as_subclass(LazyWeight)
    lazy.part = part
    return lazy


def _in_float(tree: Any) -> Any:
    return tree_map_only(LazyWeight, lambda lazy: lazy.part.floats(), tree)


def _moved(lazy: LazyWeight, move: Move) -> Any:
    part, dtype = lazy.part, lazy.dtype
    is_view = part.is_view and part.chosen is None
    like = part.like if part.chosen is None else part.like.new_empty(lazy.shape)
    index: Any = move.args[0] if move.name == "__getitem__" else None

    def result(like: Tensor, move: Move = move, **changes: Any) -> Tensor:
        changes = {"is_view": is_view, "chosen": None} | changes
        return _standing_for(replace(part, like=like, moves=(*part.moves, move), **changes), dtype)

    if isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64) and is_view:
        if index.dim() == 0:
            return _moved(lazy, replace(move, args=(int(index),)))
        if index.dim() == 1 and like.dim() == 3:
            return result(like, chosen=[range(len(like))[each] for each in index.tolist()])
    pieces = index if isinstance(index, tuple) else [index]
    is_basic = all(each is ... or isinstance(each, int | slice | None) for each in pieces)
    if move.name in CASTS:
        probe = move.applied_to(lazy.part.matrix.codes.new_empty([0] * lazy.dim(), dtype=dtype))
        if probe.device != lazy.device:
            return move.applied_to(part.floats())
        if move.name != "clone" and probe.dtype == dtype:
            return lazy
        dtype, is_view = probe.dtype, False
    elif not (move.name in VIEWS or (move.name == "__getitem__" and is_basic)):
        is_view = False
    if not is_view:
        # It stays lazy only so that a product finds the quantizer of its input.
        floats = move.applied_to(part.floats().contiguous())
        if part.place is None:
            return floats
        if isinstance(floats, Tensor):
            return result(floats.to("meta"))
    moved = move.applied_to(like)
    if isinstance(moved, Tensor):
        return result(moved)
    return tuple(result(each, replace(move, index=at)) for at, each in enumerate(moved))


def _multiply(name: str, func: Any, given: list[Any], options: dict[str, Any]) -> Tensor:
    for role in PRODUCTS[name][1](given):
        lazy, at = given[role.place], role.input_place
        if not isinstance(lazy, LazyWeight) or at is None or isinstance(given[at], LazyWeight):
            continue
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
    count = part.like.size(-3 - role.summed[0])
    if bias is not None and bias.shape != (count,):
        return None

    place, input, fused = part.place, input.movedim(role.input_dim, -1), FLOAT_INPUT
    if place is not None:
        offered = options_for(place.input_quantizer)
        # A range for the whole tensor must see all of it.
        if offered is None or (is_stack and offered[0] == "per_tensor"):
            input = place.simulated_input(input)
        else:
            input, fused = place.scaled_input(input), offered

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
