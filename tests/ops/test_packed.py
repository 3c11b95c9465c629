"""`packed_linear`, `pack_codes` and `unpack_codes`, against a plain reference."""

import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import torch_qdq as qdq
from packed_cases import (
    FORMATS,
    INPUTS,
    PER_TOKEN,
    STATIC,
    Weights,
    assert_near_product,
    check_linear,
    has_integer_kernels,
    input_grid,
    plainly_packed,
    random_weights,
)
from support import (
    FLOATS,
    INF,
    MEMORY_LAYOUTS,
    NAN,
    assert_same_bits,
    assert_values,
    dtype_name,
    map_tensors,
    thread_counts,
    to_device,
)

ops = torch.ops.torch_qdq
BYTES = torch.int8, torch.uint8
each_format = pytest.mark.parametrize("format", FORMATS)
each_input = pytest.mark.parametrize("input", INPUTS)
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)


@pytest.fixture(autouse=True)
def _one_thread_and_full_sums():
    torch.set_num_threads(1)  # The reference is many small ops.
    flags = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    before = [getattr(torch.backends.cuda.matmul, flag) for flag in flags]
    for flag in flags:
        setattr(torch.backends.cuda.matmul, flag, False)
    yield
    for flag, value in zip(flags, before, strict=True):
        setattr(torch.backends.cuda.matmul, flag, value)


def weights_of(format, outputs, length):
    return random_weights(outputs, length, **FORMATS[format])


def check_random(device, format, input, rows, outputs, length, dtype=torch.float32):
    x, bias = torch.randn(rows, length).to(dtype), torch.randn(outputs).to(dtype)
    weights = weights_of(format, outputs, length)
    check_linear(device, x, weights, INPUTS[input], bias if rows % 2 else None, format)


def dequantized_by_op(weights, dtype, device):
    given = to_device(weights.arguments(), device)
    return ops._dequantize_packed(**given, length=weights.codes.size(1), dtype=dtype)


def test_layout_of_packed_codes(device):
    codes = torch.tensor([[1, 2, 15], [0, 8, 3]], dtype=torch.uint8, device=device)
    assert_values(qdq.pack_codes(codes, 4), [[0x21, 0x0F], [0x80, 0x03]], torch.uint8)
    signed = np.int8([-8, 7, 1, -1, -1])
    assert_values(qdq.pack_codes(signed, 4), [0x78, 0xF1 - 256, 0x0F], torch.int8)
    assert_values(qdq.unpack_codes(np.int8([0x78, 0x0F]), 4), [-8, 7, -1, 0], torch.int8)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("dtype", BYTES, ids=dtype_name)
def test_codes_come_back(bits, dtype, device):
    lowest = -(2 ** (bits - 1)) * dtype.is_signed
    shapes = (1,), (2049,), (3, 2, 7), (5, 6), (0, 3), (3, 0)
    for shape, lay_out in itertools.product(shapes, MEMORY_LAYOUTS.values()):
        codes = torch.randint(lowest, lowest + 2**bits, shape, dtype=dtype)
        packed = qdq.pack_codes(given := lay_out(codes.to(device)), bits)
        unpacked = qdq.unpack_codes(lay_out(packed), bits, shape[-1])
        assert_same_bits((packed, unpacked), (plainly_packed(codes, bits), codes))
        assert packed.is_contiguous()
        assert unpacked.is_contiguous()
        packed.zero_()
        assert_same_bits(given, codes)
    for code in (lowest - 1, lowest + 2**bits) * (bits < 8):
        with pytest.raises(ValueError, match=rf"codes must be in {lowest}\.\."):
            qdq.pack_codes(torch.tensor([0, code], device=device).to(dtype), bits)


@each_format
@each_float
def test_identity_shows_the_dequantized_weights(format, dtype, device):
    weights = weights_of(format, 35, 96)
    weights.scale = weights.scale * 10.0 ** torch.randint(-6, 2, weights.scale.shape)
    expected, given = weights.dequantized(dtype), to_device(weights.arguments(), device)
    assert_same_bits(dequantized_by_op(weights, dtype, device), expected)
    identity = torch.eye(96, dtype=dtype, device=device)
    # One row, a tile of them and very many have a path each. A sum has no -0.0 of its own.
    for rows, columns in (identity[77], 77), (identity, ...), (identity.repeat(3, 1, 1), ...):
        shown = qdq.packed_linear(rows, **given)
        assert_same_bits(shown + 0.0, expected.T[columns].expand_as(shown) + 0.0)
    if weights.codebook is None:
        weights.scale = weights.scale.abs()
        grid = weights.scale, weights.zero_point
        groups = {"axis": [None, 0, 1][weights.scale.dim()], "block_size": weights.block_size}
        theirs = qdq.dequantize_affine(weights.codes, *grid, **groups, dtype=dtype)
        assert_same_bits(dequantized_by_op(weights, dtype, device), theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_weights_are_rounded_to_every_half_float(dtype, device):
    """From its own value, from the tie above it, and from either side of that."""
    values = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    values = values[values.isfinite()]
    ties = ((values[:-1] + values[1:]) / 2).float()
    scale = torch.cat([values.float(), -ties, ties.nextafter(ties * 0), ties.nextafter(ties + INF)])
    packed = torch.ones(len(scale), 16, dtype=torch.int8, device=device)
    for rows in 1, 2:
        x = torch.eye(16, dtype=dtype, device=device)[:rows]
        shown = qdq.packed_linear(x, packed, scale.to(device), num_bits=8)
        assert_same_bits(shown + 0.0, scale.to(dtype).expand(rows, -1) + 0.0)


@each_format
def test_dequantization_of_any_length(format, device):
    lengths = 0, 1, 2, 7, 16, 17, 2047, 2048, 2049, 4099
    for length, dtype in zip(lengths, itertools.cycle(FLOATS)):
        weights = weights_of(format, 3, length)
        assert_same_bits(dequantized_by_op(weights, dtype, device), weights.dequantized(dtype))


@each_format
def test_each_format_with_each_input(format, device):
    for input, dtype in itertools.product(INPUTS, FLOATS):
        check_random(device, format, input, 3, 9, 1100 if dtype == torch.float32 else 99, dtype)
        if dtype != torch.float64:
            check_random(device, format, input, 1, 9, 160, dtype)


# Between them, they take each way to add products.
PAIRS = [
    ("uint4_zeros", "float"),
    ("int8_tensor", "float"),
    ("int4", "blocks"),
    ("int4_rows_zeros", "per_token"),
    ("uint2_blocks_of_48", "int4_blocks"),
    ("int8_rows", "uint7"),
    ("uint8_zeros", "static_uint8"),
    ("iq4_nl", "symmetric"),
]
each_pair = pytest.mark.parametrize(("format", "input"), PAIRS)


def around(*edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


@each_pair
def test_edges_of_panels(format, input, device):
    for outputs, length in itertools.product([1, *around(8, 16, 32, 64)], [1, 18, 64]):
        check_random(device, format, input, 1 + (length == 18), outputs, length)


@each_pair
def test_edges_of_units_and_spans(format, input, device):
    for length in 2, 3, *around(16, 32, 48, 128, 256, 512, 1024, 2048), 144, 272, 528, 1040, 3077:
        check_random(device, format, input, 3, 33, length)
        if length % 16 == 0:
            check_random(device, format, input, 1, 33, length)


@each_pair
def test_each_count_of_input_rows(format, input, device):
    for rows in *range(1, 14), 16, 23, *around(64), 128, 135, 257:
        check_random(device, format, input, rows, 17, 288)


@pytest.mark.parametrize(
    ("format", "input"),
    [*PAIRS, ("uint8_tensor_zero", "per_tensor"), ("int6_long_blocks", "static")],
)
def test_rows_longer_than_a_sum(format, input, device):
    check_random(device, format, input, 2, 3, 32768 + 1043)
    check_random(device, format, input, 1, 3, 32768 + 1056)


@pytest.mark.parametrize("format", ["uint4_zeros", "int8_rows", "uint8_tensor_zero"])
def test_weights_of_several_tiles(format, device):
    weights, x = weights_of(format, 1031, 1025), torch.randn(1, 1025).double().requires_grad_()
    output, grad = (
        check_linear(device, x, weights, {}, torch.randn(1031).double()),
        x.new_ones(1031),
    )
    (grad_input,) = torch.autograd.grad(output[0], x, grad.to(device))
    assert_near_product(grad_input, grad[None], weights.dequantized(x.dtype).T)


# The greatest weight times the input's reach decides how many products int16 holds. These have
# room for thousands, for one unit and for just less, for one pair and for just less.
@pytest.mark.parametrize(
    ("highest", "reach"),
    [(1, 1), (15, 8), (15, 128), (31, 128), (32, 128), (127, 128), (128, 128)]
    + [(255, reach) for reach in (16, 17, 64, 65, 128)],
)
def test_extreme_codes_do_not_saturate(highest, reach, device):
    length, one = 2112, torch.ones(())
    codes = torch.tensor([[255], [0]], dtype=torch.uint8).repeat(1, length)
    if highest == 255:
        signed = (codes ^ 128).view(torch.int8)
        cases = [
            Weights(each, 8, one, zero) for each in (codes, signed) for zero in (None, *each[:, 0])
        ]
    else:
        levels = torch.arange(16.0).div(15).mul(highest).round()
        cases = [Weights(codes & 15, 4, one, codebook=levels - each) for each in (0, highest)]
    # Without integer kernels, only float64 holds these sums.
    dtype = torch.float32 if has_integer_kernels(device) else torch.float64
    x = torch.tensor([[-999.0], [999.0]], dtype=dtype).repeat(1, length)
    for weights, zero in itertools.product(cases, {-reach, 0, reach - 1}):
        options = STATIC | {"input_scale": 1.0, "input_zero_point": zero}
        options |= {"quant_min": -reach, "quant_max": reach - 1}
        for rows in x, x[:1]:
            check_linear(device, rows, weights, options)


@pytest.mark.parametrize("length", [32768, 32769, 70001])
def test_sums_beyond_int32(length, device):
    codes = torch.tensor([[255], [0]], dtype=torch.uint8).repeat(1, length)
    weights = Weights(codes, 8, torch.ones(2), codes[:, 0].flip(0))
    x = torch.zeros(2, length)
    x[0], x[1, -1] = 255, 255
    options = STATIC | {"input_scale": 1.0, "input_zero_point": -128}
    output = qdq.packed_linear(x.to(device), **to_device(weights.arguments(), device), **options)
    expected = torch.tensor([[length, -length], [1, -1]]) * 255.0**2
    # Equal floats are all rounded the same way as they are added up.
    rtol = 2**-22 if has_integer_kernels(device) else length * 2**-24
    torch.testing.assert_close(output.cpu(), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("input_dtype", BYTES, ids=dtype_name)
@pytest.mark.parametrize("dtype", BYTES, ids=dtype_name)
def test_sums_of_codes_are_exact(input_dtype, dtype):
    if not has_integer_kernels(torch.device("cpu")):
        pytest.skip("only the CPU kernels have integer sums")
    limits, weight_limits = torch.iinfo(input_dtype), torch.iinfo(dtype)
    shapes = [(1, 2, 1), (7, 33, 531), (65, 9, 48), (2, 2, 32768), (1, 2, 32768)]
    shapes += [(0, 3, 4), (2, 0, 4), (2, 3, 0)]
    for (rows, outputs, length), zero in itertools.product(shapes, [limits.min, 0, limits.max]):
        x = torch.randint(256, (rows, length), dtype=torch.uint8).view(input_dtype)
        weights = random_weights(outputs, length, 8, "row", dtype.is_signed, zeros=zero != 0)
        x[:1], weights.codes[:1] = limits.min + limits.max - zero, weight_limits.max
        if zero:
            weights.zero_point[:1] = weight_limits.min
        expected = ((x.double() - zero) @ weights.levels().T).long().int()
        assert_same_bits(ops._packed_sums(x, weights.codes, weights.zero_point, zero), expected)


@pytest.mark.parametrize("round_mode", ["HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO", "HALF_UP"])
@pytest.mark.parametrize("reciprocal", [False, True])
@each_float
def test_identity_shows_the_fake_quantized_input(round_mode, reciprocal, dtype, device):
    """With ties, near-ties, infinities, and groups that are zero, tiny or of one sign."""
    ties = torch.arange(-32.0, 32) + 0.5
    ties[:2] = torch.tensor([-128, 127])
    x = torch.stack([ties, ties * 0.02, ties * 0, ties * 1e-38, ties.abs(), -ties.abs(), ties])
    x[-1, 5], x[-1, 40] = INF, -INF
    x, identity = x.to(device, dtype), torch.eye(64, dtype=torch.int8, device=device)
    for name, options in list(INPUTS.items())[1:]:
        options = options | {"round_mode": round_mode, "reciprocal": reciprocal}
        *grid, rest = input_grid(x.cpu(), options)
        if options["input_range"] == "static":
            expected = qdq.fake_quantize_affine(x, *grid, **rest)
        else:
            expected = qdq.fake_quantize_dynamic(x, symmetric="symmetric" in options, **rest)[0]
        shown = qdq.packed_linear(x, identity, 1.0, num_bits=8, **options)
        assert_same_bits(shown + 0.0, expected + 0.0, name)


@pytest.mark.parametrize("lowest", [1, -300, 2**24 + 1, 2**31 - 201, -(2**31)])
def test_input_codes_far_from_zero(lowest, device):
    codes = {"quant_min": lowest, "quant_max": lowest + 200, "input_zero_point": lowest + 77}
    for format in "int4", "int8_rows":
        check_linear(device, torch.randn(3, 70), weights_of(format, 5, 70), STATIC | codes)


@each_input
def test_nan_stays_in_its_row(input, device):
    for format, rows in itertools.product(["uint4_zeros", "int8_rows"], [7, 65]):
        x, weights = torch.randn(rows, 1120), weights_of(format, 9, 1120)
        x[0, 0] = x[2, 600] = x[-1, -1] = NAN
        output = check_linear(device, x, weights, INPUTS[input])
        assert output.isnan().cpu().equal(x.isnan().any(1, keepdim=True).expand(-1, 9))


@pytest.mark.parametrize("input", ["float", "per_token"])
def test_scale_that_is_not_finite_stays_in_its_output(input, device):
    weights, x = weights_of("int4", 40, 70), torch.randn(3, 70)
    weights.scale[1, 0], weights.scale[3, -1], weights.scale[5] = NAN, INF, 0
    output = check_linear(device, x, weights, INPUTS[input])
    assert output.isfinite().any(0).tolist() == [row not in (1, 3) for row in range(40)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("bits", [4, 8])
def test_codes_after_the_end_of_a_row_do_not_overflow(dtype, bits, device):
    """They are the next row's, or padding, and at this row's scale would be infinite."""
    for length in 1, 17, 525:
        codes = torch.tensor([[15], [0]], dtype=torch.uint8).repeat(1, length)
        scale = torch.tensor([torch.finfo(dtype).max / 2, 1])
        weights = Weights(codes, bits, scale, torch.tensor([15, 1], dtype=torch.uint8))
        output = check_linear(device, torch.ones(2, length, dtype=dtype), weights, {})
        assert_values(output[:, 0], [0, 0])


@each_pair
def test_any_thread_count(format, input, device):
    x, weights = torch.randn(37, 1100), weights_of(format, 100, 1100)
    alone = check_linear(device, x, weights, INPUTS[input])
    given = to_device(weights.arguments() | {"input": x}, device) | INPUTS[input]
    for threads in thread_counts(device):
        torch.set_num_threads(threads)
        assert_same_bits(qdq.packed_linear(**given), alone)


@pytest.mark.parametrize("format", ["uint4_zeros", "int8_rows", "mxfp4", "real_levels"])
@pytest.mark.parametrize("input", ["float", "per_tensor", "blocks"])
def test_any_strides_and_leading_axes(format, input, device):
    x, bias, weights = torch.randn(2, 3, 50), torch.randn(9), weights_of(format, 9, 50)
    for lay_out, rows in itertools.product(MEMORY_LAYOUTS.values(), [x, x[0, 0]]):
        output = check_linear(device, rows, weights, INPUTS[input], bias, lay_out=lay_out)
        assert output.is_contiguous()


def test_expanded_arguments_that_are_not_written(device):
    tensors = {"input": torch.randn(3, 50), "bias": torch.randn(9)}
    given = to_device(weights_of("uint4_zeros", 9, 50).arguments() | tensors | PER_TOKEN, device)
    expanded = map_tensors(lambda tensor: tensor[:1].expand_as(tensor), given)
    dense = map_tensors(torch.Tensor.contiguous, expanded)
    assert_same_bits(qdq.packed_linear(**expanded), qdq.packed_linear(**dense))
    assert all(dense[name].equal(t) for name, t in expanded.items() if torch.is_tensor(t))


@each_input
@pytest.mark.parametrize("format", ["uint4_zeros", "int8_rows", "int8_tensor"])
def test_empty(input, format, device):
    for *shape, outputs in (0, 20, 3), (2, 0, 20, 3), (2, 0, 3), (2, 20, 0), (0, 0, 0):
        x, bias = (torch.ones(each, device=device).requires_grad_() for each in (shape, outputs))
        given = (
            to_device(weights_of(format, outputs, shape[-1]).arguments(), device) | INPUTS[input]
        )
        output = qdq.packed_linear(x, bias=bias, **given)
        assert_same_bits(output, torch.ones(*shape[:-1], outputs))
        assert_same_bits(qdq.packed_linear(x, **given), output * 0)
        expected = x * 0, bias * torch.Size(shape[:-1]).numel()
        assert_same_bits(torch.autograd.grad(output.sum(), (x, bias)), expected)


@pytest.mark.parametrize("input", ["float", "per_token"])
def test_forms_of_parameters(input, device):
    x, weights = torch.randn(3, 40), weights_of("uint4_zeros", 5, 40)
    scales, zeros = weights.scale.half().float(), weights.zero_point
    for grid in (scales, zeros[0, 0]), (scales[0, :1], zeros), (scales[0, 0], zeros[0, :1]):
        weights.scale, weights.zero_point = grid
        expected = check_linear(device, x, weights, INPUTS[input])
        given = to_device(weights.arguments() | {"input": x}, device) | INPUTS[input]
        for scale, zero_point in [
            [each.tolist() for each in grid],
            [each.numpy() for each in grid],
            (grid[0].half(), grid[1].long()),
        ]:
            output = qdq.packed_linear(**given | {"scale": scale, "zero_point": zero_point})
            assert_same_bits(output, expected)
    for block_size in 40, 41, 2**63 - 1:
        options = INPUTS[input] and PER_TOKEN | {"input_block_size": block_size}
        check_linear(device, x, random_weights(5, 40, 4, block_size), options)


def test_bias_is_rounded_to_the_inputs_dtype_and_autocast_changes_nothing(device):
    for rows in 3, 257:
        x = torch.randn(rows, 40, device=device).half().requires_grad_()
        bias = torch.randn(5, device=device).requires_grad_()
        given = to_device(weights_of("int4", 5, 40).arguments(), device)

        def results(bias_given, x=x, bias=bias, given=given):
            output = qdq.packed_linear(x, bias=bias_given, **given)
            return output, *torch.autograd.grad(output, (x, bias), output)

        expected = results(bias.half())
        with torch.autocast(device.type, torch.bfloat16):
            assert_same_bits(results(bias), expected)


@each_input
@each_float
def test_gradients_are_those_of_the_simulation(input, dtype, device):
    for format, shape in ("uint4_zeros", (2, 3, 45)), ("real_levels", (45,)):
        weights, options = weights_of(format, 7, 45), INPUTS[input]
        x, bias = (torch.randn(each).mul(2).to(device, dtype) for each in (shape, 7))
        x.view(-1)[:2] = torch.tensor([INF, NAN])
        tracked = x.requires_grad_(), bias.requires_grad_()
        output = qdq.packed_linear(
            x, bias=bias, **to_device(weights.arguments(), device), **options
        )
        grad_input, grad_bias = torch.autograd.grad(
            output, tracked, grad := torch.randn_like(output)
        )
        passes = torch.ones_like(x)
        if options:
            *grid, rest = input_grid(x.detach().cpu(), options)
            (passes,) = torch.autograd.grad(qdq.fake_quantize_affine(x, *grid, **rest), x, passes)
        assert not grad_input[passes == 0].any()
        rows = zip(grad_input.view(-1, 45), grad.view(-1, 7), passes.view(-1, 45), strict=True)
        for ours, row, mask in rows:
            assert_near_product(ours, row.cpu(), (weights.dequantized(dtype) * mask.cpu()).T)
        assert_same_bits(grad_bias, grad.view(-1, 7).sum(0))


@pytest.mark.parametrize("format", ["uint4_zeros", "mxfp4"])
def test_first_and_second_derivatives(format, device):
    given = to_device(weights_of(format, 3, 18).arguments(), device)
    x, bias = (torch.randn(each).to(device, torch.float64) for each in ((2, 18), 3))

    def function(x, bias):
        return qdq.packed_linear(x, bias=bias, **given).square()

    assert torch.autograd.gradcheck(function, (x, bias.requires_grad_()))
    assert torch.autograd.gradcheck(function, (x.requires_grad_(), bias))
    assert torch.autograd.gradgradcheck(function, (x, bias))


@pytest.mark.parametrize("input", ["static", "blocks"])
def test_double_backward_passes_straight_through(input, device):
    weights, options = weights_of("int4", 3, 40), INPUTS[input]
    x = torch.randn(2, 40, dtype=torch.float64, device=device).mul(2).requires_grad_()
    *grid, rest = input_grid(x.detach().cpu(), options)
    ours = qdq.packed_linear(x, **to_device(weights.arguments(), device), **options)
    theirs = qdq.fake_quantize_affine(x, *grid, **rest) @ weights.dequantized(x.dtype).T.to(device)

    def second(output):
        (first,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second(ours), second(theirs))


@pytest.mark.parametrize("name", ["scale", "codebook", "input_scale"])
@pytest.mark.parametrize("tracks_input", [False, True])
def test_only_input_and_bias_can_be_learned(name, tracks_input, device):
    tensors = {"input": torch.randn(2, 32), "input_scale": torch.tensor(0.1)}
    given = to_device(weights_of("mxfp4", 3, 32).arguments() | STATIC | tensors, device)
    expected, value = qdq.packed_linear(**given), given[name]
    given["input"].requires_grad_(tracks_input)
    learned = given | {name: value.clone().requires_grad_()}
    with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
        qdq.packed_linear(**learned)
    with torch.no_grad():
        assert_same_bits(qdq.packed_linear(**learned), expected)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        qdq.packed_linear(**given | {name: forward_ad.make_dual(value, value.clone())})


@pytest.mark.parametrize("name", ["packed", "scale", "codebook", "input_scale"])
def test_backward_notices_a_change_in_place(name, device):
    tensors = {"input": torch.randn(2, 32).requires_grad_(), "input_scale": torch.tensor(0.1)}
    given = to_device(weights_of("mxfp4", 3, 32).arguments() | STATIC | tensors, device)
    given[name] = given[name].clone()
    output = qdq.packed_linear(**given)
    given[name].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor"),
        ({"input": torch.ones(())}, ValueError, "input must have an axis"),
        ({"input": torch.ones(2, 32).char()}, TypeError, "input must"),
        ({"input": torch.ones(2, 33)}, ValueError, "17 bytes for an input length of 33"),
        ({"packed": torch.ones(3, 16).int()}, TypeError, "packed must"),
        ({"packed": torch.ones(16).char()}, ValueError, "packed must be a matrix"),
        ({"num_bits": 8}, ValueError, "packed must have rows of 32 bytes"),
        ({"num_bits": 9}, ValueError, r"num_bits must be in 1\.\.8"),
        ({"block_size": 0}, ValueError, "block_size must be 1 or more"),
        ({"block_size": None}, ValueError, r"scale must .* \[3\] .*, as block_size is None"),
        ({"scale": torch.ones(3)}, ValueError, r"scale must .* \[3, 2\]"),
        ({"zero_point": 128}, ValueError, "zero_point must fit the dtype of packed"),
        ({"zero_point": 0.5}, TypeError, "zero_point must"),
        ({"zero_point": [0, 0]}, ValueError, r"zero_point must .* \[3, 2\]"),
        ({"zero_point": 0, "codebook": [0.0] * 16}, ValueError, "zero_point must be None"),
        ({"codebook": [0.0] * 256}, ValueError, r"codebook must have the shape \[16\]"),
        ({"bias": torch.ones(1)}, ValueError, r"bias must have the shape \[3\]"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"input_range": "token"}, ValueError, "input_range must"),
        ({"input_range": "static"}, ValueError, "needs an input_scale"),
        (PER_TOKEN | {"input_zero_point": 0}, ValueError, "an input_zero_point"),
        (STATIC | {"input_block_size": 16}, ValueError, "input_block_size must"),
        (STATIC | {"input_scale": [1.0, 2.0]}, ValueError, "input_scale must be one value"),
        (STATIC | {"input_scale": 0.0}, ValueError, "input_scale must be positive"),
        (STATIC | {"input_zero_point": 128}, ValueError, "input_zero_point must"),
        (PER_TOKEN | {"quant_min": 127}, ValueError, "quant_min and quant_max must differ"),
    ],
)
def test_errors(changes, error, message, monkeypatch):
    monkeypatch.delenv("SHIM_DEVICE_PARAMETERS", raising=False)  # Numbers are on the host.
    given = random_weights(3, 32, 4, 16).arguments() | {"input": torch.ones(2, 32)}
    with pytest.raises(error, match=message):
        qdq.packed_linear(**given | changes)


def test_unpacking_checks_the_length():
    for bits, length in (4, 4), (4, 7), (8, 2), (4, -1):
        with pytest.raises(ValueError, match=f"for a length of {length} and num_bits={bits}"):
            qdq.unpack_codes(torch.zeros(3, dtype=torch.uint8), bits, length)
