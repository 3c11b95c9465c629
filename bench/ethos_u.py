"""Compiles a .tflite file for an Ethos-U with Arm's Vela."""

import csv
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

U55, U85 = "ethos-u55-128", "ethos-u85-256"


class Compiled(NamedTuple):
    on_cpu: int  # How many ops Vela leaves there.
    cycles: int


def compiled(path: Path, accelerator: str = U55) -> Compiled:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--accelerator-config", accelerator, "--output-dir", folder]
        command = [sys.executable, "-m", "ethosu.vela", str(path), *options]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        (summary,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
    (on_cpu,) = re.findall(r"CPU operators = (\d+)", printed)
    return Compiled(int(on_cpu), int(summary["cycles_total"]))
