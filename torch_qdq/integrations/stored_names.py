"""What the usual checkpoints of a model of transformers call its tensors."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn


class StoredNames:
    """transformers renames some tensors as it loads them, and stacks the experts' matrices.

    It also loads a tensor under the model's own name, which is kept where nothing else will do.
    """

    def __init__(self, model: Any, names: list[str]) -> None:
        self._model = copy.copy(model)
        self._model._weight_conversions = None  # The usual ones, whatever it was loaded from.
        state = model.state_dict()
        self._own = {name: torch.empty_like(state[name], device="meta") for name in names}

    def of(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """What is stored for one tensor: itself, or its parts."""
        if key := self.renamed(name):
            return {key: tensor}
        parts = self._converted({name: tensor})
        shapes = {key: each.shape for key, each in self._stored.items()}
        is_whole = parts and all(each.shape == shapes.get(key) for key, each in parts.items())
        return parts if is_whole else {name: tensor}

    def dtype_of(self, name: str) -> torch.dtype:
        return self._own[name].dtype

    def renamed(self, name: str) -> str | None:
        """None if it is split, joined or rearranged."""
        return self._keys.get(id(self._own[name]))

    def linears_in(self, name: str) -> dict[str, Tensor]:
        """For a stack of experts, the layers that it is stored as, with the numbers of their rows.

        Empty if it is stored in another way.
        """
        *sizes, width = self._own[name].shape
        rows = torch.arange(sizes[0] * sizes[1], device="cpu").view(*sizes, 1)
        # Two columns, as early releases of version 5 squeeze a single one away.
        parts = self._converted({name: rows.repeat(1, 1, 2)})
        are_linear = all(
            key.endswith(".weight")
            and key in self._stored
            and (each.shape, self._stored[key].shape) == ((len(each), 2), (len(each), width))
            for key, each in parts.items()
        )
        return {k.removesuffix(".weight"): v[:, 0] for k, v in parts.items() if are_linear}

    @functools.cached_property
    def _stored(self) -> dict[str, Tensor]:
        return self._converted(self._own) or self._own

    @functools.cached_property
    def _keys(self) -> dict[int, str]:
        return {id(each): key for key, each in self._stored.items()}

    def _converted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            from transformers.core_model_loading import revert_weight_conversion

            return revert_weight_conversion(self._model, dict(tensors))
        except Exception:  # Before version 5, or for a conversion that needs other tensors too.
            return {}


def unstackable_weights(model: nn.Module, weights: list[Tensor]) -> set[Tensor]:
    """Those of its stacks of experts that checkpoints do not hold as plain linear layers."""
    inner = next((each for each in model.modules() if hasattr(type(each), "dummy_inputs")), None)
    if inner is None or not weights:
        return set(weights)
    wanted = set(weights)
    own = {name: each for name, each in inner.named_parameters() if each in wanted}
    stored = StoredNames(inner, list(own))
    return wanted - {each for name, each in own.items() if stored.linears_in(name)}
