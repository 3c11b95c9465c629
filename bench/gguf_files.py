"""Our GGUF files beside those of llama-quantize with an importance matrix, all run by llama.cpp.

Both tools calibrate on the same tokens. The JSON file has lists of passages under "calibration"
and "test". Python's reference manual serves as text of another kind.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llama_cpp
import torch_qdq as qdq

CONTEXT = 512


def sizes(chunks: int) -> tuple[object, ...]:
    options = "--ctx-size", CONTEXT, "--batch-size", CONTEXT, "--chunks", chunks
    return *options, "--threads", torch.get_num_threads(), "--no-escape"


def measured(file: Path, logits: Path, chunks: int) -> tuple[float, float]:
    """The KL divergence from the float model's logits, and the perplexity."""
    options = "--kl-divergence", "--kl-divergence-base", logits, *sizes(chunks)
    output = llama_cpp.run("llama-perplexity", "-m", file, *options)
    patterns = r"Mean\s+KLD:\s+(\S+)", r"Mean PPL\(Q\)\s+:\s+(\S+)"
    divergence, perplexity = (float(re.findall(each, output)[0]) for each in patterns)
    return divergence, perplexity


def compare(options: argparse.Namespace, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    passages = json.loads(options.passages.read_bytes())
    texts = {name: "\n".join(passages[name]) for name in ("calibration", "test")}
    # Some of each topic, as neighbouring ones repeat each other.
    texts["manual"] = "\n".join(text[:1000] for _, text in sorted(topics.items()))
    tokens = {}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
        tokens[name] = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    batches = tokens["calibration"][: options.calibration * CONTEXT].view(-1, 1, CONTEXT).unbind()

    template, matrix = folder / "float.gguf", folder / "importance.gguf"
    for each in model, tokenizer:
        each.save_pretrained(folder / "model")
    llama_cpp.convert({folder / "model": template}, "f32")
    source = "-m", template, "-f", folder / "calibration"
    llama_cpp.run("llama-imatrix", *source, "-o", matrix, *sizes(options.calibration))
    logits = {name: folder / f"{name}.logits" for name in ("test", "manual")}
    for name, file in logits.items():
        source = "-m", template, "-f", folder / name, "--kl-divergence-base", file
        llama_cpp.run("llama-perplexity", *source, *sizes(options.test))

    def show(title: str, file: Path, *more: str) -> None:
        (test, perplexity), (manual, _) = (measured(file, f, options.test) for f in logits.values())
        cells = f"{file.stat().st_size / 1e6:.1f}", f"{test:.4f}", f"{manual:.4f}"
        print(f"| {title}", *cells, f"{perplexity:.3f}", *more, sep=" | ", end=" |\n", flush=True)

    print("| File | MB | KL, test | KL, manual | Perplexity | Predicted | Seconds |")
    for format in options.formats:
        name, file = format.upper(), folder / "quantized.gguf"
        llama_cpp.run("llama-quantize", "--imatrix", matrix, template, file, name)
        show(f"`llama-quantize` {name}", file)

        start = time.perf_counter()
        quantized = qdq.prepare(model, target="gguf", weights=format, activations=None)
        qdq.export_gguf(qdq.refine(quantized, batches), file, template=template)
        seconds = time.perf_counter() - start
        predicted = llama_cpp.predicted_perplexity(quantized, tokens["test"], CONTEXT, options.test)
        show(f"torch_qdq {name}", file, f"{predicted:.3f}", f"{seconds:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=["q4_0", "iq4_nl"])
    parser.add_argument("--calibration", type=int, default=16, help=f"chunks of {CONTEXT} tokens")
    parser.add_argument("--test", type=int, default=16, help="the same, for each text")
    options = parser.parse_args()
    if reason := llama_cpp.missing():
        raise SystemExit(reason)
    with tempfile.TemporaryDirectory() as folder:
        compare(options, Path(folder))


if __name__ == "__main__":
    main()
