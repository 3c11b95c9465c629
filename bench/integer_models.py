"""Holds ResNet-18's files against `convert` and against TensorFlow's. Prints Markdown."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import Tensor, nn

import resnet18
import torch_qdq as qdq
from deployment import distances, load_resnet, print_table
from timing import time_in_turns

RESOLVERS = {"litert": OpResolverType.AUTO, "litert-reference": OpResolverType.BUILTIN_REF}


def interpreter_for(path: Path, target: str = "litert") -> Interpreter:
    threads = torch.get_num_threads()
    interpreter = Interpreter(
        str(path), num_threads=threads, experimental_op_resolver_type=RESOLVERS[target]
    )
    interpreter.allocate_tensors()
    return interpreter


def run(interpreter: Interpreter, images: Tensor) -> Tensor:
    (input,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    results = []
    for image in images.split(1):
        interpreter.set_tensor(input["index"], image.contiguous().numpy())
        interpreter.invoke()
        results.append(torch.from_numpy(interpreter.get_tensor(output["index"])))
    return torch.cat(results)


def export_and_run(quantized: nn.Module, target: str, images: Tensor, folder: Path) -> Tensor:
    if target == "onnxruntime":
        qdq.export_onnx(quantized, images[:1], folder / "model.onnx")
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    qdq.export_litert(quantized, images[:1], folder / f"{target}.tflite")
    return run(interpreter_for(folder / f"{target}.tflite", target), images)


def exactness(model: nn.Module, calibration: Tensor, test: Tensor, folder: Path) -> None:
    rows = []
    for target in *RESOLVERS, "onnxruntime":
        quantized = qdq.prepare_graph(model, test[:1], target=target)
        integer = qdq.convert(qdq.calibrate(quantized, calibration.split(8)))
        deployed = export_and_run(quantized, target, test, folder)
        equal = [f"{(each(test) == deployed).double().mean():.2%}" for each in (integer, quantized)]
        ours, in_float = time_in_turns([partial(m, test[:8]) for m in (integer, model)], 9, 0.1)
        rows.append([f"`{target}`", *equal, f"{ours * 1e3:.0f}", f"{ours / in_float:.2f}"])
    header = ["Target", "`convert`", "Fake quantization", "`convert`, ms for 8", "Over float"]
    print_table(f"Logits that equal the runtime's, on {len(test)} images", header, rows)


def write_with_tensorflow(model: resnet18.ResNet18, calibration: Tensor | None, path: Path) -> None:
    import tensorflow as tf

    function = tf.function(resnet18.in_tensorflow(model))
    traced = function.get_concrete_function(tf.TensorSpec([1, 224, 224, 3]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], function)
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x.numpy()] for x in calibration.split(1))
    path.write_bytes(converter.convert())


def speed(model: resnet18.ResNet18, calibration: Tensor, test: Tensor, folder: Path) -> None:
    channels_last: Callable[[Tensor], Tensor] = partial(torch.permute, dims=(0, 2, 3, 1))
    files = {
        "TensorFlow, float": (folder / "float.tflite", channels_last(test)),
        "TensorFlow, int8": (folder / "int8.tflite", channels_last(test)),
        "Ours, int8": (folder / "litert.tflite", test),
    }
    write_with_tensorflow(model, None, folder / "float.tflite")
    write_with_tensorflow(model, channels_last(calibration), folder / "int8.tflite")
    runs = [partial(run, interpreter_for(path)) for path, _ in files.values()]
    inputs = [images.contiguous() for _, images in files.values()]
    times = time_in_turns([partial(f, x[:1]) for f, x in zip(runs, inputs, strict=True)], 21, 0.1)
    weights, expected, rows = sum(each.nbytes for each in model.parameters()), model(test), []
    for (name, (path, images)), each, seconds in zip(files.items(), runs, times, strict=True):
        size = path.stat().st_size
        figures = f"{size / 1e6:.1f}", f"{size / weights:.1%}", f"{seconds * 1e3:.1f}"
        rows.append([name, *figures, *(f"{x:.3f}" for x in distances(each(images), expected))])
    header = ["File", "MB", "Of the weights", "ms", "KL from float", "Logit RMS"]
    print_table("In LiteRT with its default delegate, one image", header, rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1, choices=range(1, 257), metavar="COUNT")
    torch.set_num_threads(parser.parse_args().threads)
    model = resnet18.pretrained()
    calibration, test = (
        torch.cat([batch["pixel_values"] for batch in batches]) for batches in load_resnet([])[1:]
    )
    with tempfile.TemporaryDirectory() as folder:
        exactness(model, calibration, test, Path(folder))
        speed(model, calibration, test, Path(folder))


if __name__ == "__main__":
    main()
