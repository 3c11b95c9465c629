"""A small convolutional network on scikit-learn's 8x8 digits, and how to train it."""

import math
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

BATCH_SIZE = 64


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


def load() -> tuple[Split, Split]:
    """The training set, and every fourth image as the test set."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(digits)
    is_test = torch.arange(len(labels)) % 4 == 0
    return Split(images[~is_test], labels[~is_test]), Split(images[is_test], labels[is_test])


def network() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


def train(model: nn.Module, data: Split, epochs: int, learning_rate: float) -> nn.Module:
    optimizer = torch.optim.Adam(model.train().parameters(), learning_rate)
    steps = epochs * math.ceil(len(data.labels) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(data.labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    return (model(data.images).argmax(1) == data.labels).float().mean().item()
