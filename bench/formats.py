"""A language model's perplexity with its weights in each format. Prints Markdown."""

import argparse
import sys
from pathlib import Path
from typing import Any

import transformers

import torch_qdq as qdq

sys.path.append(str(Path(__file__).parent.parent / "examples"))

# Each has the bits of a weight, with those of its block's scale, and prepare's `weights`.
FORMATS: dict[str, tuple[float, Any]] = {
    "int8, a scale for each channel": (8, 8),
    "FP8 (e4m3), a scale for each channel": (8, "e4m3"),
    "int4, a float32 scale for each 32": (4 + 32 / 32, qdq.WeightSpec(4, block_size=32)),
    "MXFP4": (4 + 8 / 32, "mxfp4"),
    "NVFP4": (4 + 8 / 16, "nvfp4"),
}


def main() -> None:
    import samples
    from hugging_face import quality

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="or a folder")
    parser.add_argument("--texts", type=Path, nargs="+", default=[], help="UTF-8 files")
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    batches = samples.text_batches(tokenizer, arguments.texts, 32, 256)[1::2]
    head = next(
        name for name, each in model.named_modules() if each is model.get_output_embeddings()
    )

    def perplexity(weights: Any, overrides: Any) -> str:
        quantized = qdq.prepare(model, weights=weights, activations=None, overrides=overrides)
        return quality(quantized, model, batches).split()[-1]

    print(f"| Weights | Bits for each | `{head}` in float | Every layer |")
    print("| --- |" + " ---: |" * 3)
    for name, (bits, weights) in {"float32": (32, None), **FORMATS}.items():
        figures = [perplexity(weights, overrides) for overrides in ({head: None}, None)]
        print(f"| {name} | {bits:g} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
