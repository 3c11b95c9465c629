"""The products of a quantized weight and an input, as a run of the model shows them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torch_qdq.graph import WeightedOp
from torch_qdq.integrations import offloading
from torch_qdq.nn import FakeQuantize, QuantizedLayer
from torch_qdq.nn.fake_quantize import Grid
from torch_qdq.nn.parameters import grids, refined
from torch_qdq.run.dataflow import watching

_FUNCTIONS = "linear", "conv1d", "conv2d", "conv3d"
_ARGUMENTS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
_MOST_PATCH_VALUES = 1 << 24  # At one time.


@dataclass(eq=False)
class Product:
    """A linear or a convolution in float. `weight` has the output channels first."""

    layer: Any
    held_weight: Tensor | None
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    axes: tuple[int, ...] | None = None  # Those that are summed, for a `QuantizedWeight`.

    @property
    def weight(self) -> Tensor:
        if self.held_weight is not None:
            return self.held_weight
        with offloading.loaded(self.layer):
            return self.turned(refined(self.layer.weight, None, self.quantizer)[0])

    @property
    def quantizer(self) -> FakeQuantize:
        return self.layer.weight_quantizer

    @property
    def is_linear(self) -> bool:
        return self.weight.dim() == 2

    def turned(self, tensor: Tensor) -> Tensor:
        """From the layout of `weight` to that of the layer's own, or back."""
        is_turned = isinstance(self.layer, QuantizedLayer) and self.layer.layer_type.channel_axis
        return tensor.T if is_turned else tensor

    def grid(self) -> Grid:
        weight = self.turned(self.weight)
        return grids(weight, self.bias, self.quantizer, self.layer.input_quantizer)[0]

    def rows(self, like_weight: Tensor) -> Tensor:
        """As `[groups, outputs, inputs]`."""
        return like_weight.flatten(1).unflatten(0, (self.groups, -1))

    def samples(self, input: Tensor) -> Iterator[Tensor]:
        """What the rows are multiplied by, in pieces of `[groups, count, inputs]`.

        Those that are not finite are left out.
        """
        if self.is_linear:
            pieces = iter([input])
        else:
            batch = input if input.dim() == self.weight.dim() else input[None]
            each_size = math.prod(batch.shape[1:]) * math.prod(self.weight.shape[2:])
            pieces = map(self._patches, batch.split(max(_MOST_PATCH_VALUES // each_size, 1)))
        for piece in pieces:
            yield finite_rows(piece).unflatten(1, (self.groups, -1)).transpose(0, 1)

    def _patches(self, x: Tensor) -> Tensor:
        rank = x.dim() - 2

        def per_axis(option: Any) -> list[Any]:
            return (list(option) * rank if isinstance(option, list | tuple) else [option] * rank)[
                :rank
            ]

        options = map(per_axis, (self.stride, self.padding, self.dilation))
        windows = list(zip(self.weight.shape[2:], *options, strict=True))
        pads: list[int] = []
        for size, _, padding, dilation in reversed(windows):
            both = {"same": (size - 1) * dilation, "valid": 0}.get(padding, 2 * padding)
            pads += [both // 2, both - both // 2]
        x = nn.functional.pad(x, pads)
        for axis, (size, stride, _, dilation) in enumerate(windows, 2):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        return x.movedim(1, rank + 1).flatten(0, rank).flatten(1)


def finite_rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.size(-1)).float()
    return rows if rows.sum().isfinite() else rows[rows.isfinite().all(1)]


@dataclass(frozen=True)
class Call:
    """Of any torch function. `product` is set if it is that of a quantized weight."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    product: Product | None

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("input")


@contextlib.contextmanager
def watching_calls(
    model: nn.Module, layers: list[nn.Module], on_call: Callable[[Call], None]
) -> Iterator[None]:
    """The weights' quantizers must be off. A layer that calls other functions has no product."""
    inside: list[Any] = []
    owners: dict[int, tuple[nn.Module, Tensor]] = {}  # A graph's op hands its weight to the graph.

    def note(function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, product = getattr(function, "__name__", "").partition(".")[0].strip("_"), None
        if name in _FUNCTIONS:
            options = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            _, weight = options.pop("input"), options.pop("weight")
            layer, _ = owners.pop(id(weight), (inside[-1] if inside else None, None))
            product = None if layer is None else Product(layer, weight, **options)
            if (
                inside
                and product
                and product.turned(product.weight).shape != inside[-1].weight.shape
            ):
                product = None
        on_call(Call(name, args, kwargs, result, product))
        if product is not None and offloading.is_offloaded(product.layer):
            product.held_weight = None  # Or a method that keeps its products would load the model.

    def hand_over(op: nn.Module, args: Any, parameters: Any) -> None:
        owners[id(parameters[0])] = op, parameters[0]

    def leave(*call: Any) -> None:
        inside.clear()

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, WeightedOp):
                hooks.enter_context(layer.register_forward_hook(hand_over))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: inside.append(m)))
                hooks.enter_context(layer.register_forward_hook(leave, prepend=True))
        with watching(model, note):
            yield
