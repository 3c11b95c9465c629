"""The runtimes that a model can be prepared for, as data."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Target:
    """How a runtime and its converter quantize.

    Attributes:
        round_mode: For weights, biases and per-token activations.
        per_tensor_rounding: The ops' options for a tensor that is quantized with one scale at run
            time.
        signed_activations: Whether asymmetric activations have signed codes.
        symmetric_past_8_bits: Whether wider activations must have a zero point of 0.
    """

    round_mode: str
    per_tensor_rounding: dict[str, Any]
    signed_activations: bool
    symmetric_past_8_bits: bool


_EVEN, _AWAY = "HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO"
TARGETS = {
    "onnxruntime": Target(_EVEN, {"round_mode": _EVEN}, False, False),
    "litert": Target(_AWAY, {"round_mode": _EVEN, "reciprocal": True}, True, True),
    "litert-reference": Target(_AWAY, {"round_mode": _AWAY}, True, True),
}
