"""LiteRT's integer kernels, with its default delegate, without it, and in LiteRT Micro."""

from dataclasses import replace

from torch_qdq.targets import families
from torch_qdq.targets.families import CLAMPS, NORMS, aten, kernels
from torch_qdq.targets.target import Arguments, Kernel, Target, Weight


def refuse_pool(arguments: Arguments) -> str | None:
    """The kernel pads only as SAME does, and counts no padding. Any other is an op before it."""
    kernel = list(arguments.get("kernel_size", ()))
    stride, padding = list(arguments.get("stride") or kernel), list(arguments.get("padding", ()))
    if arguments.get("ceil_mode") and set(stride) != {1}:
        is_possible = set(kernel + stride) == {2} and not any(padding)
    elif any(padding) and not arguments["count_include_pad"]:
        is_possible = set(stride) == {1} and kernel == [2 * each + 1 for each in padding]
    else:
        is_possible = True
    if not is_possible:
        return "the integer kernel cannot place its windows in that way"
    return families.irregular_windows(arguments)


def refuse_resize(arguments: Arguments) -> str | None:
    has_fraction = any(each % 1 for each in arguments.get("scale_factors") or ())
    is_off = has_fraction and not arguments["align_corners"]
    return "the integer kernel takes sizes, and no fractional scale_factor" if is_off else None


def refuse_long_rows(arguments: Arguments) -> str | None:
    size = arguments["self"].size(arguments["dim"])
    is_short = type(size) is int and size < 512
    return None if is_short else "the reference kernel can abort on a row of 512 values or more"


POOLS = aten("avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d")
_KERNELS = {
    **families.COMMON,
    ("aten.linear",): Kernel(weight=Weight(), fuses=CLAMPS),
    **kernels(
        families.TRANSPOSED_CONVOLUTIONS, Kernel(weight=families.TRANSPOSED_WEIGHT, fuses=CLAMPS)
    ),
    **kernels(families.MATMULS + aten("mean"), Kernel()),
    **kernels(POOLS, Kernel("tied", refusal=refuse_pool)),
    **kernels(families.LINEAR_RESIZES, Kernel("tied", refusal=refuse_resize)),
    **kernels(families.CONCATENATIONS, Kernel("tied")),
    ("aten.sigmoid",): Kernel((0, 1)),
    ("aten.tanh",): Kernel((-1, 1)),
}

LITERT_REFERENCE = Target(
    round_mode="HALF_AWAY_FROM_ZERO",
    per_tensor_rounding={"round_mode": "HALF_AWAY_FROM_ZERO"},
    signed_activations=True,
    symmetric_past_8_bits=True,
    kernels={**_KERNELS, ("aten.softmax",): Kernel((0, 1), refusal=refuse_long_rows)},
    table=Kernel(),
    arithmetic="litert-reference",
)
LITERT = replace(
    LITERT_REFERENCE,
    per_tensor_rounding={"round_mode": "HALF_TO_EVEN", "reciprocal": True},
    kernels=_KERNELS,
    arithmetic="xnnpack",
)
LITERT_MICRO = replace(
    LITERT_REFERENCE,
    kernels={
        **_KERNELS,
        **kernels(NORMS, Kernel("readers", can_return_floats=True)),
        **kernels(aten("abs rsqrt"), Kernel()),
        **kernels(families.LINEAR_RESIZES, Kernel("tied", refusal=refuse_resize, has_int16=False)),
        ("aten.embedding",): replace(
            _KERNELS["aten.embedding",], can_return_floats=False, has_int16=False
        ),
    },
    arithmetic="litert-micro",
    integer_only=True,
)
