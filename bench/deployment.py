"""Exports ResNet-50, and compares it with the float model in ONNX Runtime. Prints Markdown."""

import argparse
import collections
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

import torch_qdq as qdq
from timing import time_in_turns

sys.path.append(str(Path(__file__).parent.parent / "examples"))


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_suffix(".optimized"))
    return onnxruntime.InferenceSession(path, options)


def agreement(actual: Tensor, expected: Tensor) -> str:
    same = int((actual.argmax(1) == expected.argmax(1)).sum())
    return f"{same} of {len(actual)}, {(actual - expected).square().mean().sqrt():.2f}"


@torch.no_grad()
def main() -> None:
    from hugging_face import load

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="*", help="the default is crops of two photos")
    torch.manual_seed(0)
    model, batches = load("microsoft/resnet-50", parser.parse_args().images, 32)
    calibration, test = batches[::2], batches[1::2]
    quantized = qdq.prepare(qdq.fold_batch_norm(model, test[0]), outputs=True)
    qdq.calibrate(quantized, calibration, method="percentile")
    in_float, simulated = (torch.cat([m(x).logits for x in test]) for m in (model, quantized))

    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        options = {"dynamic_shapes": ({0: "batch"},)}
        torch.onnx.export(
            model, (test[0],), paths[0], external_data=False, verbose=False, **options
        )
        print(qdq.export_onnx(quantized, test[0], paths[1], **options), end="\n\n")
        sessions = [open_session(path) for path in paths]
        one_image = {"pixel_values": test[0][:1].numpy()}
        times = time_in_turns([partial(each.run, None, one_image) for each in sessions], 21, 0.2)

        print("| File | MB | ms per image | Convolutions | Beside float | Beside the simulation |")
        print("| --- | ---: | ---: | --- | ---: | ---: |")
        for path, session, seconds in zip(paths, sessions, times, strict=True):
            outputs = (session.run(None, {"pixel_values": x.numpy()})[0] for x in test)
            logits = torch.cat([torch.from_numpy(each) for each in outputs])
            nodes = onnx.load(path.with_suffix(".optimized"), "protobuf").graph.node
            kinds = collections.Counter(node.op_type for node in nodes if "Conv" in node.op_type)
            cells = [
                path.stem,
                f"{path.stat().st_size / 1e6:.1f}",
                f"{seconds * 1e3:.0f}",
                ", ".join(f"{count} {kind}" for kind, count in kinds.items()),
                agreement(logits, in_float),
                agreement(logits, simulated),
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
