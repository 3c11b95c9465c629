"""Every op against the plain reference, in every layout, at sizes that use threads too."""

import pytest
import torch

import reference
import torch_qdq as qdq
from layout_table import LARGE, SMALL, each_layout, samples_in
from op_table import DIFFERENTIABLE_OPS, OPS, each_op, each_op_and_dtype, random_data
from support import assert_gradients_match, assert_same_bits, gradients, thread_counts


def check_forward(op, sample, device):
    expected = sample(op.reference)
    for threads in thread_counts(device):
        torch.set_num_threads(threads)
        assert_same_bits(sample.to(device)(op.function), expected, f"{sample}, {threads} threads")
    torch.set_num_threads(1)


def check_backward(op, sample, device):
    tracked = op.requiring_grad(sample.to(device))
    output = tracked(op.function)
    grad = torch.randn(output.shape).to(output.dtype)
    results = []
    for threads in thread_counts(device):
        torch.set_num_threads(threads)
        results.append(gradients(output, tracked.args, grad.to(device)))
    torch.set_num_threads(1)
    expected = op.reference_gradients(grad, *sample.args, **sample.kwargs)
    assert_gradients_match(results[0], expected, sample)
    for result in results[1:]:
        assert_same_bits([*result.values()], [*results[0].values()], sample)


@each_op_and_dtype()
def test_forward_in_small_layouts(op, dtype, device):
    for layout in SMALL:
        for sample in samples_in(layout, op, dtype):
            check_forward(op, sample, device)


@each_op_and_dtype(DIFFERENTIABLE_OPS)
def test_backward_in_small_layouts(op, dtype, device):
    for layout in SMALL:
        for sample in samples_in(layout, op, dtype):
            check_backward(op, sample, device)


def in_turn(op, dtype, layout):
    """The usual dtype, and one other that changes with the layout."""
    for each in dict.fromkeys([dtype, op.dtypes[list(LARGE).index(layout) % len(op.dtypes)]]):
        yield from samples_in(layout, op, each)


@each_layout(LARGE)
@each_op()
def test_forward_in_large_layouts(op, dtype, layout, device):
    for sample in in_turn(op, dtype, layout):
        check_forward(op, sample, device)


@each_layout(LARGE)
@each_op(DIFFERENTIABLE_OPS)
def test_backward_in_large_layouts(op, dtype, layout, device):
    for sample in in_turn(op, dtype, layout):
        check_backward(op, sample, device)


@each_op_and_dtype()
def test_every_tail_length(op, dtype, device):
    for length in range(1, 35):
        sample = next(op.samples(dtype, (3, length), **({"axis": 0} if op.grouping else {})))
        assert_same_bits(sample.to(device)(op.function), sample(op.reference), sample)


@each_op([op for op in OPS if op.grouping])
def test_every_length_of_short_rows(op, dtype, device):
    """More rows than lanes, as the last few take another loop."""
    for length in range(2, 66):
        sample = next(op.samples(dtype, (19, length), axis=0))
        assert_same_bits(sample.to(device)(op.function), sample(op.reference), sample)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_widens_exactly(dtype, device):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    zeros = torch.zeros(values.shape, dtype=torch.int8)
    difference = qdq.numeric_verify(zeros.to(device), values.to(device), debug_mode=True)
    assert_same_bits(difference, 0 - values.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_round_to_even_around_every_tie(dtype, device):
    halves = torch.arange(2**15).short().view(dtype)
    halves = halves[halves.isfinite()].double()
    above_largest = 2 * halves[-1:] - halves[-2:-1]
    ties = ((halves + torch.cat([halves[1:], above_largest])) / 2).float()
    scales = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    codes = torch.tensor([[1], [-1]], dtype=torch.int8).expand(2, len(scales))
    result = qdq.dequantize_affine(codes.to(device), scales.to(device), axis=1, dtype=dtype)
    assert_same_bits(result, (codes * scales).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("round_mode", reference.ROUND)
def test_rounding_around_ties_of_every_size(round_mode, dtype, device):
    sizes = 2.0 ** torch.arange(31, dtype=dtype)
    ties = torch.cat([sizes - 1.5, sizes - 0.5, sizes + 0.5, sizes + 1])
    near = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    x = torch.cat([near, -near])
    codes = qdq.quantize_affine(x.to(device), 1.0, 0, torch.int32, round_mode=round_mode)
    assert_same_bits(codes, reference.ROUND[round_mode](x).int())


@pytest.mark.parametrize("reciprocal", [False, True])
@pytest.mark.parametrize("round_mode", reference.ROUND)
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(torch.int8, -128, 127), (torch.uint8, 0, 255), (torch.int8, -7, 7)]
)
def test_lone_value_near_a_tie(dtype, low, high, round_mode, reciprocal, device):
    """The CPU estimates byte codes. A row has one doubtful value, as another could hide a miss."""
    rows = 20_000
    # From the least denormal to the largest float32.
    scale = torch.randint(1, 0x7F800000, (rows,), dtype=torch.int32).view(torch.float32)
    zero_point = torch.randint(low, high + 1, (rows,))
    zero_point[::3], zero_point[1::3] = low, high  # These leave the most steps to err in.
    tie = (torch.randint(low - 2, high + 2, (rows,)) - zero_point + 0.5) * scale
    value = (tie.view(torch.int32) + torch.randint(-6, 7, (rows,)).int()).view(torch.float32)
    far = torch.tensor([torch.nan, torch.inf, 300, 2**15 - 200, 2**15, 2**16 + 3, 2**31, 1e30])
    value[:1600] = torch.cat([far, -far]).repeat(100) * scale[:1600]

    options = {"axis": 0, "round_mode": round_mode, "reciprocal": reciprocal}
    options |= {"quant_min": low, "quant_max": high}
    column = torch.randint(131, (rows, 1))
    x = torch.zeros(rows, 131).scatter_(1, column, value[:, None])
    code = reference.quantize_affine(value[:, None], scale, zero_point, dtype, **options)
    expected = zero_point[:, None].to(dtype).repeat(1, 131).scatter_(1, column, code)
    arguments = [each.to(device) for each in (x, scale, zero_point)]
    assert_same_bits(qdq.quantize_affine(*arguments, dtype, **options), expected)


@pytest.mark.parametrize("share", [0.001, 0.01, 1])
def test_ties_among_other_values(share, device):
    for length in 255, 256, 257, 100_003:
        x = torch.randn(length) * 20
        x = torch.where(torch.rand(length) < share, x.floor() + 0.5, x) * 0.3
        expected = reference.quantize_affine(x, torch.tensor(0.3), torch.tensor(5))
        assert_same_bits(qdq.quantize_affine(x.to(device), 0.3, 5), expected)


@pytest.mark.parametrize("layout", ["litert", "tosa"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.int8, 256), (torch.int16, 513)])
def test_table_on_every_code(dtype, size, layout, device):
    codes = torch.arange(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1).to(dtype)
    entries = random_data((size,), dtype)
    result = qdq.table(codes.to(device), entries.to(device), layout=layout)
    assert_same_bits(result, reference.table(codes, entries, layout=layout))


@each_layout([name for name, (_, grouping, _) in LARGE.items() if "block_size" not in grouping])
def test_verify_counts_each_mismatch_once(layout, device):
    shape, grouping, _ = LARGE[layout]
    codes = torch.zeros(shape, dtype=torch.int8, device=device)
    is_wrong = torch.rand(shape, device=device) < 0.5
    scales = torch.ones(reference.Groups(codes, **grouping).shape)
    with pytest.raises(RuntimeError, match=f"Mismatch in {int(is_wrong.sum())} of "):
        qdq.numeric_verify(codes, is_wrong * 6.0, scales, **grouping)
