"""Times the ops beside their peers and the memory floor. Prints Markdown and draws a chart."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from torch_qdq.__main__ import main as print_build

SIZES = (256, 1024, 4096)
Result = dict[str, Any]


def measure(name: str, sizes: Iterable[int], threads: int) -> list[Result]:
    """In a new process, as TensorFlow's threads can be set only once."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "results.json"
        command = [sys.executable, Path(__file__).with_name("measure.py"), name, output]
        command += ["--threads", str(threads), "--sizes", *map(str, sizes)]
        quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
        run = subprocess.run(command, env=quiet, stderr=subprocess.PIPE, text=True)
        if run.returncode != 0:
            sys.exit(run.stderr)
        return json.loads(output.read_text())


def fastest_peer(result: Result) -> str:
    return min(result["leads"], key=result["leads"].get)


def lead(result: Result) -> float:
    return min(result["leads"].values())


def over_floor(result: Result) -> str:
    return f"{result['ours'] / result['floor']:.2f}"


def by_row(results: list[Result]) -> dict[str, list[Result]]:
    names = dict.fromkeys(result["row"] for result in results)
    return {name: [result for result in results if result["row"] == name] for name in names}


def print_table(title: str, columns: list[str], rows: Iterable[Iterable[str]]) -> None:
    print(f"\n### {title}\n")
    for cells in columns, ["---", *["---:"] * (len(columns) - 1)], *rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def print_peers(title: str, results: list[Result]) -> None:
    sizes = dict.fromkeys(result["size"] for result in results)
    print_table(
        title,
        ["Row", *(f"Lead at {size}" for size in sizes), "Over the floor"],
        (
            [
                name,
                *(f"{lead(cell):.2f} ({fastest_peer(cell)})" for cell in cells),
                ", ".join(map(over_floor, cells)),
            ]
            for name, cells in by_row(results).items()
        ),
    )
    leads = list(map(lead, results))
    print(
        f"\nThe geometric mean of the lead is {statistics.geometric_mean(leads):.2f}. "
        f"{sum(each < 0.95 for each in leads)} of {len(leads)} cells are behind by more than 5%."
    )


def draw_chart(results: list[Result], threads: int, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = by_row(results)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, (size, marker) in enumerate(zip(SIZES, "os^", strict=True)):
        leads = [lead(cells[index]) for cells in rows.values()]
        axes.plot(leads, list(rows), marker, label=f"{size}x{size}")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel(f"torch_qdq's speed over the fastest peer's, {threads} threads")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(SIZES), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def print_small_floats(threads: int, *, with_torchao: bool) -> None:
    name = "small_floats_with_torchao" if with_torchao else "small_floats"
    results = measure(name, [1024], threads)
    peers = list(results[0]["leads"])
    print_table(
        "Small floats, 1024x1024",
        ["Row", "Time, us", "Over the floor", *(f"Lead over {peer}" for peer in peers)],
        (
            [
                r["row"],
                f"{r['ours'] * 1e6:.0f}",
                over_floor(r),
                *(f"{r['leads'][peer]:.1f}" if peer in r["leads"] else "" for peer in peers),
            ]
            for r in results
        ),
    )


def print_codebook(threads: int) -> None:
    results = measure("codebook", [1024, 4096], threads)
    print_table(
        "Codebooks in blocks of 32",
        [
            "Row",
            "Size",
            "Time, us",
            "Over a copy",
            *(f"Lead over {p}" for p in results[0]["leads"]),
        ],
        (
            [
                r["row"],
                str(r["size"]),
                f"{r['ours'] * 1e6:.0f}",
                over_floor(r),
                *(f"{each:.1f}" for each in r["leads"].values()),
            ]
            for r in results
        ),
    )


def print_torch_only(threads: int) -> None:
    print_table(
        "Other modes and layouts, 1024x1024",
        ["Row", "Time, us", "Over the floor", "Lead over torch's fake quantize"],
        (
            [
                r["row"],
                f"{r['ours'] * 1e6:.0f}",
                over_floor(r),
                f"{lead(r):.1f}" if r["leads"] else "",
            ]
            for r in measure("torch", [1024], threads)
        ),
    )
    for title, column, name, size in [
        (
            "`nn.FakeQuantize` with a dynamic range, 1024x1024",
            "Time over `quantize_and_dequantize`",
            "modules",
            1024,
        ),
        ("One element", "Time over torch's fake quantize", "overhead", 1),
        ("Compiled `q(relu(x)) + x`, 2048x2048", "Time over the plain formula", "fusion", 2048),
    ]:
        results = measure(name, [size], threads)
        print_table(title, ["Row", column], ([r["row"], over_floor(r)] for r in results))
    print_table(
        "Ten times 4096x4096",
        ["Row", "Time over that of 4096x4096", "Peak memory beyond the output, KiB"],
        (
            [r["row"], over_floor(r), str(r["extra_kib"])]
            for r in measure("scaling", [4096], threads)
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-only", action="store_true", help="leave out the other runtimes")
    parser.add_argument("--small-floats", action="store_true", help="time only FP8, MX and NVFP4")
    parser.add_argument("--codebook", action="store_true", help="time only fake_quantize_codebook")
    parser.add_argument("--chart", type=Path, default=Path("build/performance.png"))
    parser.add_argument("--threads", type=int, default=min(2, torch.get_num_threads()))
    arguments = parser.parse_args()
    threads = arguments.threads
    if threads < 1:
        parser.error("--threads must be at least 1")

    print_build()
    if arguments.codebook:
        print_codebook(threads)
        return
    print_small_floats(threads, with_torchao=not arguments.torch_only)
    if arguments.small_floats:
        return
    print_codebook(threads)
    print_torch_only(threads)
    if arguments.torch_only:
        return
    results = measure("peers", SIZES, threads)
    print_peers(f"Beside the fastest peer, {threads} threads", results)
    draw_chart(results, threads, arguments.chart)


if __name__ == "__main__":
    main()
