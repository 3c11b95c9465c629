"""llama.cpp and vLLM, which run a whole architecture from its weights, and take no graph."""

from dataclasses import replace

from torch_qdq.targets.target import Target

GGUF = Target(
    round_mode="HALF_AWAY_FROM_ZERO",
    per_tensor_rounding={"round_mode": "HALF_TO_EVEN"},
    signed_activations=True,
    symmetric_past_8_bits=False,
    factors="folded",
)

# It computes in the model's dtype, in which only a power of two folds without changing a bit.
VLLM = replace(GGUF, round_mode="HALF_TO_EVEN", asymmetric_weights=True, factors="folded exactly")
