"""The tensors in whatever a model returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def named_fields(output: Any) -> Mapping[Any, Any] | None:
    if isinstance(output, Mapping):
        return output
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return output._asdict() if hasattr(output, "_asdict") else None


def named_outputs(output: Any, name: str = "") -> dict[str, Tensor]:
    """Named after their keys and positions. Other objects, such as caches, are passed over."""
    if isinstance(output, Tensor):
        return {name or "output": output}
    if (fields := named_fields(output)) is not None:
        parts = {f"{name}_{key}" if name else str(key): each for key, each in fields.items()}
    elif isinstance(output, tuple | list):
        parts = {f"{name or 'output'}_{index}": each for index, each in enumerate(output)}
    else:
        return {}
    return dict(item for key, each in parts.items() for item in named_outputs(each, key).items())
