"""One entry per op. The generic tests cross it with devices, dtypes and groupings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pytest
import torch

import reference
import torch_qdq as qdq
from support import CODES, FLOATS, INF, NAN, dtype_name, map_tensors, to_device


@dataclass
class Sample:
    args: tuple
    kwargs: dict = field(default_factory=dict)

    def __call__(self, function):
        return function(*self.args, **self.kwargs)

    def __str__(self):
        return str(map_tensors(lambda t: (t.dtype, t.shape, t.stride()), (self.args, self.kwargs)))

    def to(self, device):
        return Sample(to_device(self.args, device), self.kwargs)

    def map(self, function):
        return Sample(map_tensors(function, self.args), self.kwargs)


@dataclass
class Op:
    name: str
    dtypes: tuple[torch.dtype, ...]
    # Takes the input and the shape of its parameters. Yields a call for each kind of option.
    variants: Callable[[torch.Tensor, tuple], Iterator[Sample]]
    grouping: tuple[str, ...] = ("axis", "block_size")
    differentiable: tuple[int, ...] = ()  # Positions of arguments.

    def __post_init__(self):
        self.function = getattr(qdq, self.name)
        self.packet = getattr(torch.ops.torch_qdq, self.name)
        self.reference = getattr(reference, self.name)
        if self.differentiable:
            self.reference_gradients = getattr(reference, f"{self.name}_gradients")

    @property
    def usual_dtype(self):
        return next(
            each for each in (torch.float32, torch.int8, torch.int32) if each in self.dtypes
        )

    def takes(self, grouping):
        return set(grouping) <= set(self.grouping)

    def samples(self, dtype, shape, **grouping):
        input = random_data(shape, dtype)
        for sample in self.variants(input, reference.Groups(input, **grouping).shape):
            yield Sample(sample.args, sample.kwargs | grouping)

    def typical_samples(self, dtype, shape=(3, 5, 7)):
        """Every variant per tensor, and then with the finest grouping that the op has."""
        yield from self.samples(dtype, shape)
        if self.grouping:
            yield from self.samples(dtype, shape, **dict(zip(self.grouping, (1, 2), strict=False)))

    def overload(self, sample):
        has_tensor_bits = isinstance(sample.kwargs.get("num_bits"), torch.Tensor)
        return self.packet.tensor_bits if has_tensor_bits else self.packet.default

    def requiring_grad(self, sample):
        args = [
            arg.detach().requires_grad_()
            if position in self.differentiable and arg.is_floating_point()
            else arg
            for position, arg in enumerate(sample.args)
        ]
        return Sample(tuple(args), sample.kwargs)


class FirstOutput(Op):
    """For the tests of gradients, an op whose other outputs have none."""

    def __post_init__(self):
        super().__post_init__()
        for name in "function", "packet", "reference":
            whole = getattr(self, name)
            setattr(self, name, lambda *args, whole=whole, **kwargs: whole(*args, **kwargs)[0])

    def overload(self, sample):
        return self.packet


def random_data(shape, dtype):
    """Codes of any value, or floats with ties for power-of-two steps and with special values."""
    if not dtype.is_floating_point:
        codes = torch.iinfo(dtype)
        return torch.randint(codes.min, min(codes.max + 1, 2**63 - 1), shape).to(dtype)
    data = torch.randn(shape, dtype=torch.float64) * 2
    kind = torch.rand(shape)
    data = torch.where(kind < 0.3, (data * 32).round() / 32, data)
    special = torch.tensor([0.0, -0.0, INF, -INF, NAN, 1e-41, -1e-6], dtype=torch.float64)
    return torch.where(kind > 0.97, special[torch.randint(len(special), shape)], data).to(dtype)


def _ranges(shape):
    return -3 * torch.rand(shape), 3 * torch.rand(shape)


def _scales(shape):
    return torch.where(torch.rand(shape) < 0.5, 1 / 16, torch.rand(shape) / 10 + 0.001)


def _zero_points(shape, dtype):
    return torch.randint(8, shape).to(dtype)


def _quantize_and_dequantize(input, shape):
    yield Sample((input,))
    yield Sample((input.nan_to_num(NAN, 1, -1),))  # With no infinity, the CPU takes a shortcut.
    yield Sample((input, *_ranges(shape)))
    yield Sample((input,), {"signed_input": False, "num_bits": 5, "round_mode": "HALF_UP"})
    lo, hi = _ranges(shape)[0].to(input.dtype), torch.tensor(2)
    options = {"num_bits": torch.tensor(4), "narrow_range": True, "round_mode": "HALF_UP"}
    yield Sample((input, lo, hi), options)
    yield Sample((input, hi.float(), lo), {"range_given": False})


_MODES = [
    {"mode": "MIN_COMBINED"},
    {"mode": "MIN_FIRST"},
    {"mode": "SCALED"},
    {"mode": "SCALED", "narrow_range": False},
    {"mode": "SCALED", "narrow_range": True},
]


def _quantize(input, shape):
    # Each float dtype pairs the modes with the codes in another way.
    turn = FLOATS.index(input.dtype)
    for dtype, options in zip(CODES[turn:] + CODES[:turn], _MODES, strict=True):
        yield Sample((input, *_ranges(shape), dtype), options)
    options = {"mode": "SCALED", "round_mode": "HALF_TO_EVEN", "ensure_minimum_range": 4.0}
    yield Sample((input, torch.tensor(-2.0), torch.tensor(1.0), torch.int8), options)


def _dequantize(input, shape):
    for dtype, options in zip((torch.float32, *FLOATS), _MODES, strict=True):
        yield Sample((input, *_ranges(shape)), options | {"dtype": dtype})


_ROUNDINGS = [
    {},
    {"round_mode": "HALF_AWAY_FROM_ZERO", "quant_min": 0, "quant_max": 15},
    {"round_mode": "HALF_UP", "reciprocal": True},
    {"reciprocal": True},
]


def _quantize_affine(input, shape):
    yield Sample((input, _scales(shape)))
    for dtype, options in zip(CODES, [*_ROUNDINGS, {}], strict=True):
        yield Sample((input, _scales(shape), _zero_points(shape, dtype), dtype), options)
    yield Sample((input, torch.tensor(1e-9), torch.full(shape, 2**30 + 1), torch.int32))


def _dequantize_affine(input, shape):
    yield Sample((input, _scales(shape)))
    for dtype in FLOATS:
        parameters = _scales(shape).to(dtype) / 64, _zero_points(shape, torch.int32)
        yield Sample((input, *parameters), {"dtype": dtype})


def _fake_quantize_affine(input, shape):
    for options in _ROUNDINGS:
        yield Sample((input, _scales(shape), _zero_points(shape, torch.int32)), options)
    yield Sample((input, _scales(shape).double()))
    wide = {"quant_min": -(2**31), "quant_max": 2**31 - 1}
    yield Sample((input, torch.tensor(1e-9), _zero_points(shape, torch.int64) + 2**30), wide)


IQ4_NL = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


def _fake_quantize_codebook(input, shape):
    def signed(scales):
        return scales * torch.tensor([1, 1, 1, -1, -1, -1, 0])[torch.randint(7, shape)]

    yield Sample((input, torch.tensor(IQ4_NL).float(), signed(_scales(shape) / 2)))
    yield Sample((input, torch.arange(7.0, -9, -1), signed(_scales(shape).double() * 8)))
    yield Sample((input, torch.tensor([2], dtype=torch.int8), torch.tensor(-0.75)))
    # In no order and with duplicates, on either side of the size that stays in registers.
    for count, dtype in (37, torch.float64), (6, torch.float32):
        entries = (torch.randn(count) * 8).round().to(dtype) * 4
        yield Sample((input, entries, signed(_scales(shape))))


def _fake_quantize_dynamic(input, shape):
    yield Sample((input,))
    yield Sample(
        (input.nan_to_num(NAN, 1, -1),), {"symmetric": True, "quant_min": -7, "quant_max": 7}
    )
    for options, symmetric in zip(_ROUNDINGS, [True, True, False, False], strict=True):
        parameters = torch.rand(shape) + 0.5, _scales(shape) / 2
        yield Sample((input, *parameters), options | {"symmetric": symmetric})


def _fake_quantize_float(input, shape):
    yield Sample((input,))
    yield Sample((input.nan_to_num(NAN, 1, -1),), {"format": "e2m3"})
    yield Sample((input, _scales(shape) * 8), {"format": "e2m1"})
    yield Sample((input, _scales(shape).double() / 1024), {"format": "e5m2"})


def _fake_quantize_microscaled(input, shape):
    yield Sample((input,))
    options = {"format": "mxfp8_e5m2", "scale_rounding": "RCEIL"}
    yield Sample((input.nan_to_num(NAN, 1, -1),), options)
    yield Sample((input, _scales(()) / 16), {"format": "nvfp4"})


def _requantize(input, shape):
    bits = torch.iinfo(input.dtype).bits
    sums = input >> (bits - 12)  # Small enough for ties, and for few codes to saturate.
    yield Sample((sums, _scales(shape)))
    yield Sample((input >> (bits - 32), _scales(shape).double() * 2**-20), {"rounding": "SINGLE"})
    for dtype, gain, options in [
        (torch.uint8, 1, {"rounding": "FLOAT32"}),
        (torch.int8, 1, {"rounding": "FLOAT32_OFFSET", "quant_min": 0, "quant_max": 15}),
        (torch.uint16, 64, {"rounding": "FLOAT64"}),
        (torch.int16, 8, {"rounding": "SHORT"}),
        (torch.int32, 16, {}),
    ]:
        yield Sample((sums, _scales(shape) * gain, _zero_points(shape, dtype), dtype), options)


def _table(input, shape):
    entries = random_data((513 if input.dtype == torch.int16 else 256,), input.dtype)
    yield Sample((input, entries))
    if input.dtype != torch.uint8:
        yield Sample((input, entries), {"layout": "tosa"})


def _numeric_verify(input, shape):
    parameters = _scales(shape), _zero_points(shape, torch.int32)
    for dtype in FLOATS:
        yield Sample((input, random_data(input.shape, dtype), *parameters), {"debug_mode": True})
    if not input.is_floating_point():
        yield Sample((input, torch.randn(input.shape), *parameters), {"tolerance": 1e10})


OPS = [
    Op("quantize_and_dequantize", FLOATS, _quantize_and_dequantize, differentiable=(0, 1, 2)),
    Op("quantize", FLOATS, _quantize, grouping=("axis",)),
    Op("dequantize", CODES, _dequantize, grouping=("axis",)),
    Op("quantize_affine", FLOATS, _quantize_affine),
    Op("dequantize_affine", (*CODES, torch.float16), _dequantize_affine, differentiable=(0, 1)),
    Op("fake_quantize_affine", FLOATS, _fake_quantize_affine, differentiable=(0, 1)),
    Op("fake_quantize_codebook", FLOATS, _fake_quantize_codebook, differentiable=(0, 1, 2)),
    Op("fake_quantize_dynamic", FLOATS, _fake_quantize_dynamic),
    Op("fake_quantize_float", FLOATS, _fake_quantize_float, differentiable=(0, 1)),
    Op("fake_quantize_microscaled", FLOATS, _fake_quantize_microscaled, ("axis",), (0, 1)),
    Op("requantize", (torch.int32, torch.int64), _requantize, grouping=("axis",)),
    Op("table", (torch.uint8, torch.int8, torch.int16), _table, grouping=()),
    Op("numeric_verify", (*CODES, torch.float16), _numeric_verify, ("axis",), (0, 1, 2)),
]
DIFFERENTIABLE_OPS = [
    *(op for op in OPS if op.differentiable),
    FirstOutput("fake_quantize_dynamic", FLOATS, _fake_quantize_dynamic, differentiable=(0, 1, 2)),
]


def each_op(ops=OPS):
    """Parametrizes `op`, and `dtype` as the most usual one."""
    cases = [(op, op.usual_dtype) for op in ops]
    return pytest.mark.parametrize(("op", "dtype"), cases, ids=[op.name for op in ops])


def each_op_and_dtype(ops=OPS):
    cases = [(op, dtype) for op in ops for dtype in op.dtypes]
    names = [f"{op.name}-{dtype_name(dtype)}" for op, dtype in cases]
    return pytest.mark.parametrize(("op", "dtype"), cases, ids=names)
