"""Loads a converted model, whose float weights are never made.

transformers is shown the model without them. It is then prepared with stand-ins that take no
memory, and the stored codes take the place of those.
"""

import re
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch_qdq.integrations import offloading
from torch_qdq.integrations.pretrained import ties
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.nn.host import PlacedWeight
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.packed.packing import pack_in_place, remove_parameter
from torch_qdq.packed.weight import PackedWeight, RowLayout

Axes = dict[str, tuple[int, ...] | None]  # By layer, or by a module's own weight.


class WithheldWeights:
    def __init__(self, model: nn.Module, axes: Axes, tied: dict[str, str]) -> None:
        """The model is on the meta device."""
        self._model, self._axes, self._tied = model, axes, tied
        stated = ties.stated_in(model)
        for name in axes:
            holder, attribute = self._holder_of(name)
            weight = getattr(holder, attribute, None)
            if not isinstance(weight, Tensor):
                raise ValueError(f"quantization_config does not fit the model at {name!r}")
            remove_parameter(holder, attribute)
            setattr(holder, attribute, weight.detach())  # For the model's own initialisation.
        ties.keep_those_of_floats(stated)

    def key_patterns(self) -> list[str]:
        """Of the float weights, for which the files have only stumbling blocks."""
        prefix = f"{self._model.base_model_prefix}."
        names = (re.escape(name.removeprefix(prefix)) for name in self._axes)
        return [rf"(^|\.){name}(\.weight)?$" for name in names]

    def put_stand_ins(self) -> None:
        stand_ins: dict[str, nn.Parameter] = {}
        for name in self._axes:
            holder, attribute = self._holder_of(name)
            like = getattr(holder, attribute)
            zeros = torch.zeros((), dtype=like.dtype, device=self._device_of(name))
            own = nn.Parameter(zeros.expand(like.shape))
            shared = stand_ins.setdefault(self._tied.get(name, name), own)
            delattr(holder, attribute)
            setattr(holder, attribute, shared if shared.shape == own.shape else own)

    def pack(self, tensors: dict[str, Tensor]) -> None:
        """The model is prepared by now. Takes what it uses out of `tensors`."""
        places = model_tree.places_of(self._model)
        paths = model_tree.names_by_module(self._model)
        names = {place: name for name, place in places.items()}
        used = set[str]()

        def stored(placed: PlacedWeight, layout: RowLayout) -> tuple[PackedWeight, None]:
            name, quantizer = names[placed.place], cast(Quantizer, placed.place.weight_quantizer)
            prefix = f"{paths[places[self._tied.get(name, name)]][0]}.packed_weight."
            wanted = ["codes", "scale"]
            if isinstance(quantizer, NonUniformQuantizer):
                wanted.append("codebook")
            elif not quantizer.symmetric:
                wanted.append("zero_point")
            used.update(prefix + each for each in wanted)
            like = placed.tensors[0]
            try:
                own = {each: tensors[prefix + each].to(like.device) for each in wanted}
                weight = PackedWeight(layout, like.dtype, **own)
                weight.check()
            except KeyError as key:
                raise ValueError(
                    f"quantization_config needs, but the weights files lack, the tensor {key}"
                ) from None
            except (IndexError, TypeError, ValueError) as error:
                raise ValueError(f"The weights files do not fit {name!r}: {error}") from None
            return weight, None

        pack_in_place(self._model, {places[k]: axes for k, axes in self._axes.items()}, stored)
        for key in used:
            del tensors[key]

    def _holder_of(self, name: str) -> tuple[Any, str]:
        path, _, attribute = (name + ".weight" * (self._axes[name] is None)).rpartition(".")
        try:
            return self._model.get_submodule(path), attribute
        except AttributeError:
            raise ValueError(f"quantization_config does not fit the model at {name!r}") from None

    def _device_of(self, name: str) -> torch.device:
        """That of the nearest module that tells."""
        parts = name.split(".")[: None if self._axes[name] is None else -1]
        for end in range(len(parts), -1, -1):
            module = self._model.get_submodule(".".join(parts[:end]))
            loaded = (each.device for each in module.parameters() if not each.is_meta)
            if device := offloading.execution_device(module) or next(loaded, None):
                return device
        return torch.get_default_device()
