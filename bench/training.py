"""Times a training step with our quantizers, with torch.ao's, and in float. Prints Markdown."""

import argparse
import copy
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization

import torch_qdq as qdq
from timing import Call, time_in_turns

sys.path.append(str(Path(__file__).parent.parent / "examples"))

# The same quantizers as ours: 8 bits, weights per channel and inputs per tensor.
AO_OPTIONS = {
    "activation": {"observer": quantization.MovingAverageMinMaxObserver},
    "weight": {
        "observer": quantization.MovingAveragePerChannelMinMaxObserver,
        "dtype": torch.qint8,
        "quant_min": -127,
        "quant_max": 127,
        "qscheme": torch.per_channel_symmetric,
    },
}


def with_torch_ao(
    model: nn.Module, fake_quantize: Any, batch: Tensor, *, frozen: bool
) -> nn.Module:
    """`frozen` stops the inputs' observers after one batch, as ours never run in training."""
    model = copy.deepcopy(model)
    qconfig = quantization.QConfig(
        **{tensor: fake_quantize.with_args(**options) for tensor, options in AO_OPTIONS.items()}
    )
    kinds = {nn.Conv2d: torch.ao.nn.qat.Conv2d, nn.Linear: torch.ao.nn.qat.Linear}
    inputs = nn.ModuleList()
    for name, layer in list(model.named_modules()):
        if type(layer) in kinds:
            layer.qconfig = qconfig
            inputs.append(qconfig.activation())
            model.set_submodule(
                name, nn.Sequential(inputs[-1], kinds[type(layer)].from_float(layer))
            )
    with torch.no_grad():
        model(batch)
    if frozen:
        inputs.apply(quantization.disable_observer)
    return model


def training_step(model: nn.Module, batch: Tensor) -> Call:
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-5)
    labels = torch.arange(len(batch)) % 10

    def step() -> None:
        optimizer.zero_grad()
        output = model(batch)
        nn.functional.cross_entropy(getattr(output, "logits", output), labels).backward()
        optimizer.step()

    return step


def print_row(name: str, model: nn.Module, batch: Tensor) -> None:
    models = [
        qdq.calibrate(qdq.prepare(model), [batch], progress=False),
        with_torch_ao(model, quantization.FakeQuantize, batch, frozen=False),
        with_torch_ao(model, quantization.FakeQuantize, batch, frozen=True),
        with_torch_ao(model, quantization.FusedMovingAvgObsFakeQuantize, batch, frozen=False),
        model,
    ]
    steps = [training_step(each, batch) for each in models]
    ours, *others = time_in_turns(steps, rounds=21, turn=0.2)
    ratios = " | ".join(f"{other / ours:.2f}" for other in others)
    print(f"| {name}, batch of {len(batch)} | {ours * 1e3:.1f} | {ratios} |", flush=True)


def main() -> None:
    import transformers

    import digits_recipe

    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore")  # torch.ao is deprecated.
    torch.manual_seed(0)
    print("| Model | Ours, ms | FakeQuantize | The same, frozen | Fused | Float |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    print_row("digits", digits_recipe.network(), digits_recipe.load()[0].images[:64])
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    print_row("microsoft/resnet-50", model, torch.randn(2, 3, 224, 224))


if __name__ == "__main__":
    main()
