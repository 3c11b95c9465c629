"""Holds a .tflite file from another tool against the simulation. Needs the `peers` extra."""

import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import Tensor, nn

import torch_qdq as qdq


def read(interpreter: Interpreter, details: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A tensor's codes, and the keywords for dequantize_affine and numeric_verify."""
    grid = details["quantization_parameters"]
    axis = grid["quantized_dimension"] if len(grid["scales"]) > 1 else None
    keywords = {"scale": grid["scales"], "zero_point": grid["zero_points"], "axis": axis}
    return interpreter.get_tensor(details["index"]), keywords


def convert(layer: nn.Linear, batch: Tensor, path: Path) -> None:
    """TensorFlow's converter makes the file, from the same weights."""
    weight, bias = (each.detach().numpy() for each in (layer.weight, layer.bias))
    function = tf.function(lambda x: tf.matmul(x, weight.T) + bias)
    traced = function.get_concrete_function(tf.TensorSpec(batch.shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], function)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[batch.numpy()]]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())


@torch.no_grad()
def compare(layer: nn.Linear, batch: Tensor, path: Path) -> dict[str, float]:
    """The largest difference in the weight and in the output, in steps. Raises on a mismatch."""
    interpreter = Interpreter(str(path), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    (input,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    (weight,) = (
        each
        for each in interpreter.get_tensor_details()
        if tuple(each["shape"]) == layer.weight.shape
    )

    # The file's activation grids take the place of calibration.
    simulation = qdq.prepare(layer, target="litert", outputs=True)
    simulation.input_quantizer.set_grid(*input["quantization"])
    simulation.output_quantizer.set_grid(*output["quantization"])
    interpreter.set_tensor(input["index"], simulation.input_quantizer.quantize(batch).numpy())
    interpreter.invoke()

    steps = {}
    for name, details, simulated, tolerance in [
        ("weight", weight, simulation.simulated_parameters()[0], 0.01),
        ("output", output, simulation(batch), 1.01),  # A sum may fall on either side of a tie.
    ]:
        codes, grid = read(interpreter, details)
        qdq.numeric_verify(codes, simulated, tolerance=tolerance, **grid)
        difference = qdq.dequantize_affine(codes, **grid) - simulated
        steps[name] = float(difference.abs().max() / grid["scale"].max())
    return steps


def main() -> None:
    layer, batch = nn.Linear(32, 8), torch.randn(64, 32)
    with tempfile.TemporaryDirectory() as folder:
        convert(layer, batch, Path(folder, "model.tflite"))
        for name, steps in compare(layer, batch, Path(folder, "model.tflite")).items():
            print(f"The {name} is within {steps:.3f} steps of the simulation")


if __name__ == "__main__":
    main()
