"""Times each op on a GPU beside a device copy, torch's fake quantize and the compiled formula."""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

import formulas
import torch_qdq as qdq
from formulas import compiled
from rows import IQ4_NL, torch_per_channel, torch_per_tensor
from timing import Call
from torch_qdq.__main__ import main as print_build


@dataclass
class Row:
    name: str
    ours: Call
    bytes_moved: int  # For one pass.
    formula: Call
    fake_quantize: Call | None = None


def rows(size: int) -> Iterator[Row]:
    x = torch.randn(size, size, device="cuda")
    count, op = x.numel(), qdq.quantize_and_dequantize
    bound = torch.full((size,), 3.0, device="cuda")
    scale, low = bound / 127, -bound
    for data in x, x.bfloat16():
        ours, formula = (
            partial(op, data, low[0], bound[0]),
            compiled(formulas.given_range, data, bound[0]),
        )
        peer = partial(torch_per_tensor, data)
        yield Row(f"given, {data.dtype}", ours, 2 * data.nbytes, formula, peer)
    for name, axis, bounds in ("row", 0, bound[:, None]), ("column", 1, bound):
        ours, formula = (
            partial(op, x, low, bound, axis=axis),
            compiled(formulas.given_range, x, bounds),
        )
        yield Row(f"given, per {name}", ours, 8 * count, formula, torch_per_channel(x, axis))
    for name, grouping, data, dims in [
        ("per tensor (two passes)", {}, x, (0, 1)),
        ("per column (two passes)", {"axis": 1}, x, (0,)),
        ("per row", {"axis": 0}, x, (1,)),
        ("blocks of 32", {"axis": 1, "block_size": 32}, x.view(-1, 32), (1,)),
    ]:
        formula = compiled(formulas.observed_range, data, dims)
        yield Row(f"observed, {name}", partial(op, x, **grouping), 8 * count, formula)

    yield Row(
        "fake_quantize_affine, per column",
        partial(qdq.fake_quantize_affine, x, scale, axis=1),
        8 * count,
        compiled(formulas.fake_quantize_affine, x, scale),
        torch_per_channel(x, 1),
    )
    codes, ours = qdq.quantize_affine(x, scale[0]), partial(qdq.quantize_affine, x, scale[0])
    yield Row("quantize_affine", ours, 5 * count, compiled(formulas.quantize_affine, x, scale[0]))
    ours = partial(qdq.dequantize_affine, codes, scale, axis=0)
    yield Row(
        "dequantize_affine, per row",
        ours,
        5 * count,
        compiled(formulas.dequantize_affine, codes, scale[:, None]),
    )
    ours = partial(qdq.fake_quantize_float, x, axis=0)
    yield Row("FP8 per row", ours, 8 * count, compiled(formulas.fp8_rows, x))
    ours = partial(qdq.fake_quantize_microscaled, x)
    yield Row("MXFP4", ours, 8 * count, compiled(formulas.mx, x, "mxfp4"))
    tensor_scale = x.abs().max() / 2688
    ours = partial(qdq.fake_quantize_microscaled, x, tensor_scale, format="nvfp4")
    yield Row("NVFP4", ours, 8 * count, compiled(formulas.nvfp4, x, tensor_scale))
    entries, scales = x.new_tensor(IQ4_NL), x.view(size, -1, 32).abs().amax(2) / -127
    ours = partial(qdq.fake_quantize_codebook, x, entries, scales, axis=1, block_size=32)
    yield Row("IQ4_NL", ours, 8 * count, compiled(formulas.codebook, x, entries, scales, 1))
    table = qdq.make_table(torch.tanh, 0.02, 0, 0.01, 0).cuda()
    ours = partial(qdq.table, codes, table)
    yield Row("table, int8", ours, 2 * count, compiled(formulas.table_int8, codes, table))


def seconds_on_gpu(call: Call, rounds: int = 7, calls: int = 20) -> float:
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # Keeps the GPU busy while the first timed call is launched.
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="side of the square input")
    size = parser.parse_args().size
    if size < 32 or size % 32:
        parser.error("--size must be a positive multiple of 32")
    print_build()
    source = torch.empty(size, size, device="cuda")
    bandwidth = 2 * source.nbytes / seconds_on_gpu(partial(torch.empty_like(source).copy_, source))
    print(f"input         {size}x{size}\ndevice copy   {bandwidth / 1e9:.0f} GB/s\n")
    print("| op | time, us | of the copy's bandwidth | faster than compiled | faster than torch |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for row in rows(size):
        ours = seconds_on_gpu(row.ours)
        peers = (row.formula, row.fake_quantize)
        leads = " | ".join(f"{seconds_on_gpu(peer) / ours:.2f}" if peer else "" for peer in peers)
        share = row.bytes_moved / ours / bandwidth
        print(f"| {row.name} | {ours * 1e6:.0f} | {share:.0%} | {leads} |", flush=True)


if __name__ == "__main__":
    main()
