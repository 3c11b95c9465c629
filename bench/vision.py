"""Image classifiers with default settings, in their runtimes, beside other tools. Prints Markdown.

The images are a zip file with the folders `calibration` and `test`. Each image is 224x224, and is
named after the number of its ImageNet class, as in `test/491.jpg`.
"""

import argparse
import logging
import tempfile
import time
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn

import torch_qdq as qdq
from deployed import Run, in_litert, in_onnx_runtime, in_openvino, on_each
from deployment import distances, print_table
from onnx_peers import Peers
from timing import time_in_turns

MODELS = [
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "mobilenetv2_100.ra_in1k",
    "resnet18.a1_in1k",
    "deit_tiny_patch16_224.fb_in1k",
]
BATCH = 8


@dataclass
class File:
    """`note` says what else was measured of it."""

    path: Path
    run: Run
    note: str = ""
    is_channels_last: bool = False


def read_images(path: Path, folder: str) -> tuple[Tensor, Tensor]:
    """As uint8 with the channels last, and their classes."""
    with zipfile.ZipFile(path) as archive:
        files = [each for each in zipfile.Path(archive, f"{folder}/").iterdir() if each.is_file()]
        pixels = [np.array(PIL.Image.open(each.open("rb")).convert("RGB")) for each in files]
    classes = [int(Path(each.name).stem) for each in files]
    return torch.from_numpy(np.stack(pixels)), torch.tensor(classes)


def normalized(images: Tensor, model: Any) -> Tensor:
    """As a model of timm takes them."""
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    return ((images / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()


def ours(
    model: nn.Module, target: str, images: Tensor, test: Tensor, folder: Path
) -> dict[str, File]:
    export, open_file = {
        "litert": (qdq.export_litert, in_litert),
        "onnxruntime": (qdq.export_onnx, in_onnx_runtime),
    }[target]
    batches, path = images.split(BATCH), folder / target
    quantized = qdq.calibrate(qdq.prepare_graph(model, images[:1], target=target), batches)
    start = time.perf_counter()
    qdq.refine(quantized, batches)
    seconds, result = time.perf_counter() - start, export(quantized, images[:1], path)
    run, some = open_file(path), test[: 8 * BATCH]
    integer = torch.cat([*map(qdq.convert(quantized), some.split(BATCH))])
    note = f"refine {seconds:.0f} s; {(on_each(run, some) == integer).double().mean():.1%} equal"
    if target == "litert":
        return {"LiteRT, ours": File(path, run, f"{note}; {len(result.outside_delegate)} outside")}
    portable = folder / "portable.onnx"
    qdq.export_onnx(quantized, images[:1], portable, portable=True)
    return {
        "ONNX Runtime, ours": File(path, run, note),
        "OpenVINO, ours, portable": File(portable, in_openvino(portable, images[:1].shape)),
    }


def of_tensorflow(model: nn.Module, images: Tensor, folder: Path) -> dict[str, File]:
    from in_tensorflow import write_with_tensorflow

    files = {}
    for kind in "float", "int8":
        write_with_tensorflow(model, images, path := folder / kind, as_int8=kind == "int8")
        files[f"LiteRT, TensorFlow's {kind}"] = File(path, in_litert(path), is_channels_last=True)
    return files


def of_onnx_tools(model: nn.Module, images: Tensor, folder: Path) -> dict[str, File]:
    import nncf
    import openvino

    peers, shape = Peers(model, {"x": images[:1]}, None, folder), images[:1].shape
    static = peers.static("uint8", [{"x": each} for each in images.split(1)])
    samples = nncf.Dataset([each.numpy() for each in images.split(1)])
    compressed = nncf.quantize(openvino.Core().read_model(peers.float_file), samples)
    openvino.save_model(compressed, folder / "nncf.xml", compress_to_fp16=False)
    return {
        "ONNX Runtime, float": File(peers.float_file, in_onnx_runtime(peers.float_file)),
        "ONNX Runtime, `quantize_static`": File(static, in_onnx_runtime(static)),
        "OpenVINO, `quantize_static`": File(static, in_openvino(static, shape)),
        "OpenVINO, NNCF": File(folder / "nncf.bin", in_openvino(folder / "nncf.xml", shape)),
    }


def compare(name: str, archive: Path, folder: Path) -> None:
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    (images, _), (test, classes) = (read_images(archive, each) for each in ("calibration", "test"))
    images, test = normalized(images, model), normalized(test, model)
    files = of_onnx_tools(model, images, folder)
    files |= {} if name.startswith("deit") else of_tensorflow(model, images, folder)
    for target in "litert", "onnxruntime":
        files |= ours(model, target, images, test, folder)

    files, layouts = dict(sorted(files.items())), [test, test.permute(0, 2, 3, 1).contiguous()]
    calls = [partial(each.run, layouts[each.is_channels_last][:1]) for each in files.values()]
    expected, rows = torch.cat([*map(model, test.split(BATCH))]), []
    for (title, file), seconds in zip(files.items(), time_in_turns(calls, 15, 0.1), strict=True):
        logits = on_each(file.run, layouts[file.is_channels_last])
        accuracy, divergence = (
            (logits.argmax(1) == classes).double().mean(),
            distances(logits, expected)[0],
        )
        figures = f"{accuracy:.1%}", f"{divergence:.3f}", f"{seconds * 1e3:.2f}"
        rows.append([title, *figures, f"{file.path.stat().st_size / 1e6:.1f}", file.note])
    print_table(name, ["File", "Top-1", "KL", "ms", "MB", "Notes"], rows)


@torch.no_grad()
def main() -> None:
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS, help="names in timm")
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments.images, Path(folder))


if __name__ == "__main__":
    main()
