"""docs/numerics.md in plain torch operations, a line for a line. test_reference.py holds it
to the golden cases, so that it can stand in for the runtimes at other shapes and sizes."""

import math

import numpy as np
import torch
from torch import where


def working_type(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def away(v):
    return where((v - v.trunc()).abs() >= 0.5, v.trunc() + v.sign(), v.trunc())


ROUND = {
    "HALF_TO_EVEN": torch.round,
    "HALF_AWAY_FROM_ZERO": away,
    "HALF_UP": lambda v: (v + 0.5).floor(),
}


def clamp(v, lo, hi):
    v = where(v > hi, hi, v)
    return where(v < lo, lo, v)


def side(code, bound):
    return where(code * bound > 0, code / bound, torch.finfo(bound.dtype).max)


def saturate(v, dtype, top=None):
    codes = torch.iinfo(dtype)
    return (
        v.double()
        .nan_to_num(codes.min)
        .clamp(codes.min, min(codes.max, top or codes.max))
        .long()
        .to(dtype)
    )


class Groups:
    """Numbers each element with its group."""

    def __init__(self, input, axis=None, block_size=None):
        self.shape = ()
        index = torch.zeros((), dtype=torch.int64)
        if block_size is not None:
            self.shape = list(input.shape)
            self.shape[axis] = -(-input.shape[axis] // block_size)
            numbers = torch.arange(math.prod(self.shape)).reshape(self.shape)
            index = numbers.index_select(axis, torch.arange(input.shape[axis]) // block_size)
        elif axis is not None:
            self.shape = (input.shape[axis],)
            along_axis = [1] * input.dim()
            along_axis[axis] = input.shape[axis]
            index = torch.arange(input.shape[axis]).reshape(along_axis)
        self.index = index.expand(input.shape)

    def values(self, parameter, dtype):
        if not isinstance(parameter, torch.Tensor):
            parameter = torch.tensor(parameter or 0, dtype=torch.float64)
        return parameter.detach().to(dtype).expand(self.shape)

    def spread(self, parameter, dtype):
        return self.values(parameter, dtype).flatten()[self.index]

    def reduce(self, values, how):
        zeros = values.new_zeros(math.prod(self.shape))
        reduced = zeros.scatter_reduce(0, self.index.flatten(), values.flatten(), how)
        return reduced.reshape(self.shape) + 0.0


def quantize_and_dequantize(
    input,
    input_min=None,
    input_max=None,
    *,
    signed_input=True,
    num_bits=8,
    range_given=None,
    round_mode="HALF_TO_EVEN",
    narrow_range=False,
    axis=None,
    block_size=None,
):
    T, groups, bits = working_type(input.dtype), Groups(input, axis, block_size), int(num_bits)
    x = input.to(T)
    given = input_min is not None and range_given is not False
    if not given:
        finite = where(x.isfinite(), x, 0)
        input_min, input_max = groups.reduce(finite, "amin"), groups.reduce(finite, "amax")
    lo, hi = groups.spread(input_min, T), groups.spread(input_max, T)
    signed_codes = [-(2 ** (bits - 1)) + narrow_range, 2 ** (bits - 1) - 1]
    qmin, qmax = torch.tensor(signed_codes if signed_input else [0, 2**bits - 1]).to(T)

    a, b = side(qmin, lo), side(qmax, hi)
    scale, step = where(a < b, a, b), where(a < b, lo / qmin, hi / qmax)
    has_grid = (scale < torch.finfo(T).max) & (step >= torch.finfo(T).tiny)
    scale = where(has_grid, scale, 0)
    step = where(has_grid, step, where(step < 0, -0.0, 0.0))
    if given:
        x = clamp(x, where(a < b, lo, qmin * step), where(a < b, qmax * step, hi))
    return where(x.isinf(), x, ROUND[round_mode](x * scale) * step).to(input.dtype)


def _float_limits(dtype):
    codes = torch.iinfo(dtype)
    qmin, qmax = torch.tensor([codes.min, codes.max]).float()
    return qmin, qmax, torch.tensor(codes.max - codes.min).double()


def dequantize(
    input,
    min_range,
    max_range,
    *,
    mode="MIN_COMBINED",
    narrow_range=None,
    axis=None,
    dtype=torch.float32,
):
    groups, q = Groups(input, axis), input.float()
    lo, hi = groups.spread(min_range, q.dtype), groups.spread(max_range, q.dtype)
    qmin, qmax, intervals = _float_limits(input.dtype)
    if mode == "MIN_COMBINED":
        return ((q - qmin) * ((hi - lo) / (qmax - qmin)) + lo).to(dtype)
    if mode == "MIN_FIRST":
        step = ((hi - lo).double() / intervals).float()
        start = where(step == 0, lo, away(lo / step) * step)
        return ((start - qmin * step) + q * step).to(dtype)
    step = hi / qmax
    if narrow_range is None:
        step = lo.abs().maximum(hi.abs()) / qmax
    elif qmin < 0:
        a = lo / (qmin + narrow_range)
        step = where(a < step, step, a)
    return (q * step).to(dtype)


def quantize(
    input,
    min_range,
    max_range,
    dtype,
    *,
    mode="MIN_COMBINED",
    round_mode="HALF_AWAY_FROM_ZERO",
    narrow_range=None,
    axis=None,
    ensure_minimum_range=0.01,
):
    groups, x = Groups(input, axis), where(input.isnan(), 0, input).float()
    lo, hi = groups.values(min_range, x.dtype), groups.values(max_range, x.dtype)
    qmin, qmax, intervals = _float_limits(dtype)
    m = lo.abs().maximum(hi.abs())
    if mode == "SCALED" and narrow_range is None:
        lo, hi, narrow_range = where(qmin < 0, -m, 0), m, bool(qmin < 0)
    lo = where(lo < 0, lo, 0)
    hi = hi.maximum(lo + m.clamp(min=1) * torch.tensor(ensure_minimum_range).float())
    hi = where(hi > 0, hi, 0)
    if mode == "SCALED":
        c = qmin + narrow_range
        scale = side(c, lo).minimum(side(qmax, hi)).clamp(max=torch.finfo().max)
        lo, hi = where((c / scale).abs() < torch.finfo().tiny, 0, c / scale), qmax / scale
    else:
        scale = (intervals / (hi - lo).double()).float()

    bounds = lo, hi
    lo, hi, scale = (groups.spread(each, x.dtype) for each in (lo, hi, scale))
    if mode == "SCALED":
        return saturate(ROUND[round_mode](clamp(x, lo, hi) * scale), dtype), *bounds
    if mode == "MIN_FIRST":
        q = away(x * scale) - (away(lo * scale) - qmin)
    else:
        v = (clamp(x, lo, hi) - lo) * scale
        q = away(v + qmin) if qmin < 0 else (v + 0.5).trunc()
    q = where((scale == 0) | scale.isinf(), qmin, q)
    return saturate(q, dtype, top=2147483520 if mode == "MIN_FIRST" else None), *bounds


def _unclamped_codes(
    input,
    scale,
    zero_point,
    axis=None,
    block_size=None,
    round_mode="HALF_TO_EVEN",
    reciprocal=False,
):
    T, groups = working_type(input.dtype), Groups(input, axis, block_size)
    x, scale = input.detach().to(T), groups.spread(scale, T)
    r = ROUND[round_mode](x * scale.reciprocal() if reciprocal else x / scale)
    return where(r.isnan(), 0, r).double() + groups.spread(zero_point, torch.float64)


def quantize_affine(
    input, scale, zero_point=None, dtype=torch.int8, *, quant_min=None, quant_max=None, **options
):
    codes = _unclamped_codes(input, scale, zero_point, **options)
    if quant_min is not None or quant_max is not None:
        codes = codes.clamp(quant_min, quant_max)
    return saturate(codes, dtype)


def dequantize_affine(
    input, scale, zero_point=None, *, axis=None, block_size=None, dtype=torch.float32
):
    if input.dtype == torch.float16:
        return input.to(dtype)
    T, groups = working_type(dtype), Groups(input, axis, block_size)
    steps = input.long() - groups.spread(zero_point, torch.int64)
    return (steps.to(T) * groups.spread(scale, T)).to(dtype)


def fake_quantize_affine(
    input, scale, zero_point=None, *, quant_min=-128, quant_max=127, **options
):
    codes = _unclamped_codes(input, scale, zero_point, **options).clamp(quant_min, quant_max)
    grouping = {name: options.get(name) for name in ("axis", "block_size")}
    y = dequantize_affine(codes.long(), scale, zero_point, dtype=input.dtype, **grouping)
    return where(input.isnan(), input, y)


def _fitted_grid(input, gain, min_scale, quant_min, quant_max, symmetric, groups):
    limits = torch.finfo(torch.float32)
    finite = input.detach().double().nan_to_num(0, 0, 0).clamp(limits.min, limits.max)
    lo, hi = (groups.reduce(finite, how).float() for how in ("amin", "amax"))
    if symmetric:
        scale = hi / max(quant_max, 1)
        scale = (scale.maximum(lo / quant_min) if quant_min < 0 else scale).clamp(min=2.0**-60)
        zero_point = torch.zeros_like(scale)
    else:
        scale = ((hi / 2 - lo / 2) / ((quant_max - quant_min) / 2)).clamp(min=2.0**-60)
        zero_point = (quant_min - (lo / scale).round()).clamp(max=quant_max)
    scale = scale * groups.values(1 if gain is None else gain, torch.float32)
    least = groups.values(min_scale, torch.float32)
    return clamp(where(scale < least, least, scale), limits.tiny, limits.max), zero_point.int()


def fake_quantize_dynamic(
    input, gain=None, min_scale=None, *, quant_min=-128, quant_max=127, symmetric=False, **options
):
    groups = Groups(input, options.get("axis"), options.get("block_size"))
    grid = _fitted_grid(input, gain, min_scale, quant_min, quant_max, symmetric, groups)
    codes = {"quant_min": quant_min, "quant_max": quant_max}
    return fake_quantize_affine(input, *grid, **codes, **options), *grid


def fake_quantize_dynamic_gradients(
    grad, input, gain=None, min_scale=None, *, symmetric=False, **options
):
    _, scale, zero_point = fake_quantize_dynamic(
        input, gain, min_scale, symmetric=symmetric, **options
    )
    of_affine = fake_quantize_affine_gradients(grad, input, scale, zero_point, **options)
    is_raised = scale == (0 if min_scale is None else min_scale.detach().float())
    slopes = {1: 0 if gain is None else where(is_raised, 0, scale / gain.detach()), 2: is_raised}
    return {0: of_affine[0]} | {
        position: of_affine[1].float() * slope for position, slope in slopes.items()
    }


def _shift_up(v, n):
    return (v + (1 << n >> 1)) >> n


def _scaled_in_integers(v, ratio, rounding):
    f, e = (each.flatten() for each in ratio.frexp())
    m = away(f * 2**31).long()
    m, e = where(m == 2**31, 2**30, m), e + (m == 2**31)
    m, e = where(e < -31, 0, m), where(e < -31, 0, e)
    # Python's integers are slow, but cannot overflow.
    exact = np.int64 if v.dtype == torch.int32 and (e <= 0).all() else object
    v, m, e = (each.flatten().numpy().astype(exact) for each in (v, m, e))
    v, n = v << np.maximum(e, 0), np.maximum(-e, 0)
    if rounding == "DOUBLE":
        t = _shift_up(v * m, 31)
        steps = np.sign(t) * _shift_up(abs(t), n)
    elif rounding == "SINGLE":
        steps = _shift_up(v * m, 31 + n)
    else:
        steps = _shift_up(v * np.minimum(_shift_up(m, 16), 32767), 15 + n)
    return torch.from_numpy(steps.clip(-(2**33), 2**33).astype(np.float64)).view(ratio.shape)


def requantize(
    input,
    scale,
    zero_point=None,
    dtype=torch.int8,
    *,
    axis=None,
    quant_min=None,
    quant_max=None,
    rounding="DOUBLE",
):
    groups, v = Groups(input, axis), input.double()
    ratio, zero_point = (groups.spread(each, torch.float64) for each in (scale, zero_point))
    if rounding == "FLOAT64":
        codes = away(v * ratio) + zero_point
    elif rounding == "FLOAT32":
        codes = (v.float() * ratio.float()).round().double() + zero_point
    elif rounding == "FLOAT32_OFFSET":
        codes = (v.float() * ratio.float() + zero_point.float()).round().double()
    else:
        codes = _scaled_in_integers(input, ratio, rounding) + zero_point
    if quant_min is not None or quant_max is not None:
        codes = codes.clamp(quant_min, quant_max)
    return saturate(codes, dtype)


def table(input, table, *, layout="litert"):
    v, t = input.long(), table.long()
    if input.dtype != torch.int16:
        return table[v + 128 if layout == "tosa" else v % 256]
    i, f = 256 + (v >> 7), v & 127
    slope = t[i + 1] - t[i]
    if layout == "tosa":
        return (t[i] * 128 + slope * f).int()
    return (t[i] + ((slope.short().long() * f + 64) >> 7)).short()


def numeric_verify(input, reference, scale=1.0, zero_point=0, *, axis=None, **ignored):
    return dequantize_affine(input, scale, zero_point, axis=axis) - reference.float()


# Each of these returns the gradients of the op's positional arguments. Sums are in float64.


def quantize_and_dequantize_gradients(
    grad, input, input_min=None, input_max=None, *, axis=None, block_size=None, **options
):
    if input_min is None:
        return (grad,)
    T, groups = working_type(input.dtype), Groups(input, axis, block_size)
    if options.get("range_given") is not False:
        x = input.to(T)
        grad = grad * ((groups.spread(input_min, T) <= x) & (x <= groups.spread(input_max, T)))
    return grad, *(torch.zeros_like(torch.as_tensor(bound)) for bound in (input_min, input_max))


def _sum_per_group(groups, terms, scale):
    return groups.reduce(terms.double(), "sum").sum_to_size(torch.as_tensor(scale).shape)


def fake_quantize_affine_gradients(
    grad, input, scale, zero_point=None, *, quant_min=-128, quant_max=127, **options
):
    T = working_type(input.dtype)
    groups = Groups(input, options.get("axis"), options.get("block_size"))
    codes = _unclamped_codes(input, scale, zero_point, **options)
    inside = (quant_min <= codes) & (codes <= quant_max) & ~input.isnan()
    steps = (codes.clamp(quant_min, quant_max) - groups.spread(zero_point, torch.float64)).to(T)
    slope = where(inside, steps - input.to(T) / groups.spread(scale, T), steps)
    return grad * inside, _sum_per_group(groups, where(input.isnan(), 0, grad * slope), scale)


def dequantize_affine_gradients(
    grad, input, scale, zero_point=None, *, axis=None, block_size=None, **ignored
):
    if input.dtype == torch.float16:
        return grad.half(), torch.zeros_like(scale)
    steps = dequantize_affine(
        input, 1.0, zero_point, axis=axis, block_size=block_size, dtype=working_type(grad.dtype)
    )
    return None, _sum_per_group(Groups(input, axis, block_size), grad * steps, scale)


def numeric_verify_gradients(grad, input, reference, *parameters, **options):
    grad_input, grad_scale = dequantize_affine_gradients(grad, input, *parameters, **options)
    return grad_input, (-grad).to(reference.dtype), grad_scale


def _nearest_entries(input, codebook, scale, groups):
    """The sorted entries, and for each element its scale, ratio and place in the codebook."""
    T = working_type(input.dtype)
    c, order = codebook.detach().to(T).sort(stable=True)
    s = groups.spread(scale, T)
    ratio = input.detach().to(T) / s
    index = torch.zeros(input.shape, dtype=torch.int64)
    for midpoint in c[:-1] / 2 + c[1:] / 2:
        index += midpoint <= ratio
    return c, s, ratio, order[index]


def fake_quantize_codebook(input, codebook, scale, **grouping):
    _, s, _, place = _nearest_entries(input, codebook, scale, Groups(input, **grouping))
    return where(input.isnan(), input, (codebook.to(s.dtype)[place] * s).to(input.dtype))


def fake_quantize_codebook_gradients(grad, input, codebook, scale, **grouping):
    groups = Groups(input, **grouping)
    c, s, ratio, place = _nearest_entries(input, codebook, scale, groups)
    c = c.unique()
    inner = c[[1, -2]] if len(c) > 1 else c
    lowest, highest = c[[0, -1]] + (c[[0, -1]] / 2 - inner / 2)
    inside = (lowest <= ratio) & (ratio <= highest) & ratio.isfinite()
    slope = codebook.detach().to(s.dtype)[place] - where(inside, ratio, 0)
    terms = where(input.isnan(), 0, grad * s).double()
    return (
        grad * (inside | (s == 0) & ~input.isnan()),
        terms.new_zeros(len(codebook)).index_add(0, place.flatten(), terms.flatten()),
        _sum_per_group(groups, where(ratio.isnan(), 0, grad * slope), scale),
    )


# Mantissa bits, the exponent of the smallest normal value, and the largest value.
SMALL_FLOATS = {
    "e4m3": (3, -6, 448.0),
    "e5m2": (2, -14, 57344.0),
    "e2m3": (3, 0, 7.5),
    "e3m2": (2, -2, 28.0),
    "e2m1": (1, 0, 6.0),
}
TINY = torch.finfo(torch.float32).tiny


def exponent(v):
    return (v.view(torch.int32) >> 23 & 255) - 127


def power_of_two(exponents):
    return (exponents + 127 << 23).view(torch.float32)


def snap(v, format):
    """By whole steps, and not by the kernels' sum, so that each checks the other."""
    mantissa_bits, min_exponent, top = SMALL_FLOATS[format]
    v = clamp(v, -top, top)
    step = power_of_two(exponent(v).clamp(min=min_exponent) - mantissa_bits)
    return (v / step).round() * step


def reach(x, groups):
    return groups.reduce(where(x.isfinite(), x.abs(), 0), "amax")


def fake_quantize_float(input, scale=None, *, format="e4m3", axis=None, block_size=None):
    x, groups = input.detach().float(), Groups(input, axis, block_size)
    if scale is None:
        scale = (reach(x, groups) / SMALL_FLOATS[format][2]).clamp(min=TINY)
    s = groups.spread(scale, x.dtype)
    return (snap(x / s, format) * s).to(input.dtype)


def fake_quantize_float_gradients(grad, input, scale=None, *, format="e4m3", **grouping):
    if scale is None:
        return (grad,)
    ratio = input.detach().float() / Groups(input, **grouping).spread(scale, torch.float32)
    return grad * (ratio.abs() <= SMALL_FLOATS[format][2]), torch.zeros_like(scale)


def fake_quantize_microscaled(
    input, tensor_scale=None, *, format="mxfp4", axis=-1, scale_rounding="FLOOR"
):
    x = input.detach().float()
    groups = Groups(x, axis, 16 if format == "nvfp4" else 32) if x.dim() else Groups(x)
    elements = "e2m1" if format.endswith("fp4") else format[-4:]
    largest, top = groups.spread(reach(x, groups), x.dtype), torch.tensor(SMALL_FLOATS[elements][2])
    if format == "nvfp4":
        t = Groups(x).values(1 if tensor_scale is None else tensor_scale, x.dtype)
        b = snap((largest / top / t).clamp(min=2**-6), "e4m3")
        inverse = (1 / t / b).clamp(max=torch.finfo().max)
        return (snap(x * inverse, elements) * (t * b)).to(input.dtype)
    if scale_rounding == "FLOOR":
        p = exponent(largest) - exponent(top)
    else:
        r = largest / top
        p = exponent(r) + (r.view(torch.int32) & 0x7FFFFF != 0)
    s = power_of_two(p.clamp(min=-126))
    return (snap(x / s, elements) * s).to(input.dtype)


def fake_quantize_microscaled_gradients(grad, input, tensor_scale=None, **options):
    return grad, None if tensor_scale is None else torch.zeros_like(tensor_scale)
