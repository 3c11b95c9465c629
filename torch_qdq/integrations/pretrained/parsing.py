"""Reads and checks the description that `description.py` writes."""

from dataclasses import dataclass
from typing import Any

from torch_qdq._checks import check_flags, check_integer, check_type
from torch_qdq.integrations.pretrained.description import GROUP_DEFAULTS, SPEC_DEFAULTS, VERSION
from torch_qdq.nn.settings import ActivationSpec, WeightSpec, checked_options
from torch_qdq.targets import TARGETS

_SPECS = {"weights": WeightSpec, "activations": ActivationSpec}

Group = tuple[list[str], dict[str, Any], tuple[int, ...] | None]


@dataclass(frozen=True)
class Description:
    """A `quantization_config` that has been checked.

    Attributes:
        groups: The abbreviated names of some layers, and their options as an override takes them.
            For modules' own weights that are packed, also the axes that their rows run along.
        tensors: How many the quantizers have in the weights files.
        tied: For a layer that shares its packed weight, the one under whose name that is stored.
        simulated: The layers of a converted model that have kept their float weights.
    """

    version: int
    target: str
    all_weights: bool
    groups: list[Group]
    tensors: int
    is_packed: bool
    tied: dict[str, str]
    simulated: list[str]


def parse(stored: dict[str, Any]) -> Description:
    version = stored.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"quantization_config has version {version}, but this release of torch_qdq reads up "
            f"to version {VERSION}; upgrade torch_qdq"
        )
    try:
        required = "quant_method", "version", "target", "all_weights", "groups", "tensors"
        of_packed = {"packed": False, "tied": {}, "simulated": []}
        stored = _with_defaults("it", stored, dict.fromkeys(required, ...) | of_packed)
        check_type("tied", stored["tied"], dict)
        for name in stored["tied"].values():
            check_type("a tied layer's name", name, str)
        check_type("simulated", stored["simulated"], list)
        for name in stored["simulated"]:
            check_type("a simulated layer's name", name, str)
        check_integer("version", version, 1)
        check_type("target", stored["target"], str)
        check_flags(all_weights=stored["all_weights"], packed=stored["packed"])
        tensors = check_integer("tensors", stored["tensors"], 0)
        groups = [_group(each) for each in _filled_list("groups", stored["groups"])]
    except (TypeError, ValueError) as error:
        raise ValueError(f"quantization_config is damaged: {error}") from None
    if stored["target"] not in TARGETS:
        raise ValueError(
            f"quantization_config has the unknown target {stored['target']!r}; call "
            "register_target before loading"
        )
    header = stored["version"], stored["target"], stored["all_weights"]
    conversion = stored["packed"], stored["tied"], stored["simulated"]
    return Description(*header, groups, tensors, *conversion)


def _group(stored: Any) -> Group:
    options = _with_defaults(
        "a group", stored, dict.fromkeys(["layers", *_SPECS], ...) | GROUP_DEFAULTS | {"axes": None}
    )
    layers = _filled_list("layers", options.pop("layers"))
    for name in layers:
        check_type("a layer's name", name, str)
    for name, spec in _SPECS.items():
        if options[name] is not None:
            options[name] = spec(**_with_defaults(name, options[name], SPEC_DEFAULTS[name]))
    if (axes := options.pop("axes")) is not None:
        axes = tuple(check_integer("an axis", each, 0, 63) for each in _filled_list("axes", axes))
    return layers, checked_options(options), axes


def _with_defaults(name: str, stored: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    """A field whose default is `...` is required."""
    check_type(name, stored, dict)
    if unknown := stored.keys() - defaults.keys():
        raise ValueError(f"{name} has the unknown field {min(unknown)!r}")
    fields = defaults | stored
    if missing := [field for field, value in fields.items() if value is ...]:
        raise ValueError(f"{name} lacks the field {missing[0]!r}")
    return fields


def _filled_list(name: str, value: Any) -> list[Any]:
    check_type(name, value, list)
    if not value:
        raise ValueError(f"{name} is empty")
    return value
