"""Quantizes a language model or an image classifier, says which layers hurt, and refines it."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import samples
import torch_qdq as qdq


def load(name: str, data: list[Path], count: int) -> tuple[nn.Module, list[Tensor]]:
    """The model in float32, and batches for it."""
    config = transformers.AutoConfig.from_pretrained(name)
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        path = transformers.utils.cached_file(name, "preprocessor_config.json")
        settings = json.loads(Path(path).read_bytes())
        mean, std = (
            torch.tensor(settings[key]).view(-1, 1, 1) for key in ("image_mean", "image_std")
        )
        images = samples.image_batches(data, count, getattr(config, "image_size", 224))
        return model.float().eval(), [(batch - mean) / std for batch in images]
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return model.float().eval(), samples.text_batches(tokenizer, data, count)
    raise SystemExit(f"{name} is neither a causal language model nor an image classifier")


@torch.no_grad()
def quality(model: Any, float_model: Any, batches: list[Tensor]) -> str:
    if model.main_input_name == "input_ids":
        losses = [model(tokens, labels=tokens).loss for tokens in batches]
        return f"perplexity {torch.stack(losses).mean().exp():.2f}"
    ours, exact = (
        torch.cat([each(x).logits for x in batches]).log_softmax(1) for each in (model, float_model)
    )
    divergence = nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
    return f"KL divergence {divergence:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("data", type=Path, nargs="*", help="UTF-8 text files, or images")
    parser.add_argument("--bits", type=int, default=8)
    parser.add_argument("--method", choices=["minmax", "percentile", "mse"], default="minmax")
    parser.add_argument("--batches", type=int, default=16, help="to calibrate on, and to test on")
    parser.add_argument("--plot", type=Path, help="where to save the report's plot")
    arguments = parser.parse_args()
    if arguments.batches < 1:
        parser.error("--batches must be at least 1")
    for path in arguments.data:
        if not path.is_file():
            parser.error(f"{path} is not a file")

    torch.manual_seed(0)
    model, batches = load(arguments.model, arguments.data, 2 * arguments.batches)
    calibration, test = batches[::2], batches[1::2]

    quantized = qdq.prepare(model, weights=arguments.bits, activations=arguments.bits)
    qdq.calibrate(quantized, calibration, method=arguments.method)
    report = qdq.report(quantized, test[:2])
    print(report, end="\n\n")
    if arguments.plot:
        report.plot().savefig(arguments.plot)

    print(f"Float: {quality(model, model, test)}")
    print(f"All {len(report.layers)} layers quantized: {quality(quantized, model, test)}")
    print(f"Refined: {quality(qdq.refine(quantized, calibration), model, test)}")


if __name__ == "__main__":
    main()
