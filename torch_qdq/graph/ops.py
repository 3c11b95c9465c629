"""The places and quantizers that only a graph has."""

from typing import Any

from torch import Tensor

from torch_qdq.graph.program import Program
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.place import Place


class ElementwiseOp(Place):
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
