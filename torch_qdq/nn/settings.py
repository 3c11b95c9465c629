"""The options of `prepare`, as they hold for one layer."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch_qdq._checks import check_choice, check_flags, check_integer
from torch_qdq.nn.codebook import CODEBOOKS
from torch_qdq.nn.small_floats import check_scale_rounding, elements_of
from torch_qdq.ops.small_floats import FLOAT_FORMATS, MICROSCALED_FORMATS
from torch_qdq.targets import TARGETS, Target

FORMATS = (*FLOAT_FORMATS, *MICROSCALED_FORMATS)
# The widths of ggml's types of weights. Each has blocks of 32 with a float16 scale.
GGML_FORMATS = {"q8_0": 8, **dict.fromkeys(CODEBOOKS, 4)}
GGML_BLOCK = 32
S = TypeVar("S", "WeightSpec", "ActivationSpec")


@dataclass(frozen=True)
class WeightSpec:
    """Weights, with a scale for each output channel.

    Args:
        num_bits: 2 to 16. A format sets its own.
        block_size: Gives each channel of a matrix a scale for each block of this many inputs.
            Convolutions stay per channel.
        per_channel: False gives the whole weight one scale.
        symmetric: False gives each scale a zero point, if the target can run that. Convolutions
            with static activations and a scale for each channel stay symmetric.
        format: A small float such as "e4m3", or ggml's "q8_0", "q4_0" or "iq4_nl". The latter,
            the MX formats and "nvfp4" have blocks of their own, along the input channels.
        scale_rounding: For the MX formats, as for `fake_quantize_microscaled`.
        full_range: Gives symmetric integers their lowest code too, as in -8..7 for -7..7.
    """

    num_bits: int = 8
    block_size: int | None = None
    per_channel: bool = True
    symmetric: bool = True
    format: str | None = field(default=None, kw_only=True)
    scale_rounding: str = field(default="FLOOR", kw_only=True)
    full_range: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _check_numbers(self, (*FORMATS, *GGML_FORMATS))
        check_flags(
            per_channel=self.per_channel, symmetric=self.symmetric, full_range=self.full_range
        )
        if self.format is not None and self.full_range:
            raise ValueError(f"full_range is for integers, but format is {self.format!r}")
        if self.block_size is not None:
            object.__setattr__(self, "block_size", check_integer("block_size", self.block_size, 1))
            if not self.per_channel:
                raise ValueError("block_size needs per_channel=True")
        if self.format is not None and not self.symmetric:
            raise ValueError(f"symmetric=False is for integers, but format is {self.format!r}")
        size = own_block_size(self.format)
        if size and not (self.per_channel and self.block_size in (None, size)):
            raise ValueError(
                f"format {self.format!r} has blocks of {size}; leave out block_size and per_channel"
            )


@dataclass(frozen=True)
class ActivationSpec:
    """Affine activations, with a calibrated range for each tensor.

    Args:
        num_bits: 2 to 16. A format sets its own.
        per_token: Takes a range from each token on each call, and needs no calibration.
            A convolution has no tokens, and takes one range from its whole input.
        symmetric: Keeps the zero point at 0, with signed codes. A format is always symmetric.
        dynamic: Takes one range from the whole tensor on each call, and needs no calibration.
        format: A small float such as "e4m3", in place of integers. The MX formats and "nvfp4"
            have blocks along the channels, and the former need no calibration.
        scale_rounding: For the MX formats, as for `fake_quantize_microscaled`.
        block_size: Takes a range from each block of this many channels of each token, or of each
            position of a convolution, on each call. It needs no calibration, learns no range,
            and is always symmetric, without the lowest code.
    """

    num_bits: int = 8
    per_token: bool = False
    symmetric: bool = False
    dynamic: bool = False
    format: str | None = field(default=None, kw_only=True)
    scale_rounding: str = field(default="FLOOR", kw_only=True)
    block_size: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_numbers(self, FORMATS)
        check_flags(per_token=self.per_token, symmetric=self.symmetric, dynamic=self.dynamic)
        if self.per_token and self.format == "nvfp4":
            raise ValueError("format 'nvfp4' has one tensor scale; use dynamic and not per_token")
        if self.block_size is not None:
            object.__setattr__(self, "block_size", check_integer("block_size", self.block_size, 1))
            if self.format is not None:
                raise ValueError(f"block_size is for integers, but format is {self.format!r}")
            if self.per_token or self.dynamic:
                other = "per_token" if self.per_token else "dynamic"
                raise ValueError(
                    f"block_size takes a range from each block on each call; leave out {other}"
                )

    @property
    def is_static(self) -> bool:
        has_range = self.format not in MICROSCALED_FORMATS or self.format == "nvfp4"
        return has_range and not (self.per_token or self.dynamic or self.block_size)

    @property
    def has_fixed_codes(self) -> bool:
        """Whether integer kernels can hand such tensors to each other."""
        return self.is_static and self.format is None


def own_block_size(format: Any) -> int | None:
    """None unless the format has blocks of its own."""
    if format in MICROSCALED_FORMATS:
        return MICROSCALED_FORMATS[format].block_size
    return GGML_BLOCK if format in GGML_FORMATS else None


def _bits_of(format: str) -> int:
    return GGML_FORMATS.get(format) or elements_of(format).bits


def _check_numbers(spec: WeightSpec | ActivationSpec, formats: tuple[str, ...]) -> None:
    object.__setattr__(spec, "num_bits", check_integer("num_bits", spec.num_bits, 2, 16))
    if spec.format is not None:
        check_choice("format", spec.format, formats)
        bits = _bits_of(spec.format)
        if spec.num_bits not in (bits, type(spec).num_bits):
            raise ValueError(f"num_bits is {spec.num_bits}, but {spec.format!r} has {bits}")
        object.__setattr__(spec, "num_bits", bits)
    check_scale_rounding(spec.scale_rounding, spec.format)


def with_numbers(spec: S, numbers: int | str) -> S:
    """At another bit width or in another format. It keeps each option that those can have."""
    if numbers in GGML_FORMATS and isinstance(spec, ActivationSpec):
        return spec
    changes: dict[str, Any] = {"num_bits": numbers, "format": None}
    if isinstance(numbers, str):
        changes = {"num_bits": _bits_of(numbers), "format": numbers}
    if numbers not in MICROSCALED_FORMATS or numbers == "nvfp4":
        changes["scale_rounding"] = "FLOOR"
    if isinstance(spec, WeightSpec):
        if isinstance(numbers, str):
            changes |= {"symmetric": True, "full_range": False}
        if own_block_size(numbers):
            changes |= {"block_size": None, "per_channel": True}
        elif spec.format in GGML_FORMATS:
            changes["block_size"] = GGML_BLOCK
    elif isinstance(numbers, str) and (spec.per_token or spec.block_size):
        # The finest range that the format can take on each call.
        changes |= {"block_size": None, "per_token": numbers != "nvfp4"}
        changes["dynamic"] = spec.dynamic or numbers == "nvfp4"
    return replace(spec, **changes)


@dataclass(frozen=True)
class Settings:
    """Each place keeps its own, and that is also what a saved folder describes."""

    target_name: str
    weights: WeightSpec | None
    activations: ActivationSpec | None
    outputs: bool
    tables: bool
    learn_ranges: bool

    @property
    def target(self) -> Target:
        return TARGETS[self.target_name]

    def options(self) -> dict[str, Any]:
        """As an override takes them."""
        return {name: value for name, value in vars(self).items() if name != "target_name"}


def checked_settings(target: str, **options: Any) -> Settings:
    check_choice("target", target, TARGETS)
    settings = Settings(target, **checked_options(options))
    check_target_runs(target, settings.weights)
    return settings


def check_target_runs(target: str, weights: WeightSpec | None, where: str = "") -> None:
    if weights is not None and not (weights.symmetric or TARGETS[target].asymmetric_weights):
        raise ValueError(
            f"weights{where} has symmetric=False, but the target {target!r} runs only symmetric "
            "weights"
        )


def checked_options(options: dict[str, Any], where: str = "") -> dict[str, Any]:
    """The options of `Settings`, with bit widths and formats turned into specs."""
    specs = {"weights": WeightSpec, "activations": ActivationSpec}
    flags = "outputs", "tables", "learn_ranges"
    checked = {}
    for name, value in options.items():
        if name in flags:
            check_flags(**{name + where: value})
        elif name not in specs:
            known = ", ".join([*specs, *flags])
            raise ValueError(f"the options{where} may be {known}, but got {name!r}")
        elif name == "activations" and isinstance(value, str) and value == "q8_0":
            value = ActivationSpec(8, block_size=GGML_BLOCK)
        elif isinstance(value, str):
            of_ggml = GGML_FORMATS if name == "weights" else ["q8_0"]
            check_choice(name + where, value, (*FORMATS, *of_ggml))
            value = specs[name](format=value)
        elif value is not None and not isinstance(value, specs[name]):
            if not hasattr(value, "__index__"):
                raise TypeError(
                    f"{name}{where} must be a bit width, a format's name, a "
                    f"torch_qdq.{specs[name].__name__} or None, but got {value!r}"
                )
            value = specs[name](check_integer(name + where, value, 2, 16))
        checked[name] = value
    return checked
