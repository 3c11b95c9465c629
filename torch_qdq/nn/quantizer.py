"""What the quantizer modules share: where a range comes from, and how it is stored."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from torch_qdq._checks import check_flags, check_integer
from torch_qdq._compat import assert_on_device, is_func_transform_active, is_traced, state_metadata
from torch_qdq._float64 import back_to, in_float64
from torch_qdq._groups import divided
from torch_qdq.nn.gradients import with_gradient_of
from torch_qdq.ops.affine.dynamic import LEAST_SCALE
from torch_qdq.ops.arguments import Reals, as_reals
from torch_qdq.ops.small_floats.scales import power_of_two_below

if TYPE_CHECKING:
    from typing_extensions import Self

# Adam moves a parameter by about its learning rate each step. With base e, a range would barely
# change in a short training at the weights' rate. These are ints, because
# torch.compile(dynamic=True) makes a symbol of a global float.
_LOG2_GAIN_BASE = 6
_MOST_LOG_GAIN = 3  # So that no training can take a scale to zero or infinity.

E = TypeVar("E", bound=Exception)
_NO_RANGE = (
    "{} has no range yet. Call torch_qdq.calibrate(model, batches) with batches that reach it, "
    "and with train_mode=True if it runs only in training. Or load a calibrated state dict, or "
    "leave its layer in float with the overrides of prepare."
)


class Quantizer(nn.Module):
    """The base of the modules that round a tensor.

    A range is stored by `calibrate` or `set_range`, or with `per_call` is that of each input.
    `learn_range` multiplies either by `64 ** log_gain`, which no step can make negative.

    Attributes:
        enabled: If False, the input passes unchanged.
        label: What errors call this quantizer.
        channel_reach: How far `calibrate` saw each channel go under and over zero. `refine` needs
            it to scale the tensor. It is empty for a range that was set, and None for one
            that was loaded.
        scale_dtype: The float type that each scale is rounded to, if any.
        follows_dtype: Whether a cast of the model changes `scale_dtype` too.
    """

    calibrated: Tensor
    codes: Tensor
    log_gain: nn.Parameter | None
    per_token = False
    channel_reach: Tensor | None = None
    scale_dtype: torch.dtype | None = None
    follows_dtype = has_signed_scales = False

    def __init__(
        self,
        *,
        codes: tuple[float, float],
        symmetric: bool,
        axis: int | None,
        block_size: int | None,
        range_shape: int | Sequence[int] | None,
        per_call: bool,
        learn_range: bool,
        per_token: bool = False,
        scale_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if scale_dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise TypeError(f"scale_dtype must be a float dtype or None, but got {scale_dtype!r}")
        check_flags(
            symmetric=symmetric, per_call=per_call, per_token=per_token, learn_range=learn_range
        )
        if per_token:
            if (axis, block_size, range_shape) != (None, None, None):
                raise ValueError("per_token=True takes no axis, block_size or range_shape")
            axis, per_call = -1, True
        if axis is not None:
            axis = check_integer("axis", axis, -64, 63)
        if block_size is not None:
            block_size = check_integer("block_size", block_size, 1)
            if axis is None or not per_call:
                raise ValueError("block_size needs an axis and per_call=True")
        if range_shape is None and axis is not None and not per_call:
            raise ValueError("with an axis, range_shape must give the number of channels")
        sizes = range_shape if isinstance(range_shape, Sequence) else [range_shape]
        # Not 0-d, which FSDP cannot shard.
        self.range_shape = tuple(
            check_integer("range_shape", 1 if size is None else size, 0) for size in sizes
        )
        if block_size is None and len(self.range_shape) != 1:
            raise ValueError(f"without blocks, range_shape must be 1-d, but got {range_shape}")
        if axis is None and self.range_shape != (1,):
            raise ValueError(f"range_shape {range_shape} needs an axis")

        self.quant_min, self.quant_max = codes
        self.symmetric = symmetric
        self.axis = axis
        self.block_size = block_size
        self.per_call = per_call
        self.per_token = per_token
        self.scale_dtype = scale_dtype
        self.enabled = True
        self.label = self._default_label()
        # What the `calibrated` buffer last said, for when it cannot be read, or only by waiting.
        self._known_ready = per_call
        if not per_call:
            self.register_buffer("calibrated", torch.tensor(False))
            self.register_buffer("codes", torch.tensor(codes))  # That the stored range is for.
        gain = nn.Parameter(self._new_range()) if learn_range else None
        self.register_parameter("log_gain", gain)

    @property
    def is_ready(self) -> bool:
        """Whether it has a range. DDP and AveragedModel set the buffer without telling us."""
        can_read = not self.per_call and self._can_read_state()
        if can_read and bool(self.calibrated) != self._known_ready:
            self._known_ready = not self._known_ready
        return self._known_ready

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Forgets the range."""
        for tensor in *self.parameters(), *self.buffers():
            tensor.zero_()
        self._known_ready, self.channel_reach = self.per_call, None
        if not self.per_call:
            self.codes.copy_(torch.tensor([self.quant_min, self.quant_max], device="cpu"))

    @torch.no_grad()
    def set_range(self, low: Reals, high: Reals) -> "Self":
        """Stores a range in place of calibrating, and forgets what was learned. Returns self."""
        lows, highs = (self._checked(*bound).float() for bound in [("low", low), ("high", high)])
        if not (lows.isfinite() & highs.isfinite() & (lows <= highs)).all():
            raise ValueError(f"low and high must be finite and in order, but got {low} and {high}")
        self._store_range(lows, highs)
        self._mark_calibrated()
        return self

    def freeze(self) -> "Self":
        """Stops learning the range, also in an optimizer that has it already. Returns self.

        `requires_grad_(True)` resumes it.
        """
        self.requires_grad_(False).zero_grad(set_to_none=True)
        return self

    def fit_grid(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scale and zero point of the finest grid that covers `low <= 0 <= high`."""
        if self.symmetric:
            scale = divided(high, max(self.quant_max, 1))
            if self.quant_min < 0:
                scale = torch.maximum(scale, divided(low, self.quant_min))
            return scale.clamp(min=LEAST_SCALE), None
        # Halved, because the whole width may overflow.
        scale = divided(high / 2 - low / 2, (self.quant_max - self.quant_min) / 2)
        scale = scale.clamp(min=LEAST_SCALE)
        return scale, (self.quant_min - (low / scale).round()).int()

    @property
    def rounds_scales(self) -> bool:
        return self.scale_dtype in (torch.float16, torch.bfloat16)

    @property
    def offset_step(self) -> float:
        """How far an offset of 1, which `refine` may give a weight, moves it. In scales."""
        return 1.0

    def storable(self, scale: Tensor, tensor_scale: Tensor | None = None) -> Tensor:
        """The nearest scales that the format holds, in float32. The gradient passes through."""
        if self.scale_dtype is None or not self.rounds_scales:
            return scale
        limits = torch.finfo(self.scale_dtype)
        least = (
            -limits.max if self.has_signed_scales else max(limits.tiny * limits.eps, LEAST_SCALE)
        )
        rounded = rounded_to(scale.detach().clamp(least, limits.max), self.scale_dtype)
        return with_gradient_of(scale, rounded)

    def tensor_scale(self, input: Tensor) -> Tensor | None:
        """NVFP4's second scale, and None for any other format."""
        return None

    def grouping(self, input: Tensor) -> dict[str, Any]:
        """The ops' `axis` and `block_size` for this input."""
        if self.per_token:
            width = input.size(-1)
            # A graph whose width may vary gets a block that holds any token.
            is_fixed = type(width) is int and not torch.compiler.is_dynamo_compiling()
            return {"axis": -1, "block_size": max(width, 1) if is_fixed else 2**40}
        return {"axis": self.axis, "block_size": self.block_size}

    def step_sizes(self, input: Tensor) -> Tensor:
        """The distance between neighbouring codes, in a shape that broadcasts to `input`."""
        raise NotImplementedError

    def _store_range(self, low: Tensor, high: Tensor) -> None:
        raise NotImplementedError

    def _new_range(self) -> Tensor:
        return torch.zeros(self.range_shape, dtype=torch.float32)

    def _checked(self, name: str, value: Reals) -> Tensor:
        if self.per_call:
            raise ValueError(f"{self.label} has per_call=True, so it stores no range")
        values = as_reals(name, value).detach()
        if values.is_floating_point():
            values = values.float()  # Numbers are float64, which the device may lack.
        values = values.to(self.calibrated.device)
        if values.numel() != 1 and values.shape != self.range_shape:
            raise ValueError(
                f"{name} must be one value or have the shape {list(self.range_shape)}, "
                f"but got {list(values.shape)}"
            )
        return values.reshape(-1).expand(self.range_shape)

    def _mark_calibrated(self) -> None:
        if self.log_gain is not None:
            self.log_gain.zero_()
        self.calibrated.fill_(True)
        self._known_ready, self.channel_reach = True, torch.empty(0, device="cpu")

    def _can_read_state(self) -> bool:
        if is_traced():
            return False
        flag = self.calibrated
        is_real = type(flag) is Tensor and not flag.is_meta
        return is_real and (flag.is_cpu or not self._known_ready)

    def _check_ready(self) -> None:
        if self.is_ready:
            return
        if not is_traced():
            raise RuntimeError(_NO_RANGE.format(self.label))
        # The graph asks the buffer when it runs. Inductor puts the message in a C++ string as is.
        if torch.compiler.is_dynamo_compiling() or not is_func_transform_active():
            label = re.sub(r"[^\w .'-]", "?", self.label)
            assert_on_device(self.calibrated, _NO_RANGE.format(label))

    def _default_label(self) -> str:
        return f"This {type(self).__name__}"

    def take_name(self, name: str) -> None:
        """For one that was placed by hand. A module cannot tell what its model calls it."""
        if name and (self.label == self._default_label() or self.label.startswith("Layer ")):
            self.label = f"Layer {name!r}"

    def located(self, error: E) -> E:
        """As for a range that training has made NaN, of which the op cannot say whose it is."""
        if self.label != self._default_label():
            error.args = (f"{error} (in {self.label[:1].lower()}{self.label[1:]})",)
        return error

    def _gain(self) -> Tensor:
        assert self.log_gain is not None
        # In float32, the last bit would depend on the device and on the compiler.
        log_gain = in_float64(self.log_gain)
        fixed = log_gain.detach()
        # Past its limit it keeps the gradient that it has there, so that it can come back.
        bounded = fixed.clamp(-_MOST_LOG_GAIN, _MOST_LOG_GAIN) + (log_gain - fixed)
        return back_to(self.log_gain.device, torch.float32, (bounded * _LOG2_GAIN_BASE).exp2())

    def _with_gain(self, value: Tensor) -> Tensor:
        return value if self.log_gain is None else value * self._gain()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = any(each.is_meta for each in (*self.parameters(), *self.buffers()))
        super()._apply(keeping_dtype(fn), recurse)
        if self.follows_dtype:
            self.scale_dtype = fn(torch.empty(0, dtype=self.scale_dtype, device="cpu")).dtype
        if was_meta:  # to_empty leaves garbage, which a float checkpoint would not replace.
            self.reset_parameters()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        metadata = state_metadata(state, kwargs.get("prefix", ""))
        metadata.update(axis=self.axis, block_size=self.block_size)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        metadata, *_, errors = args
        stored = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        if not stored:  # A float model's checkpoint has nothing for us, which is no error.
            return
        if difference := self._other_kind_of_grid(stored, metadata):
            errors.append(
                f"{prefix}{difference} in the model. Prepare it with the same target and specs, "
                "or leave out the quantizers' entries."
            )
            return
        if problem := _bad_range(stored):
            errors.append(prefix + problem)
            return
        self.channel_reach = None
        super()._load_from_state_dict(state_dict, prefix, *args)
        if not self.per_call and not self.calibrated.is_meta:
            self._known_ready = bool(self.calibrated)

    def _other_kind_of_grid(self, stored: dict[str, Any], metadata: dict[str, Any]) -> str | None:
        """Says how a state differs from ours, if it would load and then mean something else."""
        if math.prod(self.range_shape) > 1 and "axis" in metadata and self.state_dict():
            theirs, ours = (metadata["axis"], metadata["block_size"]), (self.axis, self.block_size)
            # Axes that count from different ends may be the same one.
            is_comparable = ((theirs[0] or 0) < 0) == ((ours[0] or 0) < 0)
            if theirs[1] != ours[1] or (is_comparable and theirs[0] != ours[0]):
                return f"axis and block_size are {theirs} in the state dict, but {ours}"
        if self.per_call:
            return None
        values = {name: each for name, each in stored.items() if not each.is_meta}
        codes = [self.quant_min, self.quant_max]
        if "codes" in values and values["codes"].tolist() != codes:
            return f"codes is {values['codes'].tolist()} in the state dict, but {codes}"
        if foreign := stored.keys() - {"log_gain", *dict(self.named_buffers())}:
            return f"{min(foreign)} is in the state dict, but there is a {type(self).__name__}"
        if self.symmetric and "zero_point" in values and values["zero_point"].any():
            return "zero_point is not 0 in the state dict, but the grid is symmetric"
        return None

    def _describe_codes(self) -> str:
        return f"codes={self.quant_min}..{self.quant_max}"

    def extra_repr(self) -> str:
        options = {"axis": self.axis, "block_size": self.block_size}
        return ", ".join(
            [
                self._describe_codes(),
                *(f"{name}={value}" for name, value in options.items() if value is not None),
                "per call" if self.per_call else "calibrated" if self.is_ready else "uncalibrated",
                *(["learned"] if self.log_gain is not None else []),
            ]
        )


def _bad_range(stored: dict[str, Any]) -> str | None:
    """A scale is 0 until it is calibrated."""
    values = {
        k: v for k, v in stored.items() if type(v) in (Tensor, nn.Parameter) and not v.is_meta
    }
    for name in values.keys() & {"scale", "input_min", "input_max", "log_gain"}:
        if not values[name].isfinite().all():
            return f"{name} is not finite"
    if (scale := values.get("scale")) is not None:
        is_set = "calibrated" in values and values["calibrated"].all()
        if (scale <= 0 if is_set else scale < 0).any():
            return "scale is not positive"
    codes, zero_point = values.get("codes"), values.get("zero_point")
    if (
        codes is not None
        and zero_point is not None
        and (zero_point != zero_point.clamp(*codes.tolist())).any()
    ):
        return "zero_point is none of the codes"
    return None


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """From float32 to the nearest values of a narrower type, which they must not overflow."""
    if not torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export():
        return values.to(dtype).float()
    # Inductor would leave out a cast there and back.
    limits = torch.finfo(dtype)
    step = power_of_two_below(values).clamp(min=limits.tiny) * limits.eps
    return (values / step).round() * step


def keeping_dtype(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`: follows a change of device, and not one of dtype."""

    def apply(tensor: Tensor) -> Tensor:
        applied = fn(tensor)
        return applied if applied.dtype == tensor.dtype else tensor.to(applied.device)

    return apply


def code_range(num_bits: int, signed: bool, narrow_range: bool) -> tuple[int, int]:
    half = 1 << (num_bits - 1)
    return (-half + narrow_range, half - 1) if signed else (0, 2 * half - 1)
