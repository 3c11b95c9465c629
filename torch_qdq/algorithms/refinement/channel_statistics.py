"""What a grid would do to each channel of a tensor, on data that is like the batches."""

import torch
from torch import Tensor

_LOUDEST = 5  # Samples that show how long a tail is.


def by_sample(tensor: Tensor, axis: int | None) -> Tensor:
    """As `[samples, channels, positions]`, in float32 and with zeros for what is not finite."""
    tensor = tensor.float().nan_to_num(0, 0, 0)
    if axis is None or tensor.dim() <= -axis:
        return tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, 1, -1)
    return tensor.movedim(axis, 1).unsqueeze(-1).flatten(2)


class ChannelStatistics:
    """Damages are summed over the samples. Sides are listed as under zero and then over it.

    Attributes:
        felt: The sum of each channel's squared gradients.
        loudest: For each side, the peaks of the loudest samples in each channel.
    """

    def __init__(self, like: Tensor) -> None:
        self.felt, self.count = like.new_zeros(like.size(1)), 0
        self.loudest = like.new_empty(2, 0, like.size(1))

    def add(self, values: Tensor, gradient: Tensor) -> None:
        """Both are from `by_sample`."""
        self.felt += (gradient * values.sign()).square_().sum((0, 2))  # Zero is on every grid.
        self.count += values.size(0) * values.size(2)
        peaks = torch.stack([-values.amin(2), values.amax(2)]).clamp(min=0)
        peaks = torch.cat([self.loudest, peaks], 1)
        self.loudest = peaks.topk(min(_LOUDEST, peaks.size(1)), 1).values

    @property
    def reach(self) -> Tensor:
        return self.loudest[:, 0]

    def rounding(self, ends: Tensor, steps: int, scales: Tensor | float = 1) -> Tensor:
        """For each pair of `ends`, which has some for each side. `scales` divide the channels."""
        return self.rounding_by((ends[0][:, None] + ends[1]) / steps, scales)

    def rounding_by(self, step: Tensor, scales: Tensor | float = 1) -> Tensor:
        """On a grid whose codes are `step` apart."""
        return (self.felt * scales**2).sum() * step**2 / 12

    def unseen_clipping(self, ends: Tensor, scales: Tensor | float = 1) -> Tensor:
        """Of as many other samples, one goes past each peak, in an exponential tail."""
        lengths = (self.loudest[:, :-1] - self.loudest[:, -1:]).mean(1, keepdim=True).nan_to_num(0)
        room = ends[..., None] * scales - self.reach[:, None]
        chances = (-room.clamp(min=0) / lengths).exp().nan_to_num(0)
        return (chances * 2 * lengths * (lengths - room.clamp(max=0))) @ self.felt / self.count
