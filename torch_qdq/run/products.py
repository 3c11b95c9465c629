"""The products of a quantized weight and an input, as a run of the model shows them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.nn.place import Place
from torch_qdq.nn.uses import Use, listening
from torch_qdq.readers.mode import Read
from torch_qdq.run.dataflow import TorchCall, watching
from torch_qdq.run.padding import Padding

_FUNCTIONS = "linear", "conv1d", "conv2d", "conv3d"
_ARGUMENTS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
_MOST_PATCH_VALUES = 1 << 22  # At one time.


@dataclass(frozen=True)
class Geometry:
    """Each of `groups` multiplies its samples by a matrix of `[outputs, inputs]`.

    Attributes:
        windows: A convolution's size, stride, padding and dilation along each axis.
        axes: Those that are summed, for a module's own weight. Its groups are experts.
    """

    groups: int
    outputs: int
    inputs: int
    is_transposed: bool = False
    windows: tuple[tuple[Any, ...], ...] = ()
    axes: tuple[int, ...] | None = None

    def as_matrices(self, like_weight: Tensor) -> Tensor:
        """From the layout that the weight's quantizer sees."""
        rows = like_weight.t() if self.is_transposed else like_weight
        return rows.reshape(self.groups, self.outputs, -1)

    def as_weight(self, matrices: Tensor, shape: torch.Size) -> Tensor:
        return (matrices[0].T if self.is_transposed else matrices).reshape(shape).contiguous()


@dataclass(frozen=True, eq=False)
class Product:
    """In float, with NaN for the input's padding.

    Attributes:
        geometry: None for a product of a kind that we have no samples of.
        call: That of a layer or a graph. None if a module has read the weight by itself.
    """

    place: Place
    geometry: Geometry | None
    input: Tensor
    call: TorchCall | None = None
    read: Read | None = None

    def samples(self) -> Iterator[tuple[slice, Tensor]]:
        """Some groups and their finite samples at a time, as `[groups, count, inputs]`."""
        geometry = self.geometry
        if geometry is not None and geometry.axes is not None and self.read is not None:
            for expert, tokens in _tokens_by_expert(self.read, self.input, geometry.groups):
                yield slice(expert, expert + 1), _finite_rows(tokens)[None]
        elif geometry is not None:
            for piece in (
                _patches(self.input, geometry.windows) if geometry.windows else [self.input]
            ):
                by_group = _finite_rows(piece).unflatten(1, (geometry.groups, geometry.inputs))
                yield slice(None), by_group.transpose(0, 1)

    def of_mean(self) -> tuple["Product", int]:
        """One whose samples have the same mean, and for how many each stands. It has fewer."""
        windows = () if self.geometry is None else self.geometry.windows
        if windows and self.input.dim() == len(windows) + 2:
            mean = self.input.mean(0, dtype=torch.float32)
            if mean.sum().isfinite():
                return replace(self, input=mean), len(self.input)
        return self, 1


@contextlib.contextmanager
def watching_products(
    model: nn.Module,
    padding: Padding,
    on_product: Callable[[Product], None],
    on_other: Callable[[TorchCall], None] | None = None,
) -> Iterator[list[Any]]:
    """Yields what `watching` does. A place's product is the next call that reads its weight."""
    last: list[Use] = []

    def on_use(use: Use) -> None:
        last[:] = [use] if use.read is None else []
        if (read := use.read) is not None:
            input = use.weight
            if read.role.input_place is not None:
                input = read.args[read.role.input_place].movedim(read.role.input_dim, -1)
                input = padding.nan_at_padding(use.place, input, -1)
            on_product(Product(use.place, _geometry_of_read(read), input, read=read))

    def on_call(call: TorchCall) -> None:
        def is_weight(each: object) -> bool:
            return (
                isinstance(each, Tensor)
                and each.layout == torch.strided
                and each.data_ptr() == last[0].result.data_ptr()
            )

        if last and any(map(is_weight, call.tensors)) and not is_weight(call.result):
            is_product = call.name in _FUNCTIONS and is_weight(
                call.arguments(*_ARGUMENTS)["weight"]
            )
            use = last.pop()
            if is_product and (geometry := _geometry_of_call(call, use)) is not None:
                input = padding.nan_at_padding(use.place, call.input, -1 - len(geometry.windows))
                return on_product(Product(use.place, geometry, input, call))
        return on_other(call) if on_other else None

    with listening(on_use), watching(model, on_call) as outputs:
        yield outputs


def _geometry_of_call(call: TorchCall, use: Use) -> Geometry | None:
    options, is_transposed = call.arguments(*_ARGUMENTS), use.place.is_transposed
    weight, groups = options["weight"], options.get("groups", 1)
    own = use.result.mT if is_transposed and use.result.dim() == 2 else use.result
    if weight.dim() < 2 or (weight.shape, weight.stride()) != (own.shape, own.stride()):
        return None

    def per_axis(name: str, default: int) -> list[Any]:
        option = options.get(name, default)
        return (list(option) if isinstance(option, list | tuple) else [option]) * weight.dim()

    steps = per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1)
    windows = tuple(zip(weight.shape[2:], *steps, strict=False))
    return Geometry(
        groups, len(weight) // groups, math.prod(weight.shape[1:]), is_transposed, windows
    )


def _geometry_of_read(read: Read) -> Geometry | None:
    """None unless the weight is a matrix or a stack of them."""
    place, shape, (axis, *others) = read.part.layer, read.part.weight.shape, read.axes
    is_matrix = not others and len(shape) - axis <= 2 and len(shape) <= 3
    if read.role.input_place is None or read.role.is_convolution or not is_matrix:
        return None
    experts = shape[0] if len(shape) == 3 else 1
    sizes = experts, shape.numel() // max(experts * shape[axis], 1), shape[axis]
    if not place.is_whole_layer:
        return Geometry(*sizes, axes=read.axes)
    is_as_called = len(shape) == 2 and axis != place.is_transposed
    return Geometry(*sizes, place.is_transposed) if is_as_called else None


def _finite_rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.size(-1)).float()
    return rows if rows.sum().isfinite() else rows[rows.isfinite().all(1)]


def _patches(input: Tensor, windows: tuple[tuple[Any, ...], ...]) -> Iterator[Tensor]:
    rank, pads = len(windows), list[int]()
    for size, _, padding, dilation in reversed(windows):
        both = {"same": (size - 1) * dilation, "valid": 0}.get(padding, 2 * padding)
        pads += [both // 2, both - both // 2]
    x = nn.functional.pad(input if input.dim() == rank + 2 else input[None], pads)
    for axis, (size, stride, _, dilation) in enumerate(windows, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    # Still a view. Only each piece is copied.
    pending = [x.movedim(1, rank + 1)]
    while pending:
        piece = pending.pop()
        axes = [axis for axis in range(rank + 1) if piece.size(axis) > 1]
        if piece.numel() <= _MOST_PATCH_VALUES or not axes:
            yield piece.flatten(rank + 1)
        else:
            pending += reversed(piece.chunk(2, axes[0]))


def _tokens_by_expert(read: Read, input: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """`input` has its channels last."""
    weight, role = read.part.weight, read.role
    if count == 1:
        yield 0, input
        return
    numbers = torch.arange(count, dtype=torch.int16, device=weight.device)
    numbers = read.part.of(numbers.view(-1, 1, 1).expand(weight.shape), casts=False)
    experts, rank = numbers.reshape(len(numbers), -1)[:, 0].tolist(), input.dim()
    # Where the experts are, once the channels have been moved to the end.
    dim = (role.batch_dim or 0) % rank
    dim -= role.input_dim % rank < dim
    if len(set(experts)) == 1 and (numbers == experts[0]).all():
        yield experts[0], input
    elif role.ends_place is not None:
        yield from zip(
            experts, input.tensor_split(read.args[role.ends_place].tolist()), strict=False
        )
    elif role.batch_dim is not None and input.size(dim) == len(experts):
        yield from zip(experts, input.unbind(dim), strict=True)
    else:
        yield from ((expert, input) for expert in numbers.unique().tolist())
