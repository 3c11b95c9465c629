"""An activation that runs as the lookup table it will be deployed as."""

import torch
from torch import Tensor, nn

from torch_qdq._checks import check_choice
from torch_qdq._compat import is_traced
from torch_qdq.nn.fake_quantize import FakeQuantize
from torch_qdq.nn.gradients import is_recording, with_gradient_of
from torch_qdq.nn.place import Place
from torch_qdq.nn.plain_export import refuse_plain_onnx_export
from torch_qdq.ops.affine import dequantize_affine
from torch_qdq.ops.arguments import check_tensor
from torch_qdq.ops.table import Activation, build_table, check_elementwise, table

_TOSA_FRACTION_BITS = 7


class Table(Place):
    """Quantizes, looks up and dequantizes, with the gradient of `fn`.

    The ranges belong to `input_quantizer` and `output_quantizer`. The table is built from them
    on each call, so it is never out of date.

    Args:
        fn: An elementwise function or module that takes float64. Its parameters, if it has any,
            are trained. One that differs by channel is refused, as one table serves all.
        dtype: int8, or int16 for an interpolated table, whose zero points are 0.
        layout: "litert" or "tosa".
        learn_range: Lets the optimizer widen or narrow both ranges.
        round_mode: How the input is quantized, as for `quantize_affine`.
        reciprocal: Likewise.
    """

    input_quantizer: FakeQuantize
    output_quantizer: FakeQuantize
    _is_fn_checked = False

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
        if isinstance(fn, nn.Module):  # A function's device shows only when it is first used.
            devices = (each.device for each in (*fn.parameters(), *fn.buffers()))
            self._check_fn(next(devices, torch.device("cpu")))

    def entries(self) -> Tensor:
        """The table for deployment, as `make_table` gives it for the two quantizers' grids."""
        refuse_plain_onnx_export()
        grids = (*self.input_quantizer.grid(), *self.output_quantizer.grid())
        parameters = (None if each is None else each.detach().reshape(()) for each in grids)
        try:
            self._check_fn(grids[0].device)
            return build_table(self.fn, *parameters, dtype=self.dtype, layout=self.layout)  # type: ignore[arg-type]
        except ValueError as error:
            raise self.input_quantizer.located(error) from error.__cause__

    def forward(self, input: Tensor) -> Tensor:
        check_tensor("input", input)
        if not self.input_quantizer.enabled:
            self._check_fn(input.device)
            return self.output_quantizer(self.fn(self.input_quantizer(input)))
        return (
            input.copy_(self._simulate(input.clone()))
            if self.works_in_place
            else self._simulate(input)
        )

    @property
    def works_in_place(self) -> bool:
        return getattr(self.fn, "inplace", False)

    def _check_fn(self, device: torch.device) -> None:
        if not (is_traced() or self._is_fn_checked or device.type == "meta"):
            check_elementwise(self.fn, device)
            self._is_fn_checked = True

    def _simulate(self, input: Tensor) -> Tensor:
        output = self._look_up(self.input_quantizer.quantize(input), self.entries(), input.dtype)
        if not is_recording():
            return output
        # Also true of a function that closes over a parameter. Any call of fn may work in place.
        fn_learns = is_recording(self.fn(input.new_zeros(1)))
        if fn_learns or is_recording(input):
            output = with_gradient_of(self.fn(input.clone()), output)
        if self.input_quantizer.log_gain is None:
            return output
        rounded = self.input_quantizer(input.detach())
        values = self.fn(rounded.clone() if fn_learns else rounded)
        if fn_learns:  # This path is for the ranges alone, or fn's parameters would count twice.
            values = with_gradient_of(-self.fn(rounded.detach().clone()), values)
        return with_gradient_of(self.output_quantizer(values), output)

    def _look_up(self, codes: Tensor, entries: Tensor, dtype: torch.dtype) -> Tensor:
        """The real values that `entries` gives for codes of `input_quantizer`."""
        found = table(codes, entries, layout=self.layout)
        scale, zero_point = self.output_quantizer.grid()
        if found.dtype == torch.int32:
            scale = scale / 2**_TOSA_FRACTION_BITS
        return dequantize_affine(found, scale.detach(), zero_point, dtype=dtype)

    def extra_repr(self) -> str:
        name = [] if isinstance(self.fn, nn.Module) else [getattr(self.fn, "__name__", "fn")]
        return ", ".join([*name, str(self.dtype), f"layout={self.layout!r}"])
