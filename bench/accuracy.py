"""What `refine` wins back on real models, on data that it has not seen. Prints Markdown."""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import torch_qdq as qdq

sys.path.append(str(Path(__file__).parent.parent / "examples"))

GPT2 = "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET = "microsoft/resnet-50"
BLOCKS = {"weights": qdq.WeightSpec(4, block_size=32, full_range=True), "activations": None}
ENDS = {"resnet.embedder": 8, "classifier": 8}

# Each has a model, a description and the options of `prepare`.
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gpt2-8": (GPT2, "8-bit weights and activations", {}),
    "gpt2-4": (GPT2, "4-bit blocks of 32", BLOCKS),
    "smol-8": (SMOL, "8-bit weights and activations", {}),
    "smol-4": (SMOL, "4-bit blocks of 32", BLOCKS),
    "resnet-4": (
        RESNET,
        "4-bit weights; first and last layer at 8",
        {"weights": 4, "activations": None, "overrides": ENDS},
    ),
}


def load(name: str, texts: list[Path], images: list[Path]) -> tuple[nn.Module, Any, Any]:
    """The model, batches to calibrate and refine on, and others."""
    import hugging_face
    import samples

    torch.manual_seed(0)
    if name == RESNET:
        model, batches = hugging_face.load(name, images, 48)
        return qdq.fold_batch_norm(model, batches[0]), batches[:32], batches[32:]
    model = transformers.AutoModelForCausalLM.from_pretrained(name).float().eval()
    batches = samples.text_batches(transformers.AutoTokenizer.from_pretrained(name), texts, 32, 256)
    return model, batches[::2], batches[1::2]


def row(case: str, texts: list[Path], images: list[Path]) -> str:
    from hugging_face import quality

    name, settings, options = CASES[case]
    model, calibration, test = load(name, texts, images)
    quantized = qdq.calibrate(qdq.prepare(model, **options), calibration)
    before, start = quality(quantized, model, test), time.perf_counter()
    qdq.refine(quantized, calibration)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    results = quality(model, model, test), before, quality(quantized, model, test)
    measure, figures = before.rpartition(" ")[0], [each.split()[-1] for each in results]
    cells = name, settings, measure, *figures, f"{seconds:.0f}", f"{peak * 1024 / 1e9:.1f}"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"{', '.join(CASES)}; the default is all")
    parser.add_argument("--texts", type=Path, nargs="+", default=[], help="UTF-8 files")
    parser.add_argument("--images", type=Path, nargs="+", default=[])
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.cases if each not in CASES]:
        parser.error(f"{unknown[0]} is none of the cases: {', '.join(CASES)}")
    print("| Model | Settings | Measure | Float | Calibrated | Refined | Seconds | Peak GB |")
    print("| --- | --- | --- |" + " ---: |" * 5)
    for case in arguments.cases or CASES:
        # A process for each, so that each has a peak of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(row, case, arguments.texts, arguments.images).result(), flush=True)


if __name__ == "__main__":
    main()
