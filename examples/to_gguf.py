"""Takes a language model from its name to a 4-bit GGUF file, and has llama.cpp answer a prompt."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_qdq as qdq
from samples import training_and_test_text


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--texts", nargs="*", type=Path, default=[], help="like the model's input")
    parser.add_argument("--passages", type=int, default=16, help="of 256 tokens, to refine on")
    parser.add_argument("--weights", default="iq4_nl", choices=["q8_0", "q4_0", "iq4_nl", "mxfp4"])
    parser.add_argument("--output", type=Path, default=Path("model.gguf"))
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--converter", default=shutil.which("convert_hf_to_gguf.py"))
    parser.add_argument("--llama-cli", default="llama-cli")
    options = parser.parse_args()
    if not (options.converter and Path(options.converter).is_file()):
        parser.error("--converter must be the path of llama.cpp's convert_hf_to_gguf.py")
    if not shutil.which(options.llama_cli):
        parser.error("--llama-cli must be the path of llama.cpp's llama-cli")
    return options


def main() -> None:
    options = arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    batches, test = training_and_test_text(tokenizer, options.texts, options.passages, 4, 256)

    with tempfile.TemporaryDirectory() as folder:
        template = Path(folder, "float.gguf")
        for each in model, tokenizer:
            each.save_pretrained(folder)
        converting = [sys.executable, options.converter, folder, "--outfile", template]
        subprocess.run([*converting, "--outtype", "f16"], check=True)

        print(f"Perplexity in float: {perplexity(model, test):.2f}")
        quantized = qdq.prepare(model, target="gguf", weights=options.weights, activations=None)
        print(f"Rounded to nearest: {perplexity(quantized, test):.2f}")
        qdq.refine(quantized, batches)
        print(f"Refined: {perplexity(quantized, test):.2f}")
        qdq.export_gguf(quantized, options.output, template=template)

    print(f"{options.output} has {options.output.stat().st_size / 1e6:.1f} MB", flush=True)
    asking = [options.llama_cli, "--model", options.output, "--prompt", options.prompt]
    subprocess.run([*asking, "--single-turn", "--temp", "0", "--predict", "64"], check=True)


@torch.no_grad()
def perplexity(model: torch.nn.Module, batches: list[torch.Tensor]) -> float:
    return float(torch.stack([model(each, labels=each).loss for each in batches]).mean().exp())


if __name__ == "__main__":
    main()
