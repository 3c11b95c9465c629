"""What each op returns, without data: for torch.compile, torch.export and meta tensors.

Arguments are checked in one place, the real kernel, so a bad one raises when the graph runs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_qdq.ops.calls import by_name
from torch_qdq.ops.library import library, ops
from torch_qdq.ops.onnx.translate import check_exportable


def _run(fake: Callable[..., Any], op: torch._ops.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    # One meta argument brings a call here, and a real input would get uninitialised memory back.
    given = by_name(op, args, kwargs)
    for name, value in given.items():
        if isinstance(value, Tensor) and value.is_meta and not given["input"].is_meta:
            raise ValueError(
                f"{name} is on the meta device, but input is on {given['input'].device}"
            )
    # After a refusal the exporter tries other ways to trace, which would hide the reason.
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        check_exportable(op, given)
    return fake(*args, **kwargs)


def _fake_of(*overloads: torch._ops.OpOverload) -> Callable[[Callable[..., Any]], None]:
    def register(fake: Callable[..., Any]) -> None:
        for overload in overloads:
            torch.library.register_fake(overload, partial(_run, fake, overload), lib=library)

    return register


@_fake_of(
    ops.quantize_and_dequantize.default,
    ops.quantize_and_dequantize.tensor_bits,
    ops.fake_quantize_affine.default,
)
def _like_input(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.empty_like(input)


@_fake_of(ops.dequantize.default, ops.dequantize_affine.default, ops.numeric_verify.default)
def _floats(input: Tensor, *args: Any, dtype: torch.dtype = torch.float32, **kwargs: Any) -> Tensor:
    return torch.empty_like(input, dtype=dtype)


@_fake_of(ops.quantize.default)
def _quantize(
    input: Tensor,
    min_range: Tensor,
    max_range: Tensor,
    dtype: torch.dtype,
    *,
    axis: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    has_axis = axis is not None and -input.dim() <= axis < input.dim()
    output_min = input.new_empty(input.shape[axis or 0] if has_axis else (), dtype=torch.float32)
    return torch.empty_like(input, dtype=dtype), output_min, torch.empty_like(output_min)


@_fake_of(ops.quantize_affine.default)
def _quantize_affine(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    dtype: torch.dtype = torch.int8,
    **kwargs: Any,
) -> Tensor:
    return torch.empty_like(input, dtype=dtype)


@_fake_of(ops.table.default)
def _table(input: Tensor, table: Tensor, *, layout: str = "litert") -> Tensor:
    has_fraction_bits = layout == "tosa" and input.dtype == torch.int16
    return torch.empty_like(input, dtype=torch.int32 if has_fraction_bits else input.dtype)


@_fake_of(ops._quantize_and_dequantize_backward.default)
def _quantize_and_dequantize_backward(grad: Tensor, input: Tensor, *args: Any) -> Tensor:
    return torch.empty_like(input)


@_fake_of(ops._dequantize_affine_backward.default)
def _dequantize_affine_backward(grad: Tensor, input: Tensor, scale: Tensor, *args: Any) -> Tensor:
    return scale.new_empty(scale.shape)


@_fake_of(ops._fake_quantize_affine_backward.default)
def _fake_quantize_affine_backward(
    grad: Tensor, input: Tensor, scale: Tensor, *args: Any
) -> tuple[Tensor, Tensor]:
    scale_needs_grad = args[-1]
    return torch.empty_like(input), scale.new_empty(scale.shape if scale_needs_grad else 0)


def _grid(
    first: Tensor, second: Tensor | None, groups: int, *args: Any, fields: int
) -> list[Tensor]:
    return [first.new_empty(groups, dtype=torch.float32) for _ in range(fields)]


torch.library.register_fake(ops._range_grid.default, partial(_grid, fields=4), lib=library)
torch.library.register_fake(ops._affine_grid.default, partial(_grid, fields=5), lib=library)

# Otherwise a compiled graph drops a check whose result nobody reads.
torch.fx.node.has_side_effect(ops.numeric_verify.default)
