"""Trains `yolo.Detector` to find coloured boxes on photos, and runs it in both runtimes.

The images are as for vision.py. Prints Markdown.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import torch_qdq as qdq
from deployed import in_litert, in_onnx_runtime, on_each
from deployment import print_table
from vision import read_images
from yolo import CLASSES, Detector

SIZE, STEPS = 96, 600


def scenes(photos: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Images that have one tinted box each, its centre and size, and its colour."""
    colours, sizes = torch.randint(CLASSES, [count]), torch.randint(16, 48, [count, 2])
    corners, images = (torch.rand(count, 2) * (SIZE - sizes)).long(), []
    for colour, (height, width), (top, left) in zip(colours, sizes, corners, strict=True):
        photo, (y, x) = photos[torch.randint(len(photos), [])], torch.randint(224 - SIZE, [2])
        images.append(photo[y : y + SIZE, x : x + SIZE].clone())
        box = images[-1][top : top + height, left : left + width]
        box //= 2
        box[..., colour] += 100
    return torch.stack(images), torch.cat([corners + sizes / 2, sizes], 1), colours


def trained(photos: Tensor) -> Detector:
    model = Detector()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
    for _ in range(STEPS):
        images, boxes, colours = scenes(photos, 16)
        cells = model.dense(images).transpose(1, 2)
        errors = (cells[..., :4] - boxes[:, None]).abs()
        nearest = errors[..., :2].sum(2).topk(3, largest=False).indices
        is_near = torch.zeros(cells.shape[:2]).scatter_(1, nearest, 1)[..., None]
        wanted = is_near * functional.one_hot(colours, CLASSES)[:, None]
        loss = functional.binary_cross_entropy(cells[..., 4:], wanted, reduction="sum")
        optimizer.zero_grad()
        (loss + (errors * is_near).sum() / 16).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    archive = parser.parse_args().images
    torch.manual_seed(0)
    photos, others = (read_images(archive, each)[0] for each in ("calibration", "test"))
    model, batches = trained(photos).requires_grad_(False), scenes(photos, 64)[0].split(8)
    test, boxes, _ = scenes(others, 300)
    found = {"Float": model(test)}
    with tempfile.TemporaryDirectory() as folder:
        for target, export, open_file in [
            ("litert", qdq.export_litert, in_litert),
            ("onnxruntime", qdq.export_onnx, in_onnx_runtime),
        ]:
            quantized = qdq.calibrate(qdq.prepare_graph(model, test[:1], target=target), batches)
            export(qdq.refine(quantized, batches), batches[0][:1], Path(folder, target))
            found[target] = on_each(open_file(Path(folder, target)), test)
            print(
                f"{target}: equal to convert: {found[target].equal(qdq.convert(quantized)(test))}"
            )
    scores = {name: each[..., 4:].amax(2) for name, each in found.items()}
    rows = [
        [
            name,
            f"{scores[name].mean():.3f}",
            f"{(scores[name] - scores['Float']).abs().mean():.4f}",
            f"{(each[:, 0, :4] - boxes).abs().mean():.2f}",
        ]
        for name, each in found.items()
    ]
    header = ["Model", "Mean score", "From float's", "Error of the best box, in pixels"]
    print_table("The five best boxes of 300 images", header, rows)


if __name__ == "__main__":
    main()
