"""Text and images that need no download, for when the user names none."""

import pydoc_data.topics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor


def text_batches(
    tokenizer: Any, paths: Sequence[Path], count: int, length: int = 128
) -> list[Tensor]:
    """Evenly spaced passages of the files, or of Python's reference manual, one to a batch."""
    manual = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    text = (
        "\n".join(path.read_text("utf-8-sig") for path in paths)
        if paths
        else " ".join(manual.split())
    )
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < count * length:
        raise SystemExit(f"The text has {len(tokens)} tokens, but {count * length} are needed")
    passages = tokens.unfold(0, length, len(tokens) // count)
    return list(passages[:count].split(1))


def image_batches(
    paths: Sequence[Path], count: int, size: int = 224, batch: int = 4
) -> list[Tensor]:
    """Random squares, with values from 0 to 1, of the files or of scikit-learn's two photos."""
    files = paths or load_sample_images().filenames
    photos = [Image.open(file).convert("RGB") for file in files]
    crops = []
    for index in range(count * batch):
        photo = photos[index % len(photos)]
        zoom, across, down = torch.rand(3).tolist()
        side = min(photo.size) * (0.4 + 0.6 * zoom)
        left, top = across * (photo.width - side), down * (photo.height - side)
        square = photo.resize((size, size), box=(left, top, left + side, top + side))
        pixels = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8)
        crops.append(pixels.view(size, size, 3).permute(2, 0, 1) / 255)
    return list(torch.stack(crops).split(batch))
