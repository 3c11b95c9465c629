"""Times each op on a GPU beside a device copy, torch's fake quantize and the compiled formula."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torch_qdq as qdq
from rows import torch_per_channel, torch_per_tensor
from timing import Call
from torch_qdq.__main__ import main as print_build


@dataclass
class Row:
    name: str
    ours: Call
    bytes_moved: int  # For one pass.
    formula: Call
    fake_quantize: Call | None = None


def compiled(formula: Callable[..., Tensor], *args: object) -> Call:
    torch.compiler.reset()  # Rows share formulas, which would run into the limit on recompiles.
    return partial(torch.compile(formula, fullgraph=True, dynamic=False), *args)


def given_range(x: Tensor, bound: Tensor) -> Tensor:
    step = bound / 127
    return ((x.float().clamp(-128 * step, bound) * (127 / bound)).round() * step).to(x.dtype)


def observed_range(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    step = torch.maximum(x.amin(dims, keepdim=True) / -128, x.amax(dims, keepdim=True) / 127)
    return (x * step.reciprocal()).round() * step


def to_codes(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).round().clamp(-128, 127)


def rows(size: int) -> Iterator[Row]:
    x = torch.randn(size, size, device="cuda")
    count, op = x.numel(), qdq.quantize_and_dequantize
    bound = torch.full((size,), 3.0, device="cuda")
    scale, low = bound / 127, -bound
    for data in x, x.bfloat16():
        ours, formula = partial(op, data, low[0], bound[0]), compiled(given_range, data, bound[0])
        peer = partial(torch_per_tensor, data)
        yield Row(f"given, {data.dtype}", ours, 2 * data.nbytes, formula, peer)
    for name, axis, bounds in ("row", 0, bound[:, None]), ("column", 1, bound):
        ours, formula = partial(op, x, low, bound, axis=axis), compiled(given_range, x, bounds)
        yield Row(f"given, per {name}", ours, 8 * count, formula, torch_per_channel(x, axis))
    for name, grouping, data, dims in [
        ("per tensor (two passes)", {}, x, (0, 1)),
        ("per column (two passes)", {"axis": 1}, x, (0,)),
        ("per row", {"axis": 0}, x, (1,)),
        ("blocks of 32", {"axis": 1, "block_size": 32}, x.view(-1, 32), (1,)),
    ]:
        formula = compiled(observed_range, data, dims)
        yield Row(f"observed, {name}", partial(op, x, **grouping), 8 * count, formula)

    yield Row(
        "fake_quantize_affine, per column",
        partial(qdq.fake_quantize_affine, x, scale, axis=1),
        8 * count,
        compiled(lambda: to_codes(x, scale) * scale),
        torch_per_channel(x, 1),
    )
    codes, ours = qdq.quantize_affine(x, scale[0]), partial(qdq.quantize_affine, x, scale[0])
    yield Row("quantize_affine", ours, 5 * count, compiled(lambda: to_codes(x, scale[0]).char()))
    ours = partial(qdq.dequantize_affine, codes, scale, axis=0)
    yield Row(
        "dequantize_affine, per row", ours, 5 * count, compiled(lambda: codes * scale[:, None])
    )
    table = qdq.make_table(torch.tanh, 0.02, 0, 0.01, 0, layout="tosa").cuda()
    ours = partial(qdq.table, codes, table, layout="tosa")
    yield Row("table, int8", ours, 2 * count, compiled(lambda: table[codes.int() + 128]))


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
