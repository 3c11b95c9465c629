"""What the quantizers share whose values are a scale times an entry of a table."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._groups import spread
from torch_qdq.nn.fake_quantize import ScaleAndZero
from torch_qdq.nn.quantized_tensor import QuantizedTensor
from torch_qdq.nn.quantizer import Quantizer

# So that offsets of int8 reach eight of the widest gaps, and still tell the narrow ones apart.
_OFFSETS_PER_GAP = 16


class NonUniformQuantizer(Quantizer):
    """The base of the quantizers to small floats and to codebooks.

    Attributes:
        entries: The value of each code, for a scale of 1.
    """

    format: str

    def __init__(self, format: str, num_bits: int, **options: Any) -> None:
        super().__init__(symmetric=True, **options)
        self.format, self.num_bits = format, num_bits

    @property
    def entries(self) -> tuple[float, ...]:
        raise NotImplementedError

    @property
    def widest_gap(self) -> float:
        """Between two neighbouring entries."""
        raise NotImplementedError

    @property
    def offset_step(self) -> float:
        return self.widest_gap / _OFFSETS_PER_GAP

    def grid(self, input: Tensor | None = None) -> ScaleAndZero:
        """The scale of each group, and None for a zero point."""
        raise NotImplementedError

    def nearest(self, ratios: Tensor) -> Tensor:
        """The entry for each quotient of a value and its scale."""
        raise NotImplementedError

    def stored(
        self, input: Tensor, grid: ScaleAndZero | None = None, tensor_scale: Tensor | None = None
    ) -> QuantizedTensor:
        """The codes and scales behind the result of `forward`. `tensor_scale` goes with `grid`."""
        input, grouping = input.detach().float(), self.grouping(input)
        scale = (grid or self.grid(input))[0].detach()
        # The quotient is within a rounding of the entry that `forward` has chosen.
        chosen = self.nearest(self.forward(input, grid) / spread(scale, input, **grouping))
        codes, codebook = self._codes_of(chosen)
        return QuantizedTensor(
            codes,
            scale,
            codes.new_zeros(scale.shape),
            num_bits=self.num_bits,
            symmetric=True,
            codebook=codebook,
            tensor_scale=tensor_scale if grid else self.tensor_scale(input),
            **grouping,
        )

    def _codes_of(self, chosen: Tensor) -> tuple[Tensor, Tensor | None]:
        """With the table that they index, unless their dtype says what they mean."""
        codebook = torch.tensor(self.entries, dtype=torch.float32, device=chosen.device)
        ordered, codes = codebook.sort(stable=True)
        places = torch.searchsorted(ordered, chosen.nan_to_num(0).contiguous(), out_int32=True)
        return codes.byte()[places.clamp_(max=len(codes) - 1)], codebook

    def _describe_codes(self) -> str:
        return self.format
