"""Networks in LiteRT Micro and in Vela, beside TensorFlow's files. Prints Markdown.

The images are a zip file as for vision.py.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import torch
from tflite_micro.python.tflite_micro.runtime import Interpreter
from torch import Tensor, nn

import mlperf_tiny
import torch_qdq as qdq
from deployment import distances, print_table
from ethos_u import U55, U85, compiled
from vision import BATCH, normalized, read_images

MODELS = [
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "deit_tiny_patch16_224.fb_in1k",
]
TITLES = "Network", "NPU", "Equal", "Arena, KB", "Ops on CPU", "M cycles", "TensorFlow's"


class ChannelsLast(nn.Module):
    """Takes images as a camera and TensorFlow's files have them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images.permute(0, 3, 1, 2))


def in_micro(path: Path, arena_bytes: int, samples: Tensor) -> Tensor:
    """The file takes and returns codes."""
    interpreter = Interpreter.from_file(str(path), arena_size=2 * arena_bytes)
    ends = interpreter.get_input_details(0), interpreter.get_output_details(0)
    (given, returned), outputs = (each["quantization_parameters"] for each in ends), []
    grid = given["scales"], given["zero_points"], torch.int8
    for codes in qdq.quantize_affine(samples, *grid, round_mode="HALF_AWAY_FROM_ZERO").split(1):
        interpreter.set_input(codes.contiguous().numpy(), 0)
        interpreter.invoke()
        outputs.append(torch.tensor(interpreter.get_output(0)))
    return qdq.dequantize_affine(torch.cat(outputs), returned["scales"], returned["zero_points"])


def measure(
    name: str, model: nn.Module, images: Tensor, test: Tensor, count: int
) -> tuple[list[str], Tensor]:
    """A row of the table, and what `convert` gives for `test`. Micro runs `count` of those."""
    from in_tensorflow import write_with_tensorflow

    is_transformer, wrapped, samples = name.startswith("deit"), model, images
    if images.dim() == 4:
        wrapped = ChannelsLast(model)
        samples, test = (each.permute(0, 2, 3, 1).contiguous() for each in (images, test))
    quantized = qdq.prepare_graph(wrapped, samples[:1], target="litert-micro")
    qdq.refine(qdq.calibrate(quantized, samples.split(BATCH)), samples.split(BATCH))
    outputs = torch.cat([*map(qdq.convert(quantized), test.split(BATCH))])
    with tempfile.TemporaryDirectory() as folder:
        path, npu = Path(folder) / "model.tflite", U85 if is_transformer else U55
        arena_bytes = qdq.export_litert(quantized, samples[:1], path, integer_io=True).arena_bytes
        equal = (in_micro(path, arena_bytes, test[:count]) == outputs[:count]).double().mean()
        ours, theirs = compiled(path, npu), ""
        if not is_transformer:
            write_with_tensorflow(model, images, path, as_int8=True, integer_io=True)
            on_cpu, cycles = compiled(path, npu)
            theirs = f"{cycles / 1e6:.3f}, with {on_cpu} ops on the CPU"
    figures = (
        f"{equal:.2%}",
        f"{arena_bytes / 1e3:.0f}",
        str(ours.on_cpu),
        f"{ours.cycles / 1e6:.3f}",
    )
    return [name, npu, *figures, theirs], outputs


@torch.no_grad()
def main() -> None:
    import timm

    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", nargs="*", default=[*mlperf_tiny.NETWORKS, *MODELS])
    parser.add_argument("--in-micro", type=int, default=32, help="how many samples Micro runs")
    arguments = parser.parse_args()
    (images, _), (test, classes) = (
        read_images(arguments.images, f) for f in ("calibration", "test")
    )
    rows, accuracies = [], []
    for name in arguments.models:
        if name in mlperf_tiny.NETWORKS:
            torch.manual_seed(0)
            model, samples = mlperf_tiny.with_samples(name, 128)
            rows.append(measure(name, model, *samples.chunk(2), arguments.in_micro)[0])
            continue
        model = timm.create_model(name, pretrained=True).eval()
        inputs = normalized(images, model), normalized(test, model)
        row, logits = measure(name, model, *inputs, arguments.in_micro)
        expected = torch.cat([*map(model, inputs[1].split(BATCH))])
        shares = (
            f"{(each.argmax(1) == classes).double().mean():.1%}" for each in (expected, logits)
        )
        rows.append(row)
        accuracies.append([name, *shares, f"{distances(logits, expected)[0]:.3f}"])
    print_table("Files", list(TITLES), rows)
    print_table("Accuracy", ["Network", "Float", "Integers", "KL"], accuracies)


if __name__ == "__main__":
    main()
