"""Text and images that need no download, for when the user names none."""

import pydoc_data.topics
import re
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
    return _passages(tokenizer, _text_of(paths), count, length)


def training_and_test_text(
    tokenizer: Any, paths: Sequence[Path], training: int, test: int, length: int = 128
) -> tuple[list[Tensor], list[Tensor]]:
    """That many passages of the text's first three quarters, and of its last quarter."""
    # The manual has some sections twice, which would put test sentences into the training.
    text = "".join(dict.fromkeys(re.split(r"(?<=\.)(?=\s)", _text_of(paths))))
    cut = len(text) * 3 // 4
    return (
        _passages(tokenizer, text[:cut], training, length),
        _passages(tokenizer, text[cut:], test, length),
    )


def _text_of(paths: Sequence[Path]) -> str:
    if paths:
        return "\n".join(path.read_text("utf-8-sig") for path in paths)
    manual = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    return " ".join(manual.split())


def _passages(tokenizer: Any, text: str, count: int, length: int) -> list[Tensor]:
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
