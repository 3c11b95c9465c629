"""The places where a model quantizes an activation."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_qdq.nn import Quantizer, Table
from torch_qdq.nn.model_tree import places_of

# Takes a name, the exact tensor and the quantized one. Returns the tensor to go on with.
Visit = Callable[[str, Tensor, Tensor], Tensor]


@contextlib.contextmanager
def tapping(model: nn.Module, visit: Visit) -> Iterator[None]:
    """For one run of the model."""
    calls: collections.Counter[str] = collections.Counter()

    def numbered(name: str) -> str:
        calls[name] += 1
        return name if calls[name] == 1 else f"{name}#{calls[name]}"

    def after_quantizer(
        name: str, quantizer: Quantizer, args: Any, kwargs: Any, output: Tensor
    ) -> Any:
        exact = args[0] if args else kwargs["input"]
        return visit(numbered(name), exact, output) if quantizer.enabled else None

    def before_table(name: str, table: Table, args: Any, kwargs: Any) -> Any:
        exact, quantizer = args[0] if args else kwargs["input"], table.input_quantizer
        if not quantizer.enabled:
            return None
        quantized = quantizer(exact)
        chosen = visit(numbered(name), exact, quantized)
        if chosen is quantized:
            return None
        return (exact.copy_(chosen) if table.works_in_place else chosen,), {}

    tapped: set[Quantizer] = set()  # The ops of a graph share them.
    with contextlib.ExitStack() as hooks:
        for layer_name, layer in places_of(model).items():
            for tensor, quantizer in layer.quantizers().items():
                name = f"{layer_name}.{tensor}".lstrip(".")
                if isinstance(layer, Table) and tensor == "input":
                    hook = partial(before_table, name)
                    hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
                elif (
                    not isinstance(layer, Table) and tensor != "weight" and quantizer not in tapped
                ):
                    tapped.add(quantizer)
                    hook = partial(after_quantizer, name)
                    hooks.enter_context(quantizer.register_forward_hook(hook, with_kwargs=True))
        yield
