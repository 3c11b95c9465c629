"""Tiny float networks of the well-known kinds, written with the habits of real model code."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 10


def conv_norm(inputs, outputs, kernel=1, stride=1, groups=1, activation=None, padding=None):
    padding = kernel // 2 if padding is None else padding
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
    last = [activation(inplace=True)] if activation else []
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *last)


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        reshapes = stride > 1 or inputs != outputs
        self.downsample = conv_norm(inputs, outputs, 1, stride) if reshapes else None

    def forward(self, x):
        identity = x if self.downsample is None else self.downsample(x)
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += identity
        return self.relu(out)


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.reduce = conv_norm(inputs, outputs // 2, activation=nn.ReLU)
        self.spatial = conv_norm(outputs // 2, outputs // 2, 3, stride, activation=nn.ReLU)
        self.expand = conv_norm(outputs // 2, outputs)
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = conv_norm(inputs, outputs, 1, stride) if reshapes else nn.Identity()

    def forward(self, x):
        out = self.expand(self.spatial(self.reduce(x)))
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


class SqueezeExcite(nn.Module):
    def __init__(self, channels, activation, gate):
        super().__init__()
        self.squeeze = nn.Conv2d(channels, 8, 1)
        self.excite = nn.Conv2d(8, channels, 1)
        self.activation, self.gate = activation(), gate()

    def forward(self, x):
        squeezed = self.activation(self.squeeze(F.adaptive_avg_pool2d(x, 1)))
        return x * self.gate(self.excite(squeezed))


class StochasticDepth(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.survival = 1 - rate

    def forward(self, x):
        if not self.training:
            return x
        return x * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(self.survival).div_(self.survival)


class SamePad(nn.Module):
    """TensorFlow's padding, which follows the input's size and puts the odd element last."""

    def __init__(self, kernel, stride):
        super().__init__()
        self.kernel, self.stride = kernel, stride

    def forward(self, x):
        down, across = (self.kernel - (size % self.stride or self.stride) for size in x.shape[2:])
        return F.pad(x, (across // 2, across - across // 2, down // 2, down - down // 2))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride, activation, excite=None, efficient=False):
        super().__init__()
        wide = 2 * inputs
        self.layers = nn.Sequential(
            conv_norm(inputs, wide, activation=activation),
            *([SamePad(kernel, stride)] if efficient else []),
            conv_norm(wide, wide, kernel, stride, wide, activation, 0 if efficient else None),
            *([SqueezeExcite(wide, *excite)] if excite else []),
            conv_norm(wide, outputs),
        )
        self.drop = StochasticDepth(0.2) if efficient else nn.Identity()
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + self.drop(self.layers(x)) if self.residual else self.layers(x)


def norm_relu_conv(inputs, outputs, kernel):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv)


class DenseBlock(nn.Module):
    def __init__(self, inputs, depth, growth=8):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(norm_relu_conv(channels, 16, 1), norm_relu_conv(16, growth, 3))
            for channels in range(inputs, inputs + depth * growth, growth)
        )

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class Classifier(nn.Module):
    def __init__(self, features, *head):
        super().__init__()
        self.features = nn.Sequential(*features)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Sequential(*head)

    def forward(self, x):
        return self.head(torch.flatten(self.pool(self.features(x)), 1))


def resnet(block, width):
    stem = conv_norm(3, 8, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)
    blocks = block(8, width, 1), block(width, 2 * width, 2), block(2 * width, 2 * width, 1)
    return Classifier([*stem, *blocks], nn.Linear(2 * width, CLASSES))


def mobile_features(activation, **options):
    return [
        conv_norm(3, 8, 3, 2, activation=activation),
        InvertedResidual(8, 16, 3, 2, activation, **options),
        InvertedResidual(16, 16, 5, 1, activation, **options),
        conv_norm(16, 32, activation=activation),
    ]


def mobilenet_v2():
    return Classifier(mobile_features(nn.ReLU6), nn.Dropout(0.2), nn.Linear(32, CLASSES))


def mobilenet_v3():
    features = mobile_features(nn.Hardswish, excite=(nn.ReLU, nn.Hardsigmoid))
    hidden = nn.Linear(32, 32), nn.Hardswish(inplace=True), nn.Dropout(0.2, inplace=True)
    return Classifier(features, *hidden, nn.Linear(32, CLASSES))


def efficientnet():
    features = mobile_features(nn.SiLU, excite=(nn.SiLU, nn.Sigmoid), efficient=True)
    return Classifier(features, nn.Dropout(0.2, inplace=True), nn.Linear(32, CLASSES))


def densenet():
    stem = conv_norm(3, 8, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)
    blocks = DenseBlock(8, 2), norm_relu_conv(24, 16, 1), nn.AvgPool2d(2), DenseBlock(16, 1)
    return Classifier([*stem, *blocks, nn.BatchNorm2d(24), nn.ReLU()], nn.Linear(24, CLASSES))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        stage = partial(conv_norm, kernel=3, activation=nn.ReLU)
        self.down = nn.ModuleList([stage(3, 8), stage(8, 8), stage(8, 16)])
        self.pool = nn.MaxPool2d(2)
        self.bottom = stage(16, 32)
        self.transposed = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.nearest = nn.Upsample(scale_factor=2)
        self.up = nn.ModuleList([stage(32, 16), stage(24, 8), stage(16, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = self.pool(skips[-1])
        x = self.up[0](torch.cat([skips[2], self.transposed(self.bottom(x))], dim=1))
        x = self.up[1](torch.cat([skips[1], self.nearest(x)], dim=1))
        x = F.interpolate(x, size=skips[0].shape[2:], mode="bilinear", align_corners=False)
        return self.head(self.up[2](torch.cat([skips[0], x], dim=1)))


class GatedBlock(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.past = 2 * dilation
        self.filter = nn.Conv1d(channels, channels, 3, dilation=dilation)
        self.gate = nn.Conv1d(channels, channels, 3, dilation=dilation)
        self.mix = nn.Conv1d(channels, channels, 1)

    def forward(self, x):
        causal = F.pad(x, (self.past, 0))
        return x + self.mix(torch.tanh(self.filter(causal)) * torch.sigmoid(self.gate(causal)))


class AudioNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv1d(1, 16, 9, 2, 4), nn.BatchNorm1d(16), nn.LeakyReLU(0.1, True), nn.MaxPool1d(2)
        )
        self.blocks = nn.Sequential(GatedBlock(16, 1), GatedBlock(16, 4))
        self.widen = nn.Conv1d(16, 32, 3)
        self.norm = nn.BatchNorm1d(32)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x):
        x = F.leaky_relu(self.norm(self.widen(self.blocks(self.stem(x)))), 0.2)
        return self.head(self.dropout(x.mean(dim=-1)))


@torch.no_grad()
def settle_norms(model, *inputs):
    """Gives each BatchNorm random parameters and its input's statistics, as training would."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    norms = [module for module in model.eval().modules() if isinstance(module, kinds)]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.3)
        norm.train().momentum = 1.0
    model(*inputs)
    for norm in norms:
        norm.eval().momentum = 0.1
    return model


def _seeded(build, shape=(3, 32, 32)):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return settle_norms(build(), torch.randn(16, *shape)), shape


# Each gives the model in eval mode, and the shape of one sample. Inputs are standard normal.
NETWORKS = {
    "resnet18": partial(_seeded, partial(resnet, BasicBlock, 8)),
    "resnet50": partial(_seeded, partial(resnet, Bottleneck, 16)),
    "mobilenet_v2": partial(_seeded, mobilenet_v2),
    "mobilenet_v3": partial(_seeded, mobilenet_v3),
    "efficientnet": partial(_seeded, efficientnet),
    "densenet": partial(_seeded, densenet),
    "unet": partial(_seeded, UNet),
    "audio": partial(_seeded, AudioNet, (1, 256)),
}
