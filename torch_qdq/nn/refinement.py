"""What `refine` has found for one quantizer. The model's own parameters stay as they were."""

from torch import Tensor, nn

FIELDS = (
    "input_factors",
    "float_input_factors",
    "weight_factors",
    "bias_factors",
    "offsets",
    "bias_shift",
)


class Refinement(nn.Module):
    """Each buffer may be None, and is never written to: a change makes a new refinement.

    The factors of neighbouring quantizers cancel, so they apply even while those are switched off.

    Attributes:
        input_factors: Multiply an activation's channels, before it is quantized.
        float_input_factors: The same for a layer that has only this, its weight's, quantizer.
        weight_factors: Multiply the weight, to which they broadcast.
        bias_factors: Multiply the bias.
        offsets: For each weight, how many codes to go from the nearest one.
        bias_shift: Makes up for the mean error of the quantized weight.
    """

    input_factors: Tensor | None
    float_input_factors: Tensor | None
    weight_factors: Tensor | None
    bias_factors: Tensor | None
    offsets: Tensor | None
    bias_shift: Tensor | None

    def __init__(self, **tensors: Tensor | None) -> None:
        super().__init__()
        for name in FIELDS:
            self.register_buffer(name, tensors.get(name))

    def applied_to(
        self, weight: Tensor, bias: Tensor | None, *, is_quantized: bool
    ) -> tuple[Tensor, Tensor | None]:
        if bias is not None:
            bias = times(bias, self.bias_factors)
            if is_quantized and self.bias_shift is not None:
                bias = (bias + self.bias_shift).to(bias.dtype)
        return times(weight, self.weight_factors), bias

    def extra_repr(self) -> str:
        return ", ".join(name for name, _ in self.named_buffers())


def times(tensor: Tensor, factors: Tensor | None) -> Tensor:
    return tensor if factors is None else (tensor * factors).to(tensor.dtype)
