"""The keys of the quantizers' tensors in a weights file.

transformers renames, splits and fuses tensors by patterns that are meant for weights, but that
match the keys of their quantizers too. Such keys are stored in hex, where no pattern finds them.
"""

import re
from typing import Any

from torch import Tensor

from torch_qdq.nn.refinement import PARTS
from torch_qdq.packed.layers import FACTOR_BUFFERS
from torch_qdq.packed.weight import TENSORS

OWN_PART = (
    rf"(input|weight|output)_quantizer\..*|refinement\.({'|'.join(PARTS)}|mark|sample)$"
    rf"|packed_weight\.({'|'.join(TENSORS)})$|({'|'.join(FACTOR_BUFFERS)})$"
)
PATTERN = rf"{OWN_PART}|torch_qdq_[0-9a-f]+$"
_DISGUISED = re.compile(r"(?:^|\.)torch_qdq_((?:[0-9a-f]{2})+)$")


def disguised(key: str) -> str:
    return f"torch_qdq_{key.encode().hex()}"


def revealed(key: str) -> str | None:
    """None if it is not disguised. transformers may have put a prefix before it."""
    found = _DISGUISED.search(key)
    return bytes.fromhex(found[1]).decode(errors="replace") if found else None


def survive_saving(model: Any, tensors: dict[str, Tensor]) -> bool:
    """Whether transformers would store each of these as it is, under its own key."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # Before version 5, it converts nothing.
        return True
    try:
        converted = revert_weight_conversion(model, dict(tensors))
    except Exception:  # Such as from splitting a scale among the experts.
        return False
    return all(converted.get(key) is tensor for key, tensor in tensors.items())
