"""The one record from which torch learns all that it needs to know about an op."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import OpOverload, schema_of

Arguments = dict[str, Any]  # By name. One that has its default value may be left out.
Gradients = tuple[Tensor | None, ...]

# By their values in c10::ScalarType, as a schema and the dispatcher know them.
SCALAR_TYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    15: torch.bfloat16,
    27: torch.uint16,
}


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
    """One overload of an op, which as a rule works on each element of a tensor named `input`.

    The options `axis` and `block_size`, if it has them, cut the input into groups. The rules for
    vmap and DTensor follow from `data`, `parameters`, `outputs` and `observes_range`. Any other
    tensor, such as a lookup table, is needed whole.

    Attributes:
        op: The overload, which has its schema and its kernel already.
        converters: By argument, `convert(name, value)` checks what the function was given, and
            turns it into what the op takes. A plain tensor, or a number for a parameter, may
            reach the op without it.
        data: The arguments with a value for each element.
        parameters: The arguments with a value for each group.
        implied_block_size: For an op that always works in blocks along `axis`, and has no
            option `block_size`, finds it from all the arguments.
        outputs: What each output has a value for, or a function of the arguments that says so.
        observes_range: Whether a call takes each group's range from its elements.
        range_parameters: The parameters that it then ignores.
        fake: Takes the op's arguments, and returns its outputs without data.
        derivative: None if no output is differentiable.
        inductor: Takes a `Fusion` and all the op's arguments. Returns the result as an
            elementwise expression, or None to keep the kernel.
        onnx: None if the op has no ONNX form. An export of it then says so.
        is_elementwise: If not, it brings its own rule for vmap, and takes no DTensor.
        has_side_effect: Keeps a call in a compiled graph even if its result is unused.
    """

    op: OpOverload
    converters: dict[str, Callable[[str, Any], Any]] = field(default_factory=dict)
    data: tuple[str, ...] = ("input",)
    parameters: tuple[str, ...] = ()
    implied_block_size: Callable[[Arguments], int] | None = None
    outputs: Outputs | Callable[[Arguments], Outputs] = (Per.ELEMENT,)
    observes_range: Callable[[Arguments], bool] = lambda arguments: False
    range_parameters: tuple[str, ...] = ()
    fake: Callable[..., Any] = _like_input
    derivative: Derivative | None = None
    inductor: Callable[..., Any] | None = None
    onnx: OnnxForm | None = None
    is_elementwise: bool = True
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
    def out_op(self) -> Any:
        """The overload that takes `out=`, if there is one."""
        overload = schema_of(self.op).overload_name
        return getattr(self.op.overloadpacket, f"{overload}_out".lstrip("_"), None)

    @property
    def library(self) -> torch.library.Library:
        return library_of(self.op.namespace)

    def by_name(self, args: Sequence[Any], options: Arguments) -> Arguments:
        return dict(zip(self.defaults, args, strict=False)) | options


def _default_of(argument: Any) -> Any:
    value = argument.default_value
    is_dtype = value is not None and "ScalarType" in str(argument.real_type)
    return SCALAR_TYPES[value] if is_dtype else value


@functools.cache
def library_of(namespace: str) -> torch.library.Library:
    """Python kernels last as long as the library that they were added to."""
    return torch.library.Library(namespace, "FRAGMENT")


DEFINITIONS: dict[OpOverload, OpDefinition] = {}
