"""Finds the weights that belong to no layer of a known type, such as fused experts."""

import inspect
import operator
from dataclasses import dataclass

from torch import Tensor, fx, nn

from torch_qdq.integrations.offloading import has_replaced_forward
from torch_qdq.nn import Quantizer

_PARAMETER_CONTAINERS = nn.ParameterList, nn.ParameterDict


@dataclass(frozen=True)
class OwnWeight:
    """A float parameter of two or more dimensions, by its name within `module`."""

    module: nn.Module
    path: str

    @property
    def tensor(self) -> Tensor:
        if self.is_computed:
            originals = self.module.get_submodule(f"parametrizations.{self.path}")
            tensors = *originals.parameters(), *originals.buffers()
            return max(tensors, key=Tensor.numel)
        return operator.attrgetter(self.path)(self.module)

    @property
    def is_computed(self) -> bool:
        return nn.utils.parametrize.is_parametrized(self.module, self.path)

    @property
    def obstacle(self) -> str | None:
        if self.is_computed:
            return "it is parametrized, and so a new tensor each time"
        return None if can_read_weights(self.module) else "its module's forward is out of reach"


def own_weights(module: nn.Module) -> list[OwnWeight]:
    if isinstance(
        module, (*_PARAMETER_CONTAINERS, Quantizer, nn.utils.parametrize.ParametrizationList)
    ):
        return []
    holders = {"": module} | {
        name: each
        for name, each in module.named_children()
        if isinstance(each, _PARAMETER_CONTAINERS)
    }
    paths = [
        path
        for prefix, holder in holders.items()
        for path, _ in holder.named_parameters(prefix, recurse=False, remove_duplicate=False)
    ]
    if nn.utils.parametrize.is_parametrized(module):
        paths += dict(module.get_submodule("parametrizations").named_children())
    found = (OwnWeight(module, path) for path in paths)
    return [each for each in found if each.tensor.dim() > 1 and each.tensor.is_floating_point()]


def can_read_weights(module: nn.Module) -> bool:
    """Whether a subclass can stand around its `forward`."""
    forward = inspect.getattr_static(type(module), "forward")
    has_forward = inspect.isfunction(forward) and forward is not nn.Module.forward
    return has_forward and not (isinstance(module, fx.GraphModule) or has_replaced_forward(module))
