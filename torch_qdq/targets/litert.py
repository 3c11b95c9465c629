"""LiteRT's integer kernels, with its default delegate and without."""

from dataclasses import replace

from torch_qdq.targets import families
from torch_qdq.targets.families import CLAMPS, aten, kernels
from torch_qdq.targets.target import Kernel, Target, Weight

_KERNELS = {
    **families.COMMON,
    ("aten.linear",): Kernel(weight=Weight(), fuses=CLAMPS),
    **kernels(
        families.TRANSPOSED_CONVOLUTIONS, Kernel(weight=families.TRANSPOSED_WEIGHT, fuses=CLAMPS)
    ),
    **kernels(families.MATMULS + aten("mean leaky_relu hardswish"), Kernel()),
    **kernels(families.AVERAGE_POOLS, Kernel("tied", refusal=families.irregular_windows)),
    **kernels(
        families.CONCATENATIONS + aten("upsample_linear1d upsample_bilinear2d"), Kernel("tied")
    ),
    ("aten.sigmoid",): Kernel((0, 1)),
    ("aten.tanh",): Kernel((-1, 1)),
}

LITERT_REFERENCE = Target(
    round_mode="HALF_AWAY_FROM_ZERO",
    per_tensor_rounding={"round_mode": "HALF_AWAY_FROM_ZERO"},
    signed_activations=True,
    symmetric_past_8_bits=True,
    kernels=_KERNELS,
    table=Kernel(),
)
LITERT = replace(
    LITERT_REFERENCE, per_tensor_rounding={"round_mode": "HALF_TO_EVEN", "reciprocal": True}
)
