"""ONNX Runtime's CPU kernels."""

from torch_qdq.targets import families
from torch_qdq.targets.families import CLAMPS, aten, kernels
from torch_qdq.targets.target import Arguments, Kernel, Target, Weight


def _refuse_pool(arguments: Arguments) -> str | None:
    if arguments.get("ceil_mode") and arguments["count_include_pad"]:
        return "the integer kernel divides by another count with ceil_mode and count_include_pad"
    return families.irregular_windows(arguments)


_KERNELS = {
    **families.COMMON,
    ("aten.linear",): Kernel(weight=Weight(), fuses=CLAMPS, can_return_floats=True),
    **kernels(families.MATMULS, Kernel(fuses=CLAMPS, can_return_floats=True)),
    # The runtime computes these in float, but their weights are stored as codes.
    **kernels(
        families.TRANSPOSED_CONVOLUTIONS,
        Kernel(weight=families.TRANSPOSED_WEIGHT, fuses=CLAMPS, can_return_floats=True),
    ),
    **kernels(families.AVERAGE_POOLS, Kernel(fuses=CLAMPS, refusal=_refuse_pool)),
    **kernels(families.CONCATENATIONS + aten("mean sigmoid leaky_relu"), Kernel(fuses=CLAMPS)),
}

ONNXRUNTIME = Target(
    round_mode="HALF_TO_EVEN",
    per_tensor_rounding={"round_mode": "HALF_TO_EVEN"},
    signed_activations=False,
    symmetric_past_8_bits=False,
    kernels=_KERNELS,
    table=Kernel(),
    arithmetic="onnxruntime",
    asymmetric_weights=True,
)
