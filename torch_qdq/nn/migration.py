"""Reads the places and the state dicts of formats 0.1 and 0.2.

There, what `refine` had found was a child of a quantizer, and only if it had found something.
"""

import math
from typing import Any

from torch import Tensor, nn

from torch_qdq.nn.refinement import PARTS, ROUNDING, weight_factors
from torch_qdq.nn.settings import ActivationSpec, Settings, WeightSpec

_OLD_KEYS = [
    "input_quantizer.refinement.input_factors",
    *(
        f"weight_quantizer.refinement.{name}"
        for name in (
            "float_input_factors",
            "weight_factors",
            "bias_factors",
            "offsets",
            "bias_shift",
        )
    ),
]
_IS_OLD = "is_from_old_format"


def load_old_refinement(place: Any, state_dict: dict[str, Any], prefix: str) -> str | None:
    """Takes its entries out of `state_dict`. Returns what is wrong with them, if anything is."""
    keys, refinement = [key for key in _OLD_KEYS if prefix + key in state_dict], place.refinement
    if not keys or refinement is None:
        return None
    old = {key.rpartition(".")[2]: state_dict.pop(prefix + key) for key in keys}
    old = {name: each.to(refinement.mark.device, copy=True) for name, each in old.items()}
    names = {"float_input_factors": "input_factors", "bias_factors": "row_factors"}
    parts = {names.get(name, name): each for name, each in old.items()}
    if (matrix := parts.pop("weight_factors", None)) is not None:
        matrix = matrix.T if place.is_transposed else matrix
        parts["column_factors"] = _columns_of(matrix, parts.get("row_factors"), refinement)
    if ("row_factors" in parts or matrix is not None) and parts.get("column_factors") is None:
        return "weight_factors and bias_factors must fit each other, and be loaded in one call"
    if problem := refinement.problem_with(parts):
        return problem
    is_first_shard = refinement.meets_weight and not refinement.awaits_weight
    refinement.change(**dict.fromkeys(PARTS if is_first_shard else ()) | parts)
    refinement.awaits_weight = not refinement.meets_weight
    return None


def _columns_of(matrix: Tensor, rows: Tensor | None, refinement: Any) -> Tensor | None:
    """The old factors of a weight were the product of those of its rows and of its columns."""
    try:
        outputs, inputs = len(refinement.row_factors), len(refinement.column_factors)
        whole = matrix.flatten(1).expand(outputs, math.prod(refinement.weight_shape[:2]) // outputs)
        columns = whole if rows is None else whole / rows[:, None]
        columns = columns[:: whole.numel() // inputs].flatten()
        return columns if weight_factors(rows, columns, whole.shape).allclose(whole) else None
    except (RuntimeError, TypeError, IndexError):  # Of other shapes, or for a place with none.
        return None


def fold_old_norm(state_dict: dict[str, Any], norm: str, linear: str) -> None:
    """In format 0.2, a BatchNorm behind a reshape was an op. Its range is now the linear's."""
    for key in [each for each in state_dict if each.startswith(f"{norm}.")]:
        value, name = state_dict.pop(key), key.removeprefix(norm)
        if name.startswith(".output_quantizer."):
            state_dict[linear + name] = value
        for part in ROUNDING:  # They were for the weight without the norm.
            state_dict.pop(f"{linear}.weight_quantizer.refinement.{part}", None)


def forget_for_old_ranges(
    host: nn.Module, places: list[Any], state_dict: dict[str, Any], prefix: str
) -> None:
    """A whole state that has ranges, and nothing on refinement, is that of an unrefined model."""
    refinements = [each.refinement for each in places]
    is_refined = any(each.parts_in_use() for each in refinements)
    if not is_refined or any(each.awaits_weight for each in refinements):
        return
    scales = {k: v for k, v in host.named_buffers(prefix[:-1]) if k.endswith("_quantizer.scale")}
    is_whole = state_dict.keys() >= {*scales, *dict(host.named_parameters(prefix[:-1]))}
    if not (scales and is_whole) or any(
        "refinement." in k for k in state_dict if k.startswith(prefix)
    ):
        return
    are_ours = all(state_dict[key].to(each).equal(each) for key, each in scales.items())
    if not (are_ours and any(map(_has_scaled_ranges, places))):
        for each in refinements:
            each.change(**dict.fromkeys(PARTS))


def _has_scaled_ranges(place: Any) -> bool:
    parts = place.refinement.parts_in_use()
    sides = {"input_factors": place.input_quantizer, "row_factors": place.output_quantizer}
    return any(name in parts and each and not each.per_call for name, each in sides.items())


def update_place(place: Any) -> None:
    """For one that has just been unpickled. Its host then gives it a refinement."""
    old = vars(place)
    if "path" in old or old.pop("stands_for_parent", False):
        place.alias = old.pop("path", "")
    inputs = [role for role in old.pop("tensors", ()) if role.startswith("input")]
    place.roles = ("input", *inputs[1:], "weight", "output")
    old.setdefault("refinement", None)
    if not hasattr(place, "weight_quantizer"):
        place.weight_quantizer = None
    if stored := old.get("prepared_with"):
        specs = {"weights": WeightSpec, "activations": ActivationSpec}
        options = stored | {
            name: stored[name] and cls(**stored[name]) for name, cls in specs.items()
        }
        place.prepared_with = Settings(options.pop("target"), **options)
    elif any(each.label.startswith("The ") for each in place.quantizers().values()):
        place.prepared_with = _settings_of(place)  # Only `prepare` gave such labels.
    old[_IS_OLD] = True


def _settings_of(place: Any) -> Settings:
    """All but the target, for a place that did not record them."""
    found = place.quantizers()
    weight, weights, activations = found.pop("weight", None), None, None
    if weight is not None:
        grouping = weight.block_size, weight.axis is not None
        weights = WeightSpec(weight.num_bits, *grouping, weight.symmetric)
    # A tensor between a graph's ops has the widest of their widths, so the narrowest is safe.
    if own := min(found.values(), key=lambda each: each.num_bits, default=None):
        is_dynamic = own.per_call and not own.per_token
        activations = ActivationSpec(own.num_bits, own.per_token, own.symmetric, is_dynamic)
    learns = any(each.log_gain is not None for each in ([weight] if weight else found.values()))
    has_outputs = "output" in found and place.is_whole_layer
    return Settings("", weights, activations, has_outputs, not place.is_whole_layer, learns)


def has_old_places(host: nn.Module) -> bool:
    try:
        return any(_IS_OLD in vars(each) and each.weight_quantizer for each in host.modules())
    except AttributeError:  # It is still empty, or so is a module that refers to it.
        return False


def take_old_refinements(places: list[Any]) -> None:
    for place in places:
        if vars(place).pop(_IS_OLD, False):
            old = {key: each for key, each in place.named_buffers() if key in _OLD_KEYS}
            if problem := load_old_refinement(place, old, ""):
                raise ValueError(f"The stored model is damaged: {problem}")
            for quantizer in place.children():
                if hasattr(quantizer, "refinement"):
                    del quantizer.refinement
