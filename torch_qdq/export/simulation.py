"""The model that an export is made from and is held against, with its example."""

import copy
import warnings
from typing import Any

from torch import Tensor, nn

from torch_qdq._compat import tree_map_only
from torch_qdq.export import widening
from torch_qdq.integrations import adapters
from torch_qdq.nn import NumericVerify, model_tree
from torch_qdq.nn.uses import listening
from torch_qdq.packed.layers import refuse_packed
from torch_qdq.run import models
from torch_qdq.run.batches import example_arguments
from torch_qdq.run.outputs import named_outputs
from torch_qdq.run.state import copied


class Simulation:
    """A copy of a prepared model in eval mode, on the CPU, which is where a file is checked.

    It computes in float32. With `widens`, the model and its example may have 16-bit floats.
    """

    def __init__(self, model: nn.Module, example_args: Any, *, widens: bool = False) -> None:
        model = models.unwrapped(model)
        refuse_packed(model)
        arguments = example_arguments(model, example_args)
        model_tree.require_quantizers(model_tree.places_of(model))
        adapters.refuse_unmerged(model, "an export")
        if widens and widening.is_narrow(model):
            self.model = widening.widened_copy(model)
            arguments = tree_map_only(Tensor, widening.widened, arguments)
        else:
            self.model = models.float32_copy_on_cpu(model)
        self.arguments = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), arguments)
        for check in model_tree.modules_of(self.model, NumericVerify).values():
            check.quantizer.enabled = False

    def on(self, arguments: Any) -> "Simulation":
        """The same model with another example."""
        other = copy.copy(self)
        other.arguments = arguments
        return other

    def run(self) -> dict[str, Tensor]:
        """The outputs for the example, by name."""
        args, kwargs = copied(self.arguments)
        return named_outputs(self.model(*args, **kwargs))

    def try_out(self) -> dict[str, Tensor]:
        """`run`, before any tracing, in which a model's errors would be less clear."""
        places = model_tree.places_of(self.model)
        used: set[nn.Module] = set()
        for place in places.values():
            place.read_along = ()  # Only this example's products are written.
        with listening(lambda use: used.add(use.place)):
            outputs = self.run()
        for place in places.values():
            if place.alias and len(place.read_along) > 1:
                raise NotImplementedError(
                    f"The weight {place.alias!r} is multiplied along two different axes, and a "
                    "file holds it on one grid; leave it in float with overrides"
                )
        if not outputs:
            raise TypeError(
                "model must return a tensor, or a tuple, dict or dataclass that holds one"
            )
        unused = model_tree.missed_weights(self.model, used)
        if uncalled := [repr(name) for name, place in places.items() if place in unused]:
            warnings.warn(
                f"These layers were not called: {', '.join(uncalled)}. One whose parent reads its "
                "weight directly is exported in float; see the all_weights of prepare.",
                stacklevel=3,
            )
        return outputs
