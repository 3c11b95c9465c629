"""Traces a model in eval mode and in train mode, with the sizes that are to stay free."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_qdq.graph import structure
from torch_qdq.graph.signature import Signature
from torch_qdq.preparation.graph import sizes, training
from torch_qdq.preparation.graph.carried_state import refuse_carried_state
from torch_qdq.preparation.graph.tracing import Traced, trace


def trace_in_eval_mode(
    model: nn.Module, arguments: Any, dynamic_shapes: Any
) -> tuple[Signature, Traced, Callable[..., Traced]]:
    signature, tensors = Signature.of(model.forward), {}
    for path, value in signature.given(*arguments).items():
        if isinstance(value, Tensor):
            tensors[path] = value
        elif isinstance(value, structure.CONSTANTS):
            signature.constants[path] = value
        else:
            raise TypeError(
                "example_args may hold tensors, numbers and strings, in tuples, dicts and "
                f"dataclasses, but {structure.shown(path)} is a {type(value).__name__}"
            )
    if not tensors:
        raise ValueError("example_args must hold a tensor")
    dims = sizes.free_batch(tensors)
    signature.size_names = {path: {0: "batch"} for path in tensors}
    if dynamic_shapes is not None:
        dims = sizes.requested(dynamic_shapes, signature.by_name(*arguments), tensors)
        signature.size_names = dict(zip(tensors, map(sizes.names_of, dims), strict=True))
        dims = list(map(sizes.without_names, dims))

    given = list(tensors.values())
    widened = list(map(sizes.widened, given, dims))
    attempts = [widened, given] if [*map(id, widened)] != [*map(id, given)] else [given]
    template = structure.template_of(arguments)
    with training.in_mode(model, training=False):
        for inputs in attempts:
            run = partial(trace, model, template, inputs, dims)
            try:
                if (traced := run()).assigns_tensors:
                    refuse_carried_state(model, template, given)
            except Exception as error:
                if inputs is not given:
                    continue
                raise RuntimeError(
                    f"model cannot be traced with example_args: {_summary(error)}\n"
                    "torch_qdq.prepare quantizes a model layer by layer, and does not trace it."
                ) from error
            # A model that needs its size of 1 has been traced with a wrong one.
            if all(map(_admits, traced.shapes, given)):
                break
    signature.tensors = dict(zip(tensors, traced.shapes, strict=True))
    return signature, traced, run


def _admits(shape: list[Any], tensor: Tensor) -> bool:
    return all(least <= size for (least, _), size in zip(shape, tensor.shape, strict=True))


def trace_in_train_mode(
    model: nn.Module, trace_again: Callable[[], Traced], in_eval: Traced
) -> Traced | None:
    try:
        with training.in_mode(model, training=True):
            traced = trace_again()
        if not sizes.covers(traced.shapes, in_eval.shapes):
            raise ValueError("it fixes a size that is free in eval mode, as len(x) does")
        return traced
    except Exception as error:
        warnings.warn(
            "model cannot be traced in train mode, so train() will switch on its dropout and "
            f"nothing else: {_summary(error)}",
            stacklevel=3,
        )
        return None


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n\n")[0] or type(error).__name__
