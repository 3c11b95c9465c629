"""The types of layer that can be quantized, and how each computes with a weight that we give it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from torch_qdq import _compat
from torch_qdq._checks import check_integer
from torch_qdq.nn.mixins import mixed_class

CONVOLUTIONS: tuple[type, ...] = nn.Conv1d, nn.Conv2d, nn.Conv3d
TRANSPOSED_CONVOLUTIONS: tuple[type, ...] = (
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


@dataclass(frozen=True, eq=False)
class LayerType:
    compute: Callable[..., Tensor]
    channel_axis: int
    # Whether each of the layer's `groups` has output channels of its own along that axis.
    is_transposed_convolution: bool = False
    # Its input is indices, and `prepare` takes it only on request.
    is_embedding: bool = False
    # Whether `compute` is known to be a linear or a convolution of its input, and no more.
    is_plain: bool = False


# By name, so that a type needs no import of its package.
_LAYER_TYPES: dict[str, LayerType] = {}


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register_layer(
    cls: type[nn.Module], compute: Callable[..., Tensor], *, channel_axis: int = 0
) -> None:
    """Lets `prepare` quantize layers of type `cls`, and of subclasses that keep its `forward`.

    Args:
        cls: Its instances have a `weight`, and may have a `bias` with one value per channel.
        compute: Does what `cls.forward` does, with the weight and bias that it is given:
            `compute(layer, input, weight, bias, *other arguments of forward)`.
        channel_axis: The weight's axis of output channels.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls must be a subclass of nn.Module, but got {cls!r}")
    if not callable(compute):
        raise TypeError(f"compute must be callable, but got {compute!r}")
    axis = check_integer("channel_axis", channel_axis, -64, 63)
    _LAYER_TYPES[qualified_name(cls)] = LayerType(compute, axis)
    mixed_class.cache_clear()


def register_transposed_linear(name: str) -> None:
    """For the type of that qualified name, whose matrix has its outputs last."""

    def compute(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(input, weight.T, bias)

    _LAYER_TYPES[name] = LayerType(compute, 1, is_plain=True)


def registered_base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if qualified_name(base) in _LAYER_TYPES), None)


def has_own_forward(cls: Any) -> bool:
    """For a subclass of a registered type."""
    base: Any = registered_base(cls)
    return cls.forward is not base.forward


def layer_type_of(cls: type) -> LayerType:
    base = registered_base(cls)
    if base is None:
        raise TypeError(f"{qualified_name(cls)} needs torch_qdq.register_layer to be called first")
    return _LAYER_TYPES[qualified_name(base)]


def _linear(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(input, weight, bias)


def _embedding(layer: Any, input: Tensor, weight: Tensor, bias: None) -> Tensor:
    return functional.embedding(
        input, weight, layer.padding_idx, scale_grad_by_freq=layer.scale_grad_by_freq
    )


def _transposed_convolution(
    layer: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output_size: list[int] | None = None,
) -> Tensor:
    convolve = getattr(functional, f"conv_transpose{len(layer.kernel_size)}d")
    return convolve(
        input,
        weight,
        bias,
        layer.stride,
        layer.padding,
        _compat.output_padding_of(layer, input, output_size),
        layer.groups,
        layer.dilation,
    )


_LAYER_TYPES[qualified_name(nn.Linear)] = LayerType(_linear, 0, is_plain=True)
_LAYER_TYPES[qualified_name(nn.Embedding)] = LayerType(_embedding, 0, is_embedding=True)
if _compat.HAS_CONVOLUTION_STEPS:
    for _cls in CONVOLUTIONS:
        _LAYER_TYPES[qualified_name(_cls)] = LayerType(_compat.convolve, 0, is_plain=True)
    for _cls in TRANSPOSED_CONVOLUTIONS:
        _LAYER_TYPES[qualified_name(_cls)] = LayerType(_transposed_convolution, 1, True)
