"""From `prepare`'s options to the quantizers of one layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._checks import check_flags, check_integer
from torch_qdq._groups import group_shape
from torch_qdq.nn import FakeQuantize, Table
from torch_qdq.nn.transposed import TransposedWeightQuantizer
from torch_qdq.targets import TARGETS, Target


@dataclass(frozen=True)
class WeightSpec:
    """Weights, with a scale for each output channel.

    Args:
        num_bits: 2 to 16.
        block_size: Gives each channel of a matrix a scale for each block of this many inputs.
            Convolutions stay per channel.
        per_channel: False gives the whole weight one scale.
        symmetric: False gives each scale a zero point, if the target can run that. Convolutions
            with static activations and a scale for each channel stay symmetric.
    """

    num_bits: int = 8
    block_size: int | None = None
    per_channel: bool = True
    symmetric: bool = True

    def __post_init__(self) -> None:
        check_integer("num_bits", self.num_bits, 2, 16)
        check_flags(per_channel=self.per_channel, symmetric=self.symmetric)
        if self.block_size is not None:
            check_integer("block_size", self.block_size, 1)
            if not self.per_channel:
                raise ValueError("block_size needs per_channel=True")


@dataclass(frozen=True)
class ActivationSpec:
    """Affine activations, with a calibrated range for each tensor.

    Args:
        num_bits: 2 to 16.
        per_token: Takes a range from each token on each call, and needs no calibration.
            A convolution has no tokens, and takes one range from its whole input.
        symmetric: Keeps the zero point at 0, with signed codes.
        dynamic: Takes one range from the whole tensor on each call, and needs no calibration.
    """

    num_bits: int = 8
    per_token: bool = False
    symmetric: bool = False
    dynamic: bool = False

    def __post_init__(self) -> None:
        check_integer("num_bits", self.num_bits, 2, 16)
        check_flags(per_token=self.per_token, symmetric=self.symmetric, dynamic=self.dynamic)

    @property
    def is_static(self) -> bool:
        return not (self.per_token or self.dynamic)


@dataclass(frozen=True)
class Settings:
    target: Target
    weights: WeightSpec | None
    activations: ActivationSpec | None
    outputs: bool
    tables: bool
    learn_ranges: bool

    def __post_init__(self) -> None:
        check_target_runs(self.target, self.weights)

    def weight_quantizer(self, weight: Tensor, axis: int, groups: int) -> FakeQuantize | None:
        """`axis` has the output channels. `groups` is a transposed convolution's, or else 1."""
        spec = self.weights
        if spec is None:
            return None
        is_static = self.activations is not None and self.activations.is_static
        # In older releases of ONNX Runtime, QLinearConv takes one zero point for all channels.
        symmetric = spec.symmetric or (spec.per_channel and weight.dim() > 2 and is_static)
        options: dict[str, Any] = {
            "symmetric": symmetric,
            "narrow_range": symmetric,
            "per_call": True,
            "learn_range": self.learn_ranges,
            "round_mode": self.target.round_mode,
        }
        if not spec.per_channel:
            return FakeQuantize(spec.num_bits, **options)
        if groups > 1:
            options |= {"axis": axis, "range_shape": weight.size(axis) * groups}
            return TransposedWeightQuantizer(spec.num_bits, groups=groups, **options)
        block_size = spec.block_size if weight.dim() == 2 else None
        axis = axis if block_size is None else 1 - axis % 2
        shape = group_shape(weight.shape, axis, block_size)
        return FakeQuantize(
            spec.num_bits, axis=axis, block_size=block_size, range_shape=shape, **options
        )

    def activation_quantizer(self, *, has_tokens: bool) -> FakeQuantize | None:
        spec, target = self.activations, self.target
        if spec is None:
            return None
        per_token = spec.per_token and has_tokens
        symmetric = spec.symmetric or (target.symmetric_past_8_bits and spec.num_bits > 8)
        rounding = {"round_mode": target.round_mode} if per_token else target.per_tensor_rounding
        return FakeQuantize(
            spec.num_bits,
            signed=target.signed_activations or symmetric,
            symmetric=symmetric,
            per_call=not spec.is_static,
            per_token=per_token,
            learn_range=self.learn_ranges,
            **rounding,
        )

    def table(self, activation: nn.Module) -> Table:
        is_wide = self.activations is not None and self.activations.num_bits > 8
        return Table(
            activation,
            torch.int16 if is_wide else torch.int8,
            learn_range=self.learn_ranges,
            **self.target.per_tensor_rounding,
        )


def check_target_runs(target: Target, weights: WeightSpec | None, where: str = "") -> None:
    if weights is not None and not (weights.symmetric or target.asymmetric_weights):
        names = " or ".join(repr(name) for name, each in TARGETS.items() if each is target)
        raise ValueError(
            f"weights{where} has symmetric=False, but the target {names} runs only symmetric "
            "weights"
        )


def checked_options(options: dict[str, Any], where: str = "") -> dict[str, Any]:
    """The options of `Settings`, with bit widths turned into specs."""
    specs = {"weights": WeightSpec, "activations": ActivationSpec}
    flags = "outputs", "tables", "learn_ranges"
    checked = {}
    for name, value in options.items():
        if name in flags:
            check_flags(**{name + where: value})
        elif name not in specs:
            known = ", ".join([*specs, *flags])
            raise ValueError(f"the options{where} may be {known}, but got {name!r}")
        elif value is not None and not isinstance(value, specs[name]):
            if not hasattr(value, "__index__"):
                raise TypeError(
                    f"{name}{where} must be a bit width, a torch_qdq.{specs[name].__name__} "
                    f"or None, but got {value!r}"
                )
            value = specs[name](check_integer(name + where, value, 2, 16))
        checked[name] = value
    return checked
