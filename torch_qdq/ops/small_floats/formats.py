"""The formats, as data. The kernels have their own copy, and tests hold the two together."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FloatFormat:
    """`min_exponent` is that of the smallest normal value, and `top` is the largest finite one."""

    bits: int
    mantissa_bits: int
    min_exponent: int
    top: float


@dataclass(frozen=True)
class MicroscaledFormat:
    """Blocks of `elements` that share a scale, which is in `scales` or else a power of two."""

    elements: str
    block_size: int
    scales: str | None = None


FLOAT_FORMATS: dict[str, FloatFormat] = {
    "e4m3": FloatFormat(bits=8, mantissa_bits=3, min_exponent=-6, top=448.0),
    "e5m2": FloatFormat(bits=8, mantissa_bits=2, min_exponent=-14, top=57344.0),
    "e2m3": FloatFormat(bits=6, mantissa_bits=3, min_exponent=0, top=7.5),
    "e3m2": FloatFormat(bits=6, mantissa_bits=2, min_exponent=-2, top=28.0),
    "e2m1": FloatFormat(bits=4, mantissa_bits=1, min_exponent=0, top=6.0),
}

MICROSCALED_FORMATS: dict[str, MicroscaledFormat] = {
    "mxfp8_e4m3": MicroscaledFormat("e4m3", block_size=32),
    "mxfp8_e5m2": MicroscaledFormat("e5m2", block_size=32),
    "mxfp6_e2m3": MicroscaledFormat("e2m3", block_size=32),
    "mxfp6_e3m2": MicroscaledFormat("e3m2", block_size=32),
    "mxfp4": MicroscaledFormat("e2m1", block_size=32),
    "nvfp4": MicroscaledFormat("e2m1", block_size=16, scales="e4m3"),
}
