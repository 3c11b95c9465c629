"""Exports a language model in each scheme of compressed-tensors, and loads it with transformers.

python bench/vllm_folders.py [model] [--refine METHOD ...] [--schemes NAME ...]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_qdq as qdq
from torch_qdq import ActivationSpec, WeightSpec

SCHEMES: dict[str, tuple[Any, Any]] = {
    "W4A16": (4, None),
    "W4A16, asymmetric": (WeightSpec(4, block_size=64, symmetric=False), None),
    "W8A16": (8, None),
    "W8A8": (8, 8),
    "W8A8, static": (8, ActivationSpec(symmetric=True)),
    "FP8": ("e4m3", "e4m3"),
    "FP8, static": (WeightSpec(format="e4m3", per_channel=False), ActivationSpec(format="e4m3")),
    "NVFP4A16": ("nvfp4", None),
    "NVFP4": ("nvfp4", "nvfp4"),
    "MXFP4A16": ("mxfp4", None),
    "MXFP4": ("mxfp4", "mxfp4"),
}
LENGTH = 128


@torch.no_grad()
def compare(quantized: Any, test: torch.Tensor, exact: torch.Tensor) -> str:
    with tempfile.TemporaryDirectory() as folder:
        qdq.export_compressed_tensors(quantized, folder)
        size = sum(each.stat().st_size for each in Path(folder).iterdir())
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        ours, theirs = (each(test).logits.float() for each in (quantized, loaded))
        unequal = sum(
            int((loaded.get_submodule(name).weight != layer.simulated_parameters()[0]).sum())
            for name, layer in quantized.named_modules()
            if isinstance(layer, qdq.nn.QuantizedLayer)
        )
    share = (theirs - ours).norm() / (ours - exact).norm()
    divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - ours.log_softmax(-1))).sum(-1).mean()
    return f"{size / 1e6:.0f} | {divergence:.4f} | {unequal} | {share:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--refine", nargs="+", metavar="METHOD")
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.model)(topics["execmodel"], return_tensors="pt")
    test, *batches = tokens.input_ids[:, : 5 * LENGTH].split(LENGTH, 1)

    print("| Scheme | dtype | MB | KL | Unequal weights | Logits' difference over the error |")
    for dtype in torch.bfloat16, torch.float32:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        exact = model(test).logits.detach().float()
        for name in (each for each in args.schemes if "FP4" not in each or dtype == torch.bfloat16):
            weights, activations = SCHEMES[name]
            quantized = qdq.prepare(model, target="vllm", weights=weights, activations=activations)
            if "static" in name or name == "NVFP4":
                qdq.calibrate(quantized, batches)
            if args.refine:
                qdq.refine(quantized, batches, methods=args.refine)
            print(f"| {name} | {dtype} | {compare(quantized, test, exact)} |", flush=True)


if __name__ == "__main__":
    main()
