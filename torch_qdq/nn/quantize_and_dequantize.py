"""`quantize_and_dequantize` as a module."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_qdq._checks import check_choice, check_flags, check_integer
from torch_qdq._groups import finite_range, spread
from torch_qdq.nn.gradients import is_recording, with_gradient_of
from torch_qdq.nn.quantizer import Quantizer, code_range
from torch_qdq.ops.arguments import check_tensor
from torch_qdq.ops.quantize_and_dequantize import quantize_and_dequantize


class QuantizeAndDequantize(Quantizer):
    """Rounds its input to TensorFlow's grid, which has a point at zero and covers a range.

    `num_bits`, `signed_input`, `narrow_range`, `round_mode`, `axis` and `block_size` are the
    op's. `range_shape`, `per_call` and `learn_range` are as for `FakeQuantize`.
    """

    input_min: Tensor
    input_max: Tensor

    def __init__(
        self,
        num_bits: int = 8,
        *,
        signed_input: bool = True,
        narrow_range: bool = False,
        axis: int | None = None,
        block_size: int | None = None,
        range_shape: int | Sequence[int] | None = None,
        per_call: bool = False,
        learn_range: bool = False,
        round_mode: str = "HALF_TO_EVEN",
    ) -> None:
        check_flags(signed_input=signed_input, narrow_range=narrow_range)
        num_bits = check_integer("num_bits", num_bits, 1, 61 if signed_input else 62)
        check_choice("round_mode", round_mode, ["HALF_TO_EVEN", "HALF_UP"])
        super().__init__(
            codes=code_range(num_bits, signed_input, narrow_range),
            symmetric=True,
            axis=axis,
            block_size=block_size,
            range_shape=range_shape,
            per_call=per_call,
            learn_range=learn_range,
        )
        self.num_bits = num_bits
        self.signed_input = signed_input
        self.narrow_range = narrow_range
        self.round_mode = round_mode
        if not per_call:
            self.register_buffer("input_min", self._new_range())
            self.register_buffer("input_max", self._new_range())

    def forward(self, input: Tensor) -> Tensor:
        if not self.enabled:
            return input
        check_tensor("input", input)
        op_observes = self.per_call and self.log_gain is None
        bounds = () if op_observes else [bound.detach() for bound in self.bounds(input)]
        try:
            output = quantize_and_dequantize(
                input,
                *bounds,
                signed_input=self.signed_input,
                num_bits=self.num_bits,
                round_mode=self.round_mode,
                narrow_range=self.narrow_range,
                axis=self.axis,
                block_size=self.block_size,
            )
        except ValueError as error:
            raise self.located(error) from None
        if self.log_gain is None or not is_recording(self.log_gain):
            return output
        # The op's bounds have no gradient, so this adds that of learned step size quantization.
        low, high, gain = (self._spread(each, input) for each in (*bounds, self._gain()))
        x = input.detach().to(torch.promote_types(input.dtype, torch.float32))  # For the sum.
        slope = output.detach().to(x.dtype) - torch.where((low <= x) & (x <= high), x, 0)
        return with_gradient_of(gain.log() * slope.nan_to_num(0, 0, 0), output)

    def bounds(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """The range in use for this input."""
        self._check_ready()
        if self.per_call:
            low, high = finite_range(input, self.axis, self.block_size)
        else:
            low, high = self.input_min, self.input_max
            if not self._can_read_state():
                # The range may have been reset unseen, and the op would take 0..0 as a valid one.
                low = torch.where(self.calibrated, low, torch.nan)
        return self._with_gain(low), self._with_gain(high)

    def step_sizes(self, input: Tensor) -> Tensor:
        return self._spread(self.fit_grid(*self.bounds(input))[0], input)

    def _spread(self, parameter: Tensor, input: Tensor) -> Tensor:
        return spread(parameter, input, self.axis, self.block_size)

    def _store_range(self, low: Tensor, high: Tensor) -> None:
        self.input_min.copy_(low)
        self.input_max.copy_(high)
