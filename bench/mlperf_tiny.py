"""Networks of the four kinds in MLPerf Tiny, at its sizes. Their weights are random."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def _separable(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_unit(inputs, inputs, 3, stride, inputs), _unit(inputs, outputs, 1))


def _head(channels: int, classes: int) -> nn.Module:
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.4)
    return nn.Sequential(*pool, nn.Linear(channels, classes), nn.Softmax(1))


def keyword_spotting() -> nn.Module:
    stem = nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU()
    return nn.Sequential(*stem, *(_separable(64, 64) for _ in range(4)), _head(64, 12))


def visual_wake_words() -> nn.Module:
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    blocks = (
        _separable(inputs, outputs, 2 if outputs > inputs > 8 else 1)
        for inputs, outputs in itertools.pairwise(widths)
    )
    return nn.Sequential(_unit(3, 8, 3, 2), *blocks, _head(256, 2))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        second = nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
        self.branch = nn.Sequential(_unit(inputs, outputs, 3, stride), *second)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet8() -> nn.Module:
    blocks = _Residual(16, 16), _Residual(16, 32), _Residual(32, 64)
    return nn.Sequential(_unit(3, 16, 3), *blocks, _head(64, 10))


def autoencoder() -> nn.Module:
    widths = [640, *[128] * 4, 8, *[128] * 4]
    layers = (
        nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU())
        for inputs, outputs in itertools.pairwise(widths)
    )
    return nn.Sequential(*layers, nn.Linear(128, 640))


# With the shape of one sample.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "keyword spotting": (keyword_spotting, (1, 49, 10)),
    "visual wake words": (visual_wake_words, (3, 96, 96)),
    "ResNet-8": (resnet8, (3, 32, 32)),
    "autoencoder": (autoencoder, (640,)),
}


@torch.no_grad()
def with_samples(name: str, count: int) -> tuple[nn.Module, Tensor]:
    """Each BatchNorm has the statistics of the samples, as after training."""
    build, shape = NETWORKS[name]
    model, samples = build(), torch.randn(count, *shape)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = None
    model(samples)
    return model.eval(), samples
