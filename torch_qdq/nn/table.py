"""An activation that runs as the lookup table it will be deployed as."""

import torch
from torch import Tensor, nn

from torch_qdq._checks import check_choice
from torch_qdq.nn.fake_quantize import FakeQuantize
from torch_qdq.nn.plain_export import refuse_plain_onnx_export
from torch_qdq.nn.quantizer import with_gradient_of
from torch_qdq.ops.affine import dequantize_affine
from torch_qdq.ops.arguments import check_tensor
from torch_qdq.ops.table import Activation, build_table, table

_TOSA_FRACTION_BITS = 7


class Table(nn.Module):
    """Quantizes, looks up and dequantizes, with the gradient of `fn`.

    The ranges belong to `input_quantizer` and `output_quantizer`. The table is built from them
    on each call, so it is never out of date.

    Args:
        fn: An elementwise function or module that takes float64.
        dtype: int8, or int16 for an interpolated table, whose zero points are 0.
        layout: "litert" or "tosa".
        learn_range: Lets the optimizer widen or narrow both ranges.
        round_mode: How the input is quantized, as for `quantize_affine`.
        reciprocal: Likewise.
    """

    def __init__(
        self,
        fn: Activation,
        dtype: torch.dtype = torch.int8,
        *,
        layout: str = "litert",
        learn_range: bool = False,
        round_mode: str = "HALF_TO_EVEN",
        reciprocal: bool = False,
    ) -> None:
        super().__init__()
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"fn must be a function or a module, but got {fn!r}")
        if dtype not in (torch.int8, torch.int16):
            raise TypeError(f"dtype must be int8 or int16, but got {dtype}")
        check_choice("layout", layout, ["litert", "tosa"])
        self.fn = fn
        self.dtype = dtype
        self.layout = layout
        self.input_quantizer, self.output_quantizer = (
            FakeQuantize(
                torch.iinfo(dtype).bits,
                symmetric=dtype == torch.int16,
                learn_range=learn_range,
                round_mode=round_mode,
                reciprocal=reciprocal,
            )
            for _ in range(2)
        )

    def entries(self) -> Tensor:
        """The table for deployment, as `make_table` gives it for the two quantizers' grids."""
        refuse_plain_onnx_export()
        grids = (*self.input_quantizer.grid(), *self.output_quantizer.grid())
        parameters = (None if each is None else each.detach().reshape(()) for each in grids)
        return build_table(self.fn, *parameters, dtype=self.dtype, layout=self.layout)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        if not self.input_quantizer.enabled:
            return self._between_quantizers(input)
        check_tensor("input", input)
        return (
            input.copy_(self._simulate(input.clone()))
            if self.works_in_place
            else self._simulate(input)
        )

    @property
    def works_in_place(self) -> bool:
        return getattr(self.fn, "inplace", False)

    def _simulate(self, input: Tensor) -> Tensor:
        output = self._look_up(self.input_quantizer.quantize(input), self.entries(), input.dtype)
        if not torch.is_grad_enabled():
            return output
        if input.requires_grad:
            output = with_gradient_of(self.fn(input.clone()), output)  # fn may work in place.
        if self.input_quantizer.log_gain is not None:
            output = with_gradient_of(self._between_quantizers(input.detach()), output)
        return output

    def _look_up(self, codes: Tensor, entries: Tensor, dtype: torch.dtype) -> Tensor:
        """The real values that `entries` gives for codes of `input_quantizer`."""
        found = table(codes, entries, layout=self.layout)
        scale, zero_point = self.output_quantizer.grid()
        if found.dtype == torch.int32:
            scale = scale / 2**_TOSA_FRACTION_BITS
        return dequantize_affine(found, scale.detach(), zero_point, dtype=dtype)

    def _between_quantizers(self, input: Tensor) -> Tensor:
        return self.output_quantizer(self.fn(self.input_quantizer(input)))

    def extra_repr(self) -> str:
        name = [] if isinstance(self.fn, nn.Module) else [getattr(self.fn, "__name__", "fn")]
        return ", ".join([*name, str(self.dtype), f"layout={self.layout!r}"])
