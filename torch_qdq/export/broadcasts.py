"""Makes the broadcasts of constants over an image cheap for a runtime."""

from torch import Tensor

_FEW_CHANNELS = 32


def for_a_row(constant: Tensor, channel_axis: int, width_axis: int, width: int) -> Tensor:
    """Repeats a value for each of a few channels along the width. Any other constant stays.

    Both runtimes have the channels last, and take a call for each run of a broadcast.
    """
    if not 1 < constant.numel() == constant.size(channel_axis) <= _FEW_CHANNELS:
        return constant
    return constant.repeat_interleave(width, width_axis)
