"""Takes one set of measurements in one process, and writes them as JSON. cpu.py runs this."""

import argparse
import json
import resource
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import formulas
import torch_qdq as qdq
from rows import BOUND, SCALE, Row, codebook_rows, into_buffer, module_rows, torch_rows
from small_float_rows import small_float_rows
from timing import time_in_turns

PREALLOCATED = {"LiteRT", "ONNX Runtime"}  # These write to buffers that are bound beforehand.


def _as_array(result: Any) -> np.ndarray[Any, Any]:
    result = result() if callable(result) else result
    if isinstance(result, Tensor):
        result = (result.int_repr() if result.is_quantized else result.detach()).float()
    return np.asarray(result).astype(np.float32).flatten()


def measure(row: Row, size: int) -> dict[str, Any]:
    for name, peer in row.peers.items():
        distance = np.abs(_as_array(peer()) - _as_array(row.ours())).max()
        if not distance <= row.step * 1.001:
            sys.exit(f"{row.name}: {name} is {distance} from our result, but may be {row.step}")
    calls = {"ours": row.ours, "floor": row.floor, **row.peers}
    if not PREALLOCATED.isdisjoint(row.peers):
        calls["ours with out="] = into_buffer(row.ours)
    times = dict(zip(calls, time_in_turns(list(calls.values())), strict=True))
    leads = {
        name: times[name] / times["ours with out=" if name in PREALLOCATED else "ours"]
        for name in row.peers
    }
    return {"row": row.name, "size": size, "leads": leads} | times


def _rows_with_peers(x: Tensor) -> Iterator[Row]:
    import tensorflow as tf  # Only these rows need the peers.

    tf.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())
    from peer_rows import peer_rows

    return peer_rows(x)


def _overhead_rows(x: Tensor) -> Iterator[Row]:
    """The floor is torch's fake quantize."""
    op, bounds = torch.ops.torch_qdq.quantize_and_dequantize, torch.tensor([-BOUND, BOUND])
    for name, ours in {
        "raw op": partial(op.default, x, *bounds),
        "function, with tensors": partial(qdq.quantize_and_dequantize, x, *bounds),
        "function, with numbers": partial(qdq.quantize_and_dequantize, x, -BOUND, BOUND),
        "function, with two options": partial(qdq.quantize_and_dequantize, x, num_bits=4, axis=0),
        "fake_quantize_affine, with numbers": partial(qdq.fake_quantize_affine, x, SCALE, 0),
    }.items():
        yield Row(
            name, ours, partial(torch.fake_quantize_per_tensor_affine, x, SCALE, 0, -128, 127)
        )


def _fusion_rows(x: Tensor) -> Iterator[Row]:
    """The floor is the plain formula, compiled in the same way."""
    scale = torch.full((len(x),), SCALE)
    for name, ours, plain in [
        (
            "quantize_and_dequantize",
            lambda x: qdq.quantize_and_dequantize(x.relu(), -BOUND, BOUND) + x,
            lambda x: formulas.given_range(x.relu(), BOUND) + x,
        ),
        (
            "fake_quantize_affine per column",
            lambda x: qdq.fake_quantize_affine(x.relu(), scale, axis=1) + x,
            lambda x: formulas.fake_quantize_affine(x.relu(), scale) + x,
        ),
    ]:
        yield Row(name, formulas.compiled(ours, x), formulas.compiled(plain, x))


def measure_scaling(size: int) -> Iterator[dict[str, Any]]:
    """Ours is on ten times the rows of the floor. The peak is what a call adds to the process."""
    large = torch.randn(10 * size, size)
    ops = {
        name: partial(qdq.quantize_and_dequantize, **options)
        for name, options in {
            "given range": {"input_min": -BOUND, "input_max": BOUND},
            "observed range, per row": {"axis": 0},
            "observed range, per column": {"axis": 1},
            "observed range, per block of 32": {"axis": 1, "block_size": 32},
        }.items()
    }
    large.neg()  # Raises the peak by one output, so that it then shows anything more.
    room = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peaks = {}
    for name, op in ops.items():
        op(large)
        peaks[name] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - room
    for name, op in ops.items():
        row = Row(name, partial(op, large), partial(op, large[:size]))
        yield measure(row, size) | {"extra_kib": peaks[name]}


SETS: dict[str, Callable[[Tensor], Iterator[Row]]] = {
    "peers": _rows_with_peers,
    "torch": torch_rows,
    "small_floats": partial(small_float_rows, with_torchao=False),
    "small_floats_with_torchao": partial(small_float_rows, with_torchao=True),
    "codebook": codebook_rows,
    "modules": module_rows,
    "overhead": _overhead_rows,
    "fusion": _fusion_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=[*SETS, "scaling"])
    parser.add_argument("output", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", required=True)
    parser.add_argument("--threads", type=int, required=True)
    arguments = parser.parse_args()

    warnings.simplefilter("ignore")  # Of peers that are deprecated.
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    results: list[dict[str, Any]] = []
    for size in arguments.sizes:
        if arguments.set == "scaling":
            results += measure_scaling(size)
        else:
            results += (measure(row, size) for row in SETS[arguments.set](torch.randn(size, size)))
    arguments.output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
