"""Joins an op to the rest of torch. All here works from an `OpDefinition`, and names no op."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch_qdq import _compat
from torch_qdq._integration import autograd, batching, dispatch, fakes, fallback, inductor
from torch_qdq._integration.deferred import when_imported
from torch_qdq._integration.definition import DEFINITIONS, Derivative, OnnxForm, OpDefinition, Per
from torch_qdq._integration.inductor import Fusion, register_grid_op

__all__ = [
    "DEFINITIONS",
    "Derivative",
    "Fusion",
    "OnnxForm",
    "OpDefinition",
    "Per",
    "register",
    "register_grid_op",
]


def register(definition: OpDefinition) -> Callable[..., Any]:
    """Returns `call(*all the op's arguments in the schema's order, out=None)`."""
    DEFINITIONS[definition.op] = definition
    fakes.register(definition)
    fallback.register(definition)
    recorder = autograd.register(definition)
    when_imported(_compat.INDUCTOR, partial(inductor.register, definition))
    if definition.is_elementwise:
        batching.register(definition)
        when_imported(_compat.DTENSOR, partial(_register_sharding, definition))
    return dispatch.caller_of(definition, recorder)


def _register_sharding(definition: OpDefinition) -> None:
    from torch_qdq._integration import sharding

    sharding.register(definition)
