"""Packed weights and inputs for the tests of `packed_linear`, and its plain reference."""

import itertools
from dataclasses import dataclass

import torch

import reference
import torch_qdq as qdq
from support import assert_same_bits, map_tensors, to_device
from torch_qdq._extension import native

PACKED_OPS = "packed_linear", "pack_codes", "unpack_codes"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4 = torch.cat([E2M1, -E2M1])
IQ4_NL = torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])

# The arguments of `random_weights`. `groups` is "tensor", "row" or a block size.
FORMATS = {
    "int4": {"bits": 4, "groups": 32},
    "uint4_zeros": {"bits": 4, "groups": 16, "signed": False, "zeros": True},
    "int4_rows_zeros": {"bits": 4, "groups": "row", "zeros": True},
    "uint2_blocks_of_48": {"bits": 2, "groups": 48, "signed": False},
    "int6_long_blocks": {"bits": 6, "groups": 768, "zeros": True},
    "int8_rows": {"bits": 8, "groups": "row"},
    "int8_tensor": {"bits": 8, "groups": "tensor"},
    "uint8_tensor_zero": {"bits": 8, "groups": "tensor", "signed": False, "zeros": True},
    "uint8_zeros": {"bits": 8, "groups": 128, "signed": False, "zeros": True},
    "mxfp4": {"bits": 4, "groups": 32, "signed": False, "codebook": FP4},
    "nvfp4_in_int8": {"bits": 4, "groups": 16, "codebook": FP4},
    "iq4_nl": {"bits": 4, "groups": 32, "signed": False, "codebook": IQ4_NL},
    "negative_levels": {"bits": 4, "groups": "row", "codebook": -torch.arange(240.0, 256) / 256},
    # No fused kernel takes these.
    "int4_blocks_of_5": {"bits": 4, "groups": 5, "zeros": True},
    "int8_blocks_of_1": {"bits": 8, "groups": 1},
    "wide_levels": {"bits": 4, "groups": 32, "codebook": IQ4_NL * 2},
    "real_levels": {"bits": 4, "groups": 64, "codebook": IQ4_NL.sin()},
    "byte_codebook": {"bits": 8, "groups": 32, "codebook": torch.arange(256.0).sin()},
}

STATIC = {"input_range": "static", "input_scale": 0.02}
PER_TOKEN = {"input_range": "per_token"}
INPUTS = {
    "float": {},
    "static": STATIC,
    "static_uint8": STATIC | {"input_zero_point": 101, "quant_min": 0, "quant_max": 255},
    "per_tensor": {"input_range": "per_tensor"},
    "per_token": PER_TOKEN,
    "symmetric": PER_TOKEN | {"symmetric": True, "quant_min": -127},
    "blocks": PER_TOKEN | {"input_block_size": 32, "symmetric": True},
    "int4_blocks": PER_TOKEN | {"input_block_size": 80, "quant_min": -8, "quant_max": 7},
    "uint7": PER_TOKEN | {"quant_min": 0, "quant_max": 127, "symmetric": True},
    # These are rounded to floats.
    "blocks_of_7": PER_TOKEN | {"input_block_size": 7},
    "int16": PER_TOKEN | {"quant_min": -32768, "quant_max": 32767},
}


def plainly_packed(codes, bits):
    if bits > 4:
        return codes.clone()
    nibbles = torch.nn.functional.pad(codes.long() % 16, (0, codes.size(-1) % 2))
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte().view(codes.dtype)


def has_integer_kernels(device):
    return device.type != "cuda" and native.cpu_kernels != "cuda shim"


@dataclass
class Weights:
    codes: torch.Tensor
    bits: int
    scale: torch.Tensor
    zero_point: torch.Tensor | None = None
    block_size: int | None = None
    codebook: torch.Tensor | None = None

    def arguments(self):
        """For `packed_linear`, by name."""
        packed = {"packed": plainly_packed(self.codes, self.bits), "num_bits": self.bits}
        names = "scale", "zero_point", "block_size", "codebook"
        return packed | {name: getattr(self, name) for name in names}

    def spread(self, values):
        if values.dim() == 2:
            return values[:, torch.arange(self.codes.size(1)) // self.block_size]
        return values.reshape(-1, 1).expand(self.codes.shape)

    def levels(self):
        if self.codebook is not None:
            return self.codebook[self.codes.long() % len(self.codebook)].double()
        zero_point = 0 if self.zero_point is None else self.spread(self.zero_point)
        return self.codes.double() - zero_point

    def dequantized(self, dtype):
        working = reference.working_type(dtype)
        return (self.levels().to(working) * self.spread(self.scale).to(working)).to(dtype)

    def block(self):
        """How many weights of a row share a grid."""
        has_blocks = any(getattr(each, "ndim", 0) == 2 for each in (self.scale, self.zero_point))
        return self.block_size if has_blocks else self.codes.size(1)

    def has_byte_levels(self):
        if self.codebook is None:
            return True
        steps = next((s for k in range(9) if not (s := self.codebook * 2**k).frac().any()), None)
        return self.bits <= 4 and steps is not None and steps.max().relu() + (-steps).max() <= 255


def random_weights(outputs, length, bits, groups, signed=True, zeros=False, codebook=None):
    """The scales have either sign, and the zero points are any of their dtype."""
    dtype, lowest = (torch.int8, -(2 ** (bits - 1))) if signed else (torch.uint8, 0)
    codes = torch.randint(lowest, lowest + 2**bits, (outputs, length), dtype=dtype)
    block_size = None if isinstance(groups, str) else groups
    shape = {"tensor": (), "row": (outputs,)}.get(
        groups, (outputs, -(-length // (block_size or 1)))
    )
    zero_point = torch.randint(256, shape, dtype=torch.uint8).view(dtype) if zeros else None
    return Weights(codes, bits, torch.randn(shape) / 100, zero_point, block_size, codebook)


def input_grid(x, options):
    """The scale, the zero point and the other arguments of `fake_quantize_affine`."""
    names = "quant_min", "quant_max", "round_mode", "reciprocal"
    rest = {"quant_min": -128, "quant_max": 127} | {k: options[k] for k in names if k in options}
    if options["input_range"] == "static":
        return options["input_scale"], options.get("input_zero_point"), rest
    if options["input_range"] == "per_token":
        rest |= {"axis": -1, "block_size": options.get("input_block_size") or x.size(-1)}
    _, *grid = reference.fake_quantize_dynamic(x, symmetric=options.get("symmetric"), **rest)
    return *grid, rest


def fake_quantized(x, options):
    if not options:
        return x
    *grid, rest = input_grid(x, options)
    return reference.fake_quantize_affine(x, *grid, **rest)


def sums_integers(x, weights, options):
    blocks = weights.block(), options.get("input_block_size") or 16
    return (
        options
        and x.dtype != torch.float64
        and options.get("quant_max", 127) - options.get("quant_min", -128) <= 255
        and all(block % 16 == 0 or block >= x.size(-1) for block in blocks)
        and weights.has_byte_levels()
    )


def from_integer_sums(x, weights, options):
    """An exact sum lasts until a scale changes or int32 is full. Floats are added from the left."""
    scale, zero_point, rest = input_grid(x, options)
    groups = reference.Groups(x, rest.get("axis"), rest.get("block_size"))
    steps = reference.quantize_affine(x, scale, zero_point, torch.int32, **rest).double()
    steps = (steps - groups.spread(zero_point, torch.float64)).where(~x.isnan(), x)
    input_scales, scales = groups.spread(scale, torch.float32), weights.spread(weights.scale)
    levels, length = weights.levels(), x.size(1)
    blocks = weights.block(), options.get("input_block_size") or length, 32768
    cuts = sorted({length}.union(*(range(0, length, block) for block in blocks)))
    total = torch.zeros(len(x), len(levels))
    for begin, end in itertools.pairwise(cuts):
        sums = (steps[:, begin:end] @ levels[:, begin:end].T).float()
        total += sums * (input_scales[:, begin, None] * scales[:, begin])
    return total


def assert_near_product(actual, x, weight, bias=None, context=""):
    """`linear`, but for the order of a sum in the working type."""
    assert actual.dtype == x.dtype, context
    x, weight, bias = x.double(), weight.double(), 0 if bias is None else bias.double()
    exact, magnitude = x @ weight.T + bias, x.abs() @ weight.abs().T + abs(bias)
    stored, working = torch.finfo(actual.dtype), torch.finfo(reference.working_type(actual.dtype))
    bound = 8 * working.eps * magnitude + stored.eps * (exact.abs() + stored.tiny)
    actual = actual.detach().cpu().double()
    assert actual.shape == exact.shape, context
    is_near = ((actual - exact).abs() <= bound) | actual.isnan() & exact.isnan() | (actual == exact)
    assert is_near.all(), f"{context}: {actual[~is_near][0]} is not {exact[~is_near][0]}"


def check_linear(device, x, weights, options, bias=None, context="", lay_out=lambda t: t):
    """Integer sums are held to the reference's bits, so they are the same on every CPU."""
    given = to_device({"input": x, "bias": bias, **weights.arguments()}, device)
    actual = qdq.packed_linear(**map_tensors(lay_out, given), **options)
    context = context, x.dtype, x.shape, weights.codes.shape, options
    if has_integer_kernels(device) and sums_integers(x, weights, options):
        total = from_integer_sums(x.reshape(-1, x.size(-1)), weights, options)
        total = total.view(*x.shape[:-1], -1)
        assert_same_bits(actual, (total if bias is None else total + bias).to(x.dtype), context)
    else:
        x, weight = fake_quantized(x, options), weights.dequantized(x.dtype)
        assert_near_product(actual, x, weight, bias, context)
    return actual
