"""The kernel for a refined weight, against the public ops that it stands in for."""

import pytest
import torch

import torch_qdq as qdq
from layout_table import LARGE, LAYOUTS, SMALL, each_layout
from support import FLOATS, INF, NAN, assert_same_bits, thread_counts, to_device, with_memory_order
from torch_qdq._extension import native
from torch_qdq.ops.affine.dynamic import fake_quantize_refined

OPTIONS = {"quant_min": -8, "quant_max": 7, "axis": None, "block_size": None}
OPTIONS |= {"round_mode": "HALF_TO_EVEN", "reciprocal": False, "symmetric": False}
PARTS = ["offsets"], ["columns"], ["rows"], ["offsets", "rows", "columns"]


def in_steps(x, offsets, factors, *, symmetric, **options):
    if factors != (None, None):
        rows, columns = (torch.ones(1) if each is None else each for each in factors)
        x = (x.reshape(len(x), -1) * (rows[:, None] * columns)).to(x.dtype).view(x.shape)
    output, *grid = qdq.fake_quantize_dynamic(x, symmetric=symmetric, **options)
    if offsets is not None:
        grouping = {name: options[name] for name in ("axis", "block_size")}
        dtype = torch.promote_types(x.dtype, torch.float32)
        shifts = qdq.dequantize_affine(offsets * x.bool(), grid[0], dtype=dtype, **grouping)
        output = qdq.fake_quantize_affine(shifts + x, *grid, **options).to(x.dtype)
    return output, grid[0]


def check(x, parts, device, **options):
    offsets = torch.randint(-3, 4, x.shape, dtype=torch.int8) if "offsets" in parts else None
    if offsets is not None:
        offsets.view(-1)[::29], offsets.view(-1)[7::31] = 127, -128
    factors = (
        torch.randn(len(x)).exp() if "rows" in parts else None,
        torch.randn(x[0].numel()).exp() if "columns" in parts else None,
    )
    expected = in_steps(x, offsets, factors, **OPTIONS | options)
    arguments = to_device((x, offsets, factors, None, None), device)
    for threads in thread_counts(device):
        torch.set_num_threads(threads)
        actual = fake_quantize_refined(*arguments, **OPTIONS | options)
        assert_same_bits(actual, expected, f"{x.dtype}, {parts}, {threads} threads")
    torch.set_num_threads(1)


def pruned(shape, dtype):
    return (torch.randn(shape) * (torch.rand(shape) < 0.9)).to(dtype)


@each_layout(SMALL)
@pytest.mark.parametrize("dtype", FLOATS)
def test_small_layouts(layout, dtype, device):
    shape, grouping, order = LAYOUTS[layout]
    x = pruned(shape, dtype)
    check(with_memory_order(x, order) if order else x, ["offsets"], device, **grouping)
    for parts in PARTS[1:] if x.dim() and x.numel() else []:
        check(x, parts, device, **grouping)


@each_layout(LARGE)
def test_large_layouts(layout, device):
    shape, grouping, _ = LAYOUTS[layout]
    dtype = FLOATS[list(LARGE).index(layout) % len(FLOATS)]
    for each in dict.fromkeys([torch.float32, dtype]):
        check(pruned(shape, each), PARTS[-1], device, **grouping)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "options",
    [{"symmetric": True}, {"reciprocal": True}, {"round_mode": "HALF_AWAY_FROM_ZERO"}],
    ids=str,
)
def test_edge_values(dtype, options, device):
    """Some factors make an infinity of the largest value, and a zero of the smallest."""
    limits, x = torch.finfo(dtype), pruned((24, 64), dtype)
    edges = [INF, -INF, NAN, -0.0, limits.max, limits.tiny * limits.eps]
    x[:, 5] = torch.tensor(edges * 4, dtype=dtype)
    x[::5, 32:] = 0
    for parts in PARTS:
        check(x, parts, device, axis=1, block_size=32, **options)


@pytest.mark.long
@pytest.mark.skipif(native.cpu_kernels == "cuda shim", reason="only the CPU kernels stream")
@pytest.mark.parametrize("grouping", [{"axis": 1, "block_size": 32}, {"axis": 1}], ids=str)
def test_weight_that_is_written_around_the_cache(grouping, device):
    for parts in PARTS[0], PARTS[-1]:
        check(pruned((4100, 1024), torch.float32), parts, device, **grouping)


@pytest.mark.parametrize(
    ("x", "factors", "message"),
    [
        (torch.ones(3, 4), (torch.ones(4), None), r"row_factors must have shape \[3\]"),
        (torch.ones(3, 4, 2), (None, torch.ones(4)), r"column_factors must have shape \[8\]"),
        (torch.ones(4, 3).T, (torch.ones(3), None), "input must be contiguous"),
    ],
)
def test_factors_must_fit(x, factors, message):
    with pytest.raises(ValueError, match=message):
        fake_quantize_refined(x, None, factors, None, None, **OPTIONS)
