"""Families of ops as `torch.export` gives them, and the kernels that runtimes have in common."""

import torch
from torch import Tensor

from torch_qdq.targets.target import Arguments, Kernel, Pattern, Weight


def aten(names: str, *ranked: str) -> tuple[str, ...]:
    """Each of `ranked` stands for its 1d, 2d and 3d forms."""
    every = [*names.split(), *(f"{name}{rank}d" for name in ranked for rank in (1, 2, 3))]
    return tuple(f"aten.{name}" for name in every)


def kernels(ops: tuple[str, ...], kernel: Kernel) -> dict[Pattern, Kernel]:
    return {(op,): kernel for op in ops}


CONVOLUTIONS = aten("", "conv")
TRANSPOSED_CONVOLUTIONS = aten("", "conv_transpose")
MATMULS = aten("matmul mm bmm")
CONCATENATIONS = aten("cat concat concatenate stack")
AVERAGE_POOLS = aten("", "avg_pool", "adaptive_avg_pool")
LINEAR_RESIZES = aten("upsample_linear1d upsample_bilinear2d")
CLAMPS = aten("relu relu6 hardtanh clamp clip clamp_min clamp_max")
NORMS = aten("layer_norm rms_norm")
RECURRENT = aten("lstm gru rnn_tanh rnn_relu")
DROPOUTS = aten("dropout feature_dropout alpha_dropout feature_alpha_dropout")
# These read only the shape and type of their first argument, or are checks that tracing left.
BLIND = aten(
    "sym_size sym_numel zeros_like ones_like full_like empty_like new_zeros new_ones new_full "
    "new_empty _assert_async _assert_tensor_metadata"
)

# These keep every value.
REARRANGEMENTS = DROPOUTS + aten(
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose t mT "
    "numpy_T swapaxes swapdims movedim moveaxis contiguous clone detach alias to type_as flip roll "
    "pixel_shuffle pixel_unshuffle channel_shuffle"
)
MAX_POOLS = aten("", "max_pool")
COMMUTING_WITH_CLAMPS = REARRANGEMENTS + MAX_POOLS
SELECTIONS = MAX_POOLS + aten(
    "slice select narrow split split_with_sizes chunk unbind index index_select gather expand "
    "expand_as repeat tile amax amin relu",
    "adaptive_max_pool",
    "upsample_nearest",
    "_upsample_nearest_exact",
)

# torch's "pointwise" tag is missing from many of these, and which depends on its version.
ELEMENTWISE = CLAMPS + aten(
    "hardswish hardsigmoid leaky_relu elu selu celu gelu silu mish softplus log_sigmoid threshold "
    "softshrink hardshrink square where prelu"
)


def _changes_dtype(arguments: Arguments) -> str | None:
    wanted = arguments.get("dtype") or getattr(arguments.get("other"), "dtype", None)
    is_change = isinstance(wanted, torch.dtype) and wanted != _input(arguments).dtype
    return "it changes the dtype" if is_change else None


def _drops_in_eval_mode(arguments: Arguments) -> str | None:
    return "it drops values in eval mode too" if arguments["train"] and arguments["p"] else None


def _input(arguments: Arguments) -> Tensor:
    return next(iter(arguments.values()))


def _pads_off_the_grid(arguments: Arguments) -> str | None:
    return "it pads with a value other than zero" if arguments["value"] else None


def _is_not_plain_arithmetic(arguments: Arguments) -> str | None:
    operands = arguments["self"], arguments["other"]
    if not all(isinstance(each, Tensor) and each.is_floating_point() for each in operands):
        return "an operand is not a float tensor"
    return None if arguments.get("alpha", 1) == 1 else "it has an alpha"


def _has_sparse_gradients(arguments: Arguments) -> str | None:
    return "it has sparse gradients" if arguments["sparse"] else None


def irregular_windows(arguments: Arguments) -> str | None:
    if arguments.get("divisor_override"):
        return "it has a divisor_override"
    sizes = zip(_input(arguments).shape[::-1], arguments.get("output_size", [])[::-1], strict=False)
    is_even = all(out == 1 or (type(size) is int and size % out == 0) for size, out in sizes)
    return None if is_even else "its windows differ in size"


COMMON = {
    **kernels(REARRANGEMENTS + SELECTIONS, Kernel("kept")),
    **kernels(DROPOUTS, Kernel("kept", refusal=_drops_in_eval_mode)),
    **kernels(aten("to type_as view"), Kernel("kept", refusal=_changes_dtype)),
    **kernels(aten("pad constant_pad_nd"), Kernel("kept", refusal=_pads_off_the_grid)),
    **kernels(CONVOLUTIONS, Kernel(weight=Weight(), fuses=CLAMPS)),
    **kernels(aten("add sub mul"), Kernel(fuses=CLAMPS, refusal=_is_not_plain_arithmetic)),
    ("aten.embedding",): Kernel(
        weight=Weight(), can_return_floats=True, refusal=_has_sparse_gradients
    ),
    ("aten.softmax",): Kernel((0, 1)),
}
TRANSPOSED_WEIGHT = Weight(channel_axis=1, is_transposed_convolution=True)
