"""Trains LoRA adapters through 4-bit weights, merges them, and saves and loads the result."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import samples
import torch_qdq as qdq

BATCH_SIZE = 2


def quantize(model: Any) -> Any:
    weights = qdq.WeightSpec(4, block_size=32, full_range=True)
    return qdq.prepare(model, weights=weights, activations=None)


@torch.no_grad()
def show_perplexity(step: str, model: Any, passages: list[Tensor]) -> None:
    model.eval()
    batches = torch.cat(passages).to(model.device).split(8)
    total = sum(model(tokens, labels=tokens).loss * len(tokens) for tokens in batches)
    print(f"{step}: perplexity {torch.exp(total / len(passages)):.2f}", flush=True)


def train(model: Any, passages: list[Tensor], folder: str, seed: int) -> None:
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=1e-3,
        seed=seed,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    examples = [{"input_ids": tokens[0], "labels": tokens[0]} for tokens in passages]
    transformers.Trainer(model, arguments, train_dataset=examples).train()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face hub, or a folder",
    )
    parser.add_argument("data", type=Path, nargs="*", help="UTF-8 text files")
    parser.add_argument("--steps", type=int, default=32, help=f"of {BATCH_SIZE} passages each")
    parser.add_argument("--tests", type=int, default=16, help="the passages to measure on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a folder to keep the quantized model in")
    parser.add_argument(
        "--quantize-last",
        action="store_true",
        help="for comparison, train in float and quantize after merging",
    )
    arguments = parser.parse_args()
    for name in "steps", "tests":
        if getattr(arguments, name) < 1:
            parser.error(f"--{name} must be at least 1")
    for path in arguments.data:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if arguments.output and arguments.output.is_file():
        parser.error(f"--output must be a folder, but {arguments.output} is a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(arguments.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    training, test = samples.training_and_test_text(
        tokenizer, arguments.data, arguments.steps * BATCH_SIZE, arguments.tests
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    show_perplexity("Float", model, test)

    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    if not arguments.quantize_last:
        # Only after get_peft_model does prepare quantize the weights that merging will give.
        model = quantize(model)
        show_perplexity("Quantized", model, test)

    with tempfile.TemporaryDirectory() as scratch:
        train(model, training, scratch, arguments.seed)
        show_perplexity("Trained", model, test)
        model = model.merge_and_unload()
        show_perplexity("Merged", model, test)
        if arguments.quantize_last:
            model = quantize(model)
            show_perplexity("Quantized", model, test)

        folder = arguments.output or scratch
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        show_perplexity("Saved and loaded", loaded, test)


if __name__ == "__main__":
    main()
