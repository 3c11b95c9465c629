"""Expresses a float op that LiteRT lacks in ops that it has.

torch's own decompositions stop at its core ops, so those of them that LiteRT lacks are here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch_qdq._compat import schema_of, tree_leaves, tree_map_only
from torch_qdq._temporary import temporarily
from torch_qdq.graph.nodes import is_torch_op


def decomposed(op: str, target: Any, args: Any, kwargs: Any) -> fx.GraphModule:
    """The graph's inputs are the tensors among the arguments."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]

    def call(*inputs: Tensor) -> Any:
        given = iter(inputs)
        new_args, new_kwargs = tree_map_only(Tensor, lambda _: next(given), (args, kwargs))
        result = _OURS[op](*new_args, **new_kwargs) if op in _OURS else NotImplemented
        return target(*new_args, **new_kwargs) if result is NotImplemented else result

    inputs = [each.detach() for each in tensors]  # One that is passed twice would be one input.
    # An LSTM would become one op of oneDNN.
    with temporarily([(torch.backends.mkldnn, "enabled", False)]):
        module = make_fx(call, _torchs())(*inputs)
    if any(map(is_in_place, module.graph.nodes)):
        module = make_fx(torch.func.functionalize(module), _torchs())(*inputs)
    return module


def is_in_place(node: Any) -> bool:
    return is_torch_op(node) and schema_of(node.target).is_mutable


@functools.cache
def _torchs() -> dict[Any, Any]:
    table: Any = torch.export.default_decompositions().materialize()
    return {op: each for op, each in table.items() if str(op.overloadpacket) not in _OURS}


def _standardized(x: Tensor, axes: list[int], eps: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred * ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    x = x if weight is None else x * weight.view(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.view(*bias.shape, *[1] * trailing)


def _layer_norm(
    x: Tensor, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return _affine(_standardized(x, [*range(-len(shape), 0)], eps), weight, bias)


def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    y = _standardized(x.unflatten(1, (groups, -1)), [*range(2, x.dim() + 1)], eps)
    return _affine(y.flatten(1, 2), weight, bias, x.dim() - 2)


def _instance_norm(x: Tensor, weight: Any, bias: Any, *others: Any) -> Any:
    _, _, uses_input_statistics, _, eps, _ = others
    return _group_norm(x, x.size(1), weight, bias, eps) if uses_input_statistics else NotImplemented


def _variance(x: Tensor, *args: Any, correction: Any = None, keepdim: bool = False) -> Any:
    if args[1:] or isinstance(next(iter(args), None), bool):  # The overloads with `unbiased`.
        return NotImplemented
    axes = next(iter(args), None) or [*range(x.dim())]
    centred, count = x - x.mean(axes, keepdim=True), math.prod(x.size(axis) for axis in axes)
    return (centred * centred).sum(axes, keepdim) / (
        count - (1 if correction is None else correction)
    )


def _vector_norm(x: Tensor, order: float = 2, axes: Any = None, keepdim: bool = False) -> Tensor:
    if math.isinf(order):
        return (x.abs().amax if order > 0 else x.abs().amin)(axes or [], keepdim)
    return (x.abs() ** order if order else x != 0).sum(axes, keepdim) ** (1 / (order or 1))


def _attention(q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Any:
    """With no mask, no row needs torch's care for one that is all masked."""
    if others or options.keys() - {"scale"}:
        return NotImplemented
    scale = options.get("scale", q.size(-1) ** -0.5)
    return (q * scale @ k.mT).softmax(-1) @ v


def _extreme(largest: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return NotImplemented
    value, index = (x.amax, x.argmax) if largest else (x.amin, x.argmin)
    return value() if dim is None else (value(dim, keepdim), index(dim, keepdim))


def _with_slice(
    x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if step != 1:
        return NotImplemented
    first, length = slice(start, end).indices(x.size(dim))[0], part.size(dim)
    before, _, after = x.split([first, length, x.size(dim) - first - length], dim)
    return torch.cat([before, part, after], dim)


_OURS: dict[str, Callable[..., Any]] = {
    "aten.layer_norm": _layer_norm,
    "aten.group_norm": _group_norm,
    "aten.instance_norm": _instance_norm,
    "aten.var": _variance,
    "aten.linalg_vector_norm": _vector_norm,
    "aten.scaled_dot_product_attention": _attention,
    "aten.slice_scatter": _with_slice,
    "aten.max": functools.partial(_extreme, True),
    "aten.min": functools.partial(_extreme, False),
    "aten.copy": lambda x, source, *_: source.to(x.dtype).expand(x.shape),
    "aten.addmm": lambda bias, a, b, *, beta=1, alpha=1: (a @ b) * alpha + bias * beta,
    "aten.reciprocal": lambda x: x.new_ones(()).div(x),
    "aten.expm1": lambda x: x.exp() - 1,
    "aten.log1p": lambda x: (x + 1).log(),
    "aten.isnan": lambda x: x != x,
    "aten.elu": lambda x, alpha=1, scale=1, input_scale=1: (
        torch.where(x > 0, x, (x * input_scale).expm1() * alpha) * scale
    ),
}
