"""Finds the weights that belong to no layer of a known type, such as fused experts."""

import inspect
import operator
import re
from dataclasses import dataclass

from torch import Tensor, fx, nn

from torch_qdq.integrations.offloading import has_replaced_forward
from torch_qdq.nn import Quantizer
from torch_qdq.nn.model_tree import joined

_PARAMETER_CONTAINERS = nn.ParameterList, nn.ParameterDict
# Words in the name of a parameter, or of its module, that is looked up, added or scaled by.
_NO_WEIGHT = re.compile(
    r"bias(es)?|.*emb(ed|edding|eddings|eddingbag)?|pos|positions?|tokens?|.*norm|scales?|log|table"
)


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

    @property
    def may_enter_products(self) -> bool:
        """A guess. A wrong one for "yes" only adds quantizers that nothing calls."""
        words = re.split("[._]", self.path.lower())
        if self.path == "weight":
            words += [each.__name__.lower() for each in type(self.module).__mro__]
        is_vector = sum(size > 1 for size in self.tensor.shape) < 2 and "weight" not in words
        return not (is_vector or any(map(_NO_WEIGHT.fullmatch, words)))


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


def routers(model: nn.Module) -> set[str]:
    """The names of the modules and weights that choose among experts, with all that they hold."""
    found = set()
    for prefix, module in model.named_modules():
        weights = own_weights(module)
        members = [*(name for name, _ in module.named_children()), *(w.path for w in weights)]
        has_experts = any("expert" in name for name in members) or any(
            each.tensor.dim() == 3 for each in weights
        )
        for name in members:
            if "router" in name or (has_experts and re.fullmatch("(.*expert_)?gate", name)):
                found.add(joined(prefix, name))
        if type(module).__name__.endswith("Router"):
            found.add(prefix)
    return found - {""}
