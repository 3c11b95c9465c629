"""The weight of a grouped transposed convolution, whose output channels lie on no single axis."""

from typing import Any

from torch import Tensor

from torch_qdq.nn.fake_quantize import FakeQuantize, ScaleAndZero


def by_channel(weight: Tensor, groups: int) -> Tensor:
    """From torch's `[inputs, outputs / groups, ...]` to `[inputs / groups, outputs, ...]`."""
    if groups == 1:
        return weight
    return weight.unflatten(0, (groups, -1)).transpose(0, 1).flatten(1, 2)


def by_group(weight: Tensor, groups: int) -> Tensor:
    """The inverse of `by_channel`."""
    if groups == 1:
        return weight
    return weight.unflatten(1, (groups, -1)).transpose(0, 1).flatten(0, 1)


class TransposedWeightQuantizer(FakeQuantize):
    """Takes and returns the weight in torch's shape, with a range for each output channel."""

    def __init__(self, num_bits: int, *, groups: int, **options: Any) -> None:
        super().__init__(num_bits, **options)
        self.groups = groups

    def forward(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        if grid is None or not self.enabled:
            return super().forward(input)
        return by_group(super().forward(*self._arranged(input, grid)), self.groups)

    def quantize(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        return by_group(super().quantize(*self._arranged(input, grid)), self.groups)

    def step_sizes(self, input: Tensor, grid: ScaleAndZero | None = None) -> Tensor:
        weight, grid = self._arranged(input, grid)
        return by_group(super().step_sizes(weight, grid).expand_as(weight), self.groups)

    def _arranged(self, input: Tensor, grid: ScaleAndZero | None) -> tuple[Tensor, ScaleAndZero]:
        return by_channel(input, self.groups), grid or self.grid(input)

    def _fit(
        self, input: Tensor, gain: Tensor | None, min_scale: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        output, scale, zero_point = super()._fit(by_channel(input, self.groups), gain, min_scale)
        return by_group(output, self.groups), scale, zero_point

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # In format 0.1 the groups shared their ranges.
        gain = state_dict.get(prefix + "log_gain")
        if gain is not None and gain.shape == (self.range_shape[0] // self.groups,):
            state_dict[prefix + "log_gain"] = gain.repeat(self.groups)
        super()._load_from_state_dict(state_dict, prefix, *args)
