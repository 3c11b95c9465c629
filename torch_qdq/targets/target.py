"""What a target and its kernels say of a runtime."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch_qdq._checks import check_choice, check_flags, check_type

Pattern = tuple[str, ...]  # Ops such as "aten.add", each the only reader of the one before.
Arguments = Mapping[str, Any]  # By name. A tensor has its shape and dtype, but no data.


@dataclass(frozen=True)
class Weight:
    """Where an op has its weight.

    Attributes:
        name: That of the op's argument. A bias is the argument "bias", if the op has one.
        channel_axis: The weight's axis of output channels.
        is_transposed_convolution: Whether each of the op's `groups` has output channels of its
            own along that axis.
    """

    name: str = "weight"
    channel_axis: int = 0
    is_transposed_convolution: bool = False

    def __post_init__(self) -> None:
        check_type("name", self.name, str)
        check_type("channel_axis", self.channel_axis, int)
        check_flags(is_transposed_convolution=self.is_transposed_convolution)


@dataclass(frozen=True)
class Kernel:
    """How a runtime computes an op, or a chain of ops, on codes. Each float input is quantized.

    Attributes:
        grid: The output's. "own" is calibrated, and "tied" is one grid for inputs and output.
            "kept" is for an op that only moves the values of its first input, and needs no
            quantizer. With "readers", each reader quantizes the output, and only the first input
            is quantized. A pair `(low, high)` is fixed, with all codes spread from low to under
            high.
        weight: Says which argument is a weight, if any.
        fuses: Ops that may follow, and then run before the output is quantized.
        can_return_floats: Whether the output may stay in float, if nothing needs its codes.
        refusal: Takes the first op's arguments, and returns why the kernel cannot run, or None.
        has_int16: Whether it takes codes of over 8 bits. It counts if the target is `integer_only`.
    """

    grid: Literal["own", "tied", "kept", "readers"] | tuple[float, float] = "own"
    weight: Weight | None = None
    fuses: Collection[str] = ()
    can_return_floats: bool = False
    refusal: Callable[[Arguments], str | None] | None = None
    has_int16: bool = True

    def __post_init__(self) -> None:
        check_flags(can_return_floats=self.can_return_floats, has_int16=self.has_int16)
        if not isinstance(self.grid, tuple):
            check_choice("grid", self.grid, ["own", "tied", "kept", "readers"])
        elif not (len(self.grid) == 2 and self.grid[0] <= 0 < self.grid[1]):
            raise ValueError(f"grid must be (low, high) with low <= 0 < high, but got {self.grid}")
        if not isinstance(self.weight, Weight | None):
            raise TypeError(f"weight must be a Weight or None, but got {self.weight!r}")
        if isinstance(self.fuses, str) or not all(isinstance(op, str) for op in self.fuses):
            raise TypeError(f"fuses must hold names such as 'aten.relu', but got {self.fuses!r}")
        if not (self.refusal is None or callable(self.refusal)):
            raise TypeError(f"refusal must be callable or None, but got {self.refusal!r}")


@dataclass(frozen=True)
class Target:
    """How a runtime and its converter quantize.

    Attributes:
        round_mode: For weights, biases and per-token activations.
        per_tensor_rounding: The ops' options for a tensor that is quantized with one scale at run
            time.
        signed_activations: Whether asymmetric activations have signed codes.
        symmetric_past_8_bits: Whether wider activations must have a zero point of 0.
        kernels: The runtime's integer kernels.
        table: The kernel for any other function of one element, if the runtime has one.
        arithmetic: How its kernels round, for `convert`: as those of "onnxruntime", "xnnpack",
            "litert-reference" or "litert-micro". None if that is not known.
        asymmetric_weights: Whether a weight may have zero points other than 0.
        factors: What its files do with the factors that `refine` gives a layer's input. They are
            "multiplied" in, or must be "folded" into the weights before, or else "folded exactly",
            as they can be in any dtype.
        integer_only: Whether it has no float ops. `prepare_graph` then rewrites what it can into
            the kernels, and refuses the rest.
    """

    round_mode: str
    per_tensor_rounding: dict[str, Any]
    signed_activations: bool
    symmetric_past_8_bits: bool
    kernels: Mapping[Pattern, Kernel] = field(default_factory=dict)
    table: Kernel | None = None
    arithmetic: str | None = None
    asymmetric_weights: bool = False
    factors: Literal["multiplied", "folded", "folded exactly"] = "multiplied"
    integer_only: bool = False
