"""The one record from which torch learns all that it needs to know about an op."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import OpOverload, schema_of

Arguments = dict[str, Any]  # By name. One that has its default value may be left out.
Gradients = tuple[Tensor | None, ...]

# A schema gives a dtype's default as its index in c10::ScalarType.
_SCALAR_TYPES = "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"


class Per(enum.Enum):
    """What an output has a value for."""

    ELEMENT = enum.auto()
    GROUP = enum.auto()
    NOTHING = enum.auto()  # A gradient that was not asked for, and so is empty.


Outputs = tuple[Per | str, ...]  # A string names the parameter of which an output is the gradient.


def _save_arguments(ctx: Any, output: Any, *args: Tensor | None) -> Gradients:
    return args


def _no_tangent(ctx: Any, *args: Any) -> Any:
    raise NotImplementedError(f"{type(ctx).__name__} has no forward-mode derivative")


@dataclass(frozen=True)
class Derivative:
    """For an op whose differentiable arguments are all positional.

    In each function, `ctx.options` holds the keyword-only arguments, in the schema's order.

    Attributes:
        backward: `backward(ctx, *gradients of the outputs)` returns those of the positional
            arguments. It may omit trailing Nones.
        tangent: `tangent(ctx, saved tensors, *tangents of the positional arguments)`.
        save: `save(ctx, output, *positional arguments)` returns the tensors to save.
    """

    backward: Callable[..., Gradients]
    tangent: Callable[..., Any] = _no_tangent
    save: Callable[..., Gradients] = _save_arguments


@dataclass(frozen=True)
class OnnxForm:
    """The op as standard ONNX, with the same bits.

    Attributes:
        translate: Takes every argument by name, with a `Value` for each tensor.
        refusal: Says why a call cannot be exported, or returns None.
        valid_parameters: The options are checked by running the op on ones. This gives other
            values for the parameters for which 1 may be invalid.
    """

    translate: Callable[..., Any]
    refusal: Callable[[Arguments], str | None] = lambda arguments: None
    valid_parameters: Callable[[Arguments], dict[str, float]] = lambda arguments: {}


def _like_input(input: Tensor, *args: Any, **options: Any) -> Tensor:
    return torch.empty_like(input)


@dataclass(frozen=True, eq=False)
class OpDefinition:
    """One overload of an op that works on each element of a tensor named `input`.

    The options `axis` and `block_size`, if it has them, cut the input into groups. The rules for
    vmap and DTensor follow from `data`, `parameters`, `outputs` and `observes_range`. Any other
    tensor, such as a lookup table, is needed whole.

    Attributes:
        op: The overload, which has its schema and its kernel already.
        data: The arguments with a value for each element.
        parameters: The arguments with a value for each group.
        outputs: What each output has a value for, or a function of the arguments that says so.
        observes_range: Whether a call ignores its parameters, and takes each group's range.
        fake: Takes the op's arguments, and returns its outputs without data.
        derivative: None if no output is differentiable.
        inductor: Takes a `Fusion` and all the op's arguments. Returns the result as an
            elementwise expression, or None to keep the kernel.
        onnx: None if the op never stands in an exported model.
        has_side_effect: Keeps a call in a compiled graph even if its result is unused.
    """

    op: OpOverload
    data: tuple[str, ...] = ("input",)
    parameters: tuple[str, ...] = ()
    outputs: Outputs | Callable[[Arguments], Outputs] = (Per.ELEMENT,)
    observes_range: Callable[[Arguments], bool] = lambda arguments: False
    fake: Callable[..., Any] = _like_input
    derivative: Derivative | None = None
    inductor: Callable[..., Any] | None = None
    onnx: OnnxForm | None = None
    has_side_effect: bool = False

    @functools.cached_property
    def defaults(self) -> Arguments:
        """For every argument, in the schema's order. None for one that is required."""
        return {each.name: _default_of(each) for each in schema_of(self.op).arguments}

    @functools.cached_property
    def option_defaults(self) -> Arguments:
        options = (each.name for each in schema_of(self.op).arguments if each.kwarg_only)
        return {name: self.defaults[name] for name in options}

    @functools.cached_property
    def positional_defaults(self) -> list[Any]:
        return [value for name, value in self.defaults.items() if name not in self.option_defaults]

    @property
    def library(self) -> torch.library.Library:
        return library_of(self.op.namespace)

    def by_name(self, args: Sequence[Any], options: Arguments) -> Arguments:
        return dict(zip(self.defaults, args, strict=False)) | options


def _default_of(argument: Any) -> Any:
    value = argument.default_value
    is_dtype = value is not None and "ScalarType" in str(argument.real_type)
    return getattr(torch, _SCALAR_TYPES[value]) if is_dtype else value


@functools.cache
def library_of(namespace: str) -> torch.library.Library:
    """Python kernels last as long as the library that they were added to."""
    return torch.library.Library(namespace, "FRAGMENT")


DEFINITIONS: dict[OpOverload, OpDefinition] = {}
