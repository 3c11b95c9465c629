"""The places and quantizers that only a graph has."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_qdq.graph import gates
from torch_qdq.graph.program import Program
from torch_qdq.nn import FakeQuantize
from torch_qdq.nn.gradients import is_recording, with_gradient_of
from torch_qdq.nn.place import Place


class ElementwiseOp(Place):
    """A function of one element. Between two grids, that is a lookup table.

    Attributes:
        form: Its name, if runtimes can make it of their integer ops.
        source: A layer whose factors both its input and its output have.
        rounds_its_gate: Whether it simulates the integer ops of its gate, if it has one.
    """

    function: Program
    form: str | None = None
    source: Place | None = None
    rounds_its_gate = False

    def factors(self) -> Tensor | None:
        """What the input of its gate is to be multiplied by."""
        source = self.source
        if source is None or source.refinement is None or source.activation_axis is None:
            return None
        if "row_factors" not in source.refinement.parts():
            return None
        ones = [1] * (-1 - source.activation_axis)
        return source.refinement.row_factors.reciprocal().view(-1, *ones)

    def forward(self, input: Tensor, *constants: Any) -> Tensor:
        if not self.rounds_its_gate:
            return self.exact(input, *constants)
        ends: Any = self.quantizers().values()
        bits, factors = 16 if max(each.num_bits for each in ends) > 8 else 8, self.factors()
        if not (all(each.enabled for each in ends) and gates.is_gated(self.form, factors, bits)):
            return self.exact(input, *constants)
        with torch.no_grad():
            rounded = gates.simulated(str(self.form), factors, bits, input)
        if not is_recording():
            return rounded
        return with_gradient_of(self.exact(input, *constants), rounded)

    def exact(self, input: Tensor, *constants: Any) -> Tensor:
        if (factors := self.factors()) is None:
            return self.function.run(self, input, *constants)
        # Not f(x * factors) / factors. OpenVINO can fold such a division wrongly.
        gate = torch.sigmoid if self.form == "silu" else functional.hardsigmoid
        return (input * gate(input * factors)).to(input.dtype)


class FixedGrid(FakeQuantize):
    """A grid that the runtime prescribes, which calibration therefore leaves as it is."""

    def __init__(self, like: FakeQuantize, low: float, high: float) -> None:
        super().__init__(**like_quantizer(like))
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


class MaskedGrid(FakeQuantize):
    """That of a mask and of the scores that it is added to, in which minus infinity is an end.

    It is so wide that any score then lies `margin` under all that calibration has seen.
    """

    def __init__(self, like: FakeQuantize, margin: float) -> None:
        super().__init__(**like_quantizer(like))
        self.margin = margin

    def _store_range(self, low: Tensor, high: Tensor) -> None:
        end = high.clamp(min=0) - low.clamp(max=0) + self.margin
        super()._store_range(-end, end)


class JoinedGrid(FakeQuantize):
    """That of a tensor with parts. It lets floats pass if `calibrate` finds them too unlike.

    Attributes:
        parts: A concatenation's quantizers. This is one of them if the target ties their grids.
        may_hold_scores: Whether it follows the model's last layers, where any slice is a part.
    """

    apart: Tensor
    may_hold_scores = False
    is_apart = False  # What the buffer last said.

    def __init__(self, like: FakeQuantize) -> None:
        super().__init__(learn_range=like.log_gain is not None, **like_quantizer(like))
        self.register_buffer("apart", torch.tensor(False))
        self.parts: list[FakeQuantize] = []

    @property
    def enabled(self) -> bool:
        if self._can_read_state():
            self.is_apart = bool(self.apart)
        return self._is_enabled and not self.is_apart

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._is_enabled: bool = value or self.is_apart

    def keep_apart(self, is_apart: bool) -> None:
        self.apart.fill_(is_apart)
        self.is_apart = is_apart

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}scale" in state_dict:
            flag = torch.tensor(self.is_apart, device=state_dict[f"{prefix}scale"].device)
            state_dict.setdefault(f"{prefix}apart", flag)  # Format 0.2 lacks it.
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.is_apart = not self.apart.is_meta and bool(self.apart)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", parts kept apart" * self.is_apart


def is_apart(quantizer: object) -> bool:
    return isinstance(quantizer, JoinedGrid) and not quantizer.enabled and quantizer.is_apart


def like_quantizer(like: FakeQuantize) -> dict[str, Any]:
    """The options of a static one with the same codes."""
    names = "num_bits", "symmetric", "round_mode", "reciprocal"
    return {"signed": like.quant_min < 0} | {name: getattr(like, name) for name in names}
