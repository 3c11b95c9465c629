"""The ops of a graph that run on codes. Each is a child of the module whose `forward` ran it."""

from typing import Any

from torch import Tensor, nn

from torch_qdq.graph.program import Program
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.parameters import simulated
from torch_qdq.nn.small_floats import AnyFakeQuantize


class QuantizedOp(nn.Module):
    """Has the quantizers of what an op reads and writes. The graph calls them.

    A tensor's quantizer is a child of one op, and a plain attribute of the others that use it,
    so that a state dict has it once.

    Attributes:
        stands_for_parent: Whether it goes by its parent's name, as a layer's only op does.
    """

    input_quantizer: AnyFakeQuantize | None
    weight_quantizer: AnyFakeQuantize | None
    output_quantizer: AnyFakeQuantize | None

    def __init__(self, *, stands_for_parent: bool) -> None:
        super().__init__()
        self.stands_for_parent = stands_for_parent
        self.tensors: list[str] = []
        self.input_quantizer = self.weight_quantizer = self.output_quantizer = None

    def add_quantizer(self, tensor: str, quantizer: AnyFakeQuantize, *, is_owner: bool) -> None:
        self.tensors.append(tensor)
        if is_owner:
            setattr(self, f"{tensor}_quantizer", quantizer)
        else:
            vars(self)[f"{tensor}_quantizer"] = quantizer

    def quantizers(self) -> dict[str, AnyFakeQuantize]:
        """By tensor: "input", "input2" and so on, "weight" and "output"."""
        return {tensor: getattr(self, f"{tensor}_quantizer") for tensor in self.tensors}


class WeightedOp(QuantizedOp):
    """Called with the float weight and bias, which the graph may have computed."""

    is_convolution = False

    def forward(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return simulated(weight, bias, self.weight_quantizer, self.input_quantizer)


class ElementwiseOp(QuantizedOp):
    """A function of one element. Between two grids, that is a lookup table."""

    function: Program

    def forward(self, input: Tensor, *constants: Any) -> Tensor:
        return self.function.run(self, input, *constants)


class FixedGrid(FakeQuantize):
    """A grid that the runtime prescribes, which calibration therefore leaves as it is."""

    def __init__(self, like: FakeQuantize, low: float, high: float) -> None:
        super().__init__(
            like.num_bits,
            signed=like.quant_min < 0,
            symmetric=like.symmetric,
            round_mode=like.round_mode,
            reciprocal=like.reciprocal,
        )
        width = 2 * max(-low, high) if self.symmetric else high - low
        scale = width / 2**self.num_bits
        self.prescribed = scale, 0 if self.symmetric else self.quant_min - round(low / scale)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.scale.fill_(self.prescribed[0])
        self.zero_point.fill_(self.prescribed[1])
        self._mark_calibrated()

    def _store_range(self, low: Tensor, high: Tensor) -> None:
        pass
