"""Finds and runs llama.cpp's converter and programs, which `make llama-cpp` installs."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

PROGRAMS = Path(sys.prefix, "llama.cpp", "bin")
CONVERTER = Path(sys.prefix, "llama.cpp-converter", "convert_hf_to_gguf.py")
# Without these, llama.cpp keeps keys and values in float16, which PyTorch does not.
EXACT_ATTENTION = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"

# In one process, as the converter's imports take longer than a small model does.
_CONVERT_EACH = """
import json, runpy, sys
script, calls = sys.argv[1], json.loads(sys.argv[2])
main = runpy.run_path(script)["main"]
for arguments in calls:
    sys.argv = [script, *arguments]
    main()
"""


def missing() -> str | None:
    """Why it cannot run here."""
    if CONVERTER.is_file() and PROGRAMS.is_dir():
        return None
    needs = "" if shutil.which("micromamba") else ", which needs micromamba"
    return f"llama.cpp is not installed; run `make llama-cpp`{needs}"


def convert(files: Mapping[Path, Path], outtype: str = "f16") -> None:
    """From each folder of transformers, with its tokenizer, to its GGUF file."""
    calls = [[str(k), "--outfile", str(v), "--outtype", outtype] for k, v in files.items()]
    _output_of(sys.executable, "-c", _CONVERT_EACH, CONVERTER, json.dumps(calls))


def run(program: str, *arguments: object) -> str:
    """All that a program such as "llama-quantize" prints."""
    return _output_of(PROGRAMS / program, *arguments)


def logits(file: Path, prompt: str, *options: object) -> tuple[Tensor, Tensor]:
    """The prompt's tokens, and the logits after each."""
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.gguf")
        run("llama-results", "-m", file, "-p", prompt, "--output", results, *_threads(), *options)
        found = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(results).tensors}
    tokens = found["tokens"].long()
    return tokens, found["logits"].view(len(tokens), -1)


def perplexity(file: Path, text: str, context: int, chunks: int, *options: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "text.txt")).write_text(text, encoding="utf-8")
        sizes = "--ctx-size", context, "--batch-size", context, "--chunks", chunks
        inputs = "-m", file, "-f", source, "--no-escape"
        output = run("llama-perplexity", *inputs, *sizes, *_threads(), *options)
    if not (found := re.search(r"Final estimate: PPL = (\S+)", output)):
        raise RuntimeError(f"llama-perplexity gave no result:\n{output[-2000:]}")
    return float(found[1])


@torch.no_grad()
def predicted_perplexity(model: nn.Module, tokens: Tensor, context: int, chunks: int) -> float:
    """As `perplexity`, which scores the second half of each chunk. For a tokenizer with no BOS."""
    losses, half = [], context // 2
    for chunk in tokens[: context * chunks].view(chunks, context):
        scores = model(chunk[None]).logits[0, half:-1].float()
        losses.append(nn.functional.cross_entropy(scores, chunk[half + 1 :]))
    return float(torch.stack(losses).mean().exp())


def _threads() -> tuple[str, int]:
    return "--threads", torch.get_num_threads()


def _output_of(*command: object) -> str:
    done = subprocess.run(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}:\n{done.stdout[-2000:]}")
    return done.stdout
