"""The size, loading and speed of a converted language model. Prints Markdown."""

import argparse
import copy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_qdq as qdq
from timing import time_in_turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [{"role": "user", "content": "Explain what quantization of a neural network is."}]
NEW_TOKENS = 64
ENDS = {name: {"weights": 8} for name in ("model.embed_tokens", "lm_head")}

# Prints by how many kB loading and one token raise the peak of a new process's resident memory.
LOAD = """
import sys, torch, torch_qdq
from transformers import AutoModelForCausalLM, LlamaForCausalLM
def status(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0])
before = status("VmRSS:")
with torch.no_grad():
    AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.tensor([[1]]))
print(status("VmHWM:") - before)
"""


def converted(model: Any, activations: Any) -> Any:
    weights = qdq.WeightSpec(4, block_size=32)
    options = {"activations": activations, "embeddings": True, "overrides": ENDS}
    return qdq.convert(qdq.prepare(model, weights=weights, **options))


@torch.no_grad()
def saved_and_loaded(model: Any, prompt: Any) -> tuple[Any, float, float]:
    """The loaded model, and in MB the folder's size and the peak memory of loading."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        size = sum(each.stat().st_size for each in Path(folder).iterdir())
        peak = subprocess.run([sys.executable, "-c", LOAD, folder], capture_output=True, check=True)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if not loaded(**prompt).logits.equal(model(**prompt).logits):
        sys.exit("The loaded model has other logits")
    return loaded, size / 1e6, int(peak.stdout) * 1024 / 1e6


def compiled(model: Any) -> Any:
    model = copy.deepcopy(model)
    model.generation_config.cache_implementation = "static"
    model.forward = torch.compile(model.forward, fullgraph=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-compile", action="store_true", help="saves about ten minutes")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True, return_tensors="pt")
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, MODEL)
    model, half = load(dtype=torch.float32), load(dtype=torch.bfloat16)
    models = {
        "float32": model,
        "W4": converted(model, None),
        "W4A8": converted(model, qdq.ActivationSpec(8, block_size=32)),
        "bfloat16": half,
        "W4, bfloat16": converted(half, None),
    }
    rows = {name: saved_and_loaded(each, prompt) for name, each in models.items()}

    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    runs = {(name, False): loaded for name, (loaded, *_) in rows.items()}
    if not arguments.no_compile:
        torch.compiler.config.recompile_limit = 16
        runs |= {(name, True): compiled(runs[name, False]) for name in list(models)[:3]}
    calls = [partial(each.generate, **prompt, **options) for each in runs.values()]
    seconds = dict(zip(runs, time_in_turns(calls), strict=True))

    def speed(name: str, is_compiled: bool) -> str:
        if (own := seconds.get((name, is_compiled))) is None:
            return ""
        return f"{NEW_TOKENS / own:.0f} ({seconds['float32', False] / own:.2f}x)"

    print("| Model | Folder, MB | Peak on loading, MB | Tokens/s | Compiled |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, (_, size, peak) in rows.items():
        print(f"| {name} | {size:.1f} | {peak:.0f} | {speed(name, False)} | {speed(name, True)} |")


if __name__ == "__main__":
    main()
