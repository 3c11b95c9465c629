"""Quantizes a digit classifier, trains it, shows which layer hurts, and exports it to ONNX."""

import argparse
import logging
import warnings
from pathlib import Path

import torch

import digits_recipe as recipe
import torch_qdq as qdq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=2, choices=range(2, 9))
    parser.add_argument("--output", type=Path, default=Path("build/digits.onnx"))
    arguments = parser.parse_args()
    bits, path = arguments.bits, arguments.output

    # torch's exporter remarks on things that have no bearing on this model.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)

    torch.manual_seed(0)
    training, test = recipe.load()
    model = recipe.train(recipe.network(), training, epochs=20, learning_rate=5e-3)
    print(f"Float: {recipe.accuracy(model, test):.1%} of {len(test.labels)} test images")

    quantized = qdq.prepare(model, weights=bits, activations=bits, learn_ranges=True)
    qdq.calibrate(quantized, training.images[:256].split(64))
    print(f"{bits} bits, calibrated: {recipe.accuracy(quantized, test):.1%}\n")
    print(qdq.report(quantized, [test.images]), end="\n\n")

    recipe.train(quantized, training, epochs=10, learning_rate=2e-3)
    print(f"{bits} bits, trained: {recipe.accuracy(quantized, test):.1%}\n")

    path.parent.mkdir(parents=True, exist_ok=True)
    verification = qdq.export_onnx(quantized, test.images, path, dynamic_shapes=({0: "batch"},))
    print(f"Wrote {path}, and ran it in ONNX Runtime beside the simulation.\n{verification}")


if __name__ == "__main__":
    main()
