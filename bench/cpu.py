"""Times each op beside the memory floor and torch's fake quantize."""

import argparse

import torch

from rows import sections
from timing import keep_freed_memory, time_in_turns
from torch_qdq.__main__ import main as print_build


def print_table(size: int) -> None:
    for title, rows in sections(size).items():
        print(f"\n| {title:<44} | time, us | over floor | faster than torch |")
        print(f"| {'-' * 44} | -------: | ---------: | ----------------: |")
        for row in rows:
            ours, floor, *peer = time_in_turns([*filter(None, (row.ours, row.floor, row.peer))])
            lead = f"{peer[0] / ours:.1f}" if peer else ""
            print(f"| {row.name:<44} | {ours * 1e6:8.0f} | {ours / floor:10.2f} | {lead:>17} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="side of the square input")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if arguments.size < 128 or arguments.threads < 1:
        parser.error("--size must be at least 128 and --threads at least 1")

    keep_freed_memory()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    print_build()
    print(f"input         {arguments.size}x{arguments.size}, float32 unless stated")
    print_table(arguments.size)


if __name__ == "__main__":
    main()
