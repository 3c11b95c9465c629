"""Quantizes a digit classifier, trains it, and exports it to LiteRT and to ONNX Runtime."""

import argparse
import logging
import warnings
from pathlib import Path

import onnxruntime
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor, nn

import digits_recipe as recipe
import torch_qdq as qdq


def in_litert(quantized: nn.Module, images: Tensor, path: Path) -> Tensor:
    qdq.export_litert(quantized, images[:1], path)
    run = Interpreter(str(path)).get_signature_runner()
    return torch.from_numpy(run(input=images.numpy())["output"])


def in_onnx_runtime(quantized: nn.Module, images: Tensor, path: Path) -> Tensor:
    qdq.export_onnx(quantized, images[:1], path)
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})
    return torch.from_numpy(logits)


RUNTIMES = {"litert": (".tflite", in_litert), "onnxruntime": (".onnx", in_onnx_runtime)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=2, choices=range(2, 9))
    parser.add_argument(
        "--output", type=Path, default=Path("build/digits"), help="each file gets its own suffix"
    )
    arguments = parser.parse_args()
    bits = arguments.bits
    arguments.output.parent.mkdir(parents=True, exist_ok=True)

    # torch's exporter remarks on things that have no bearing on this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)

    torch.manual_seed(0)
    training, test = recipe.load()
    model = recipe.train(recipe.network(), training, epochs=20, learning_rate=5e-3)
    print(f"Float: {recipe.accuracy(model, test):.1%} of {len(test.labels)} test images\n")

    results = []
    for target, (suffix, export_and_run) in RUNTIMES.items():
        quantized = qdq.prepare_graph(
            model,
            training.images[:1],
            target=target,
            weights=bits,
            activations=bits,
            learn_ranges=True,
            overrides={"5": {"activations": 8}},  # A few codes could not rank ten logits.
        )
        qdq.calibrate(quantized, training.images[:256].split(64))
        print(f"For {target} at {bits} bits, calibrated: {recipe.accuracy(quantized, test):.1%}")
        print(qdq.report(quantized, [test.images], metric="kl"))
        recipe.train(quantized, training, epochs=10, learning_rate=2e-3)
        integer = qdq.convert(quantized)
        print(f"Trained, and run on integers: {recipe.accuracy(integer, test):.1%}\n")

        path = arguments.output.with_suffix(suffix)
        equal = export_and_run(quantized, test.images, path) == integer(test.images)
        results.append(f"{path}: {int(equal.sum())} of {equal.numel()} outputs equal PyTorch's")
    print(*results, sep="\n")


if __name__ == "__main__":
    main()
