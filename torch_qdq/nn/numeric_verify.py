"""`numeric_verify` as a module."""

from torch import Tensor, nn

from torch_qdq._checks import check_type
from torch_qdq.nn.fake_quantize import FakeQuantize
from torch_qdq.ops.arguments import as_data, check_tensor
from torch_qdq.ops.numeric_verify import numeric_verify


class NumericVerify(nn.Module):
    """Returns its input unchanged, and raises if its codes are too far from a reference.

    Args:
        quantizer: Holds the grid, per tensor or per axis. The default is a new 8-bit
            `FakeQuantize`, which `calibrate` sets.
        tolerance: The largest difference allowed, in steps of the scale.
    """

    def __init__(self, quantizer: FakeQuantize | None = None, *, tolerance: float = 5.0) -> None:
        super().__init__()
        self.quantizer = FakeQuantize() if quantizer is None else quantizer
        check_type("quantizer", self.quantizer, FakeQuantize)
        if self.quantizer.block_size is not None or self.quantizer.per_token:
            raise ValueError("quantizer must be per tensor or per axis")
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be 0 or more, but got {tolerance}")
        self.tolerance = float(tolerance)

    def forward(self, input: Tensor, reference: Tensor | None = None) -> Tensor:
        """Floats are quantized first, and are their own reference by default. Codes need one."""
        if self.quantizer.enabled:
            self._verify(input, reference, debug_mode=False)
        else:
            self.quantizer(input if reference is None else reference)  # For calibrate to see.
        return input

    def difference(self, input: Tensor, reference: Tensor | None = None) -> Tensor:
        """The dequantized codes less the reference, unchecked."""
        return self._verify(input, reference, debug_mode=True)

    def _verify(self, input: Tensor, reference: Tensor | None, *, debug_mode: bool) -> Tensor:
        check_tensor("input", input)
        if reference is None and not input.is_floating_point():
            raise ValueError(f"an input of {input.dtype} codes needs a reference")
        reference = input if reference is None else as_data("reference", reference)
        # Not under no_grad: an exported program with such a region and no result does not load.
        input, reference = input.detach(), reference.detach()
        scale, zero_point = self.quantizer.grid(reference)
        grid = scale.detach(), zero_point
        codes = self.quantizer.quantize(input, grid) if input.is_floating_point() else input
        try:
            return numeric_verify(
                codes,
                reference,
                *grid,
                tolerance=self.tolerance,
                debug_mode=debug_mode,
                axis=self.quantizer.axis,
            )
        except (RuntimeError, ValueError) as error:
            raise self.quantizer.located(error) from None

    def extra_repr(self) -> str:
        return f"tolerance={self.tolerance}"
