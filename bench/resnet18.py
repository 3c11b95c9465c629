"""ResNet-18 with timm's ImageNet weights, in PyTorch and as the same network in TensorFlow."""

from collections.abc import Callable
from typing import Any

import huggingface_hub
import safetensors.torch
from torch import Tensor, nn

WEIGHTS = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.pool, self.average = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
        for index, width in enumerate([64, 128, 256, 512], 1):
            stage = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
            self.add_module(f"layer{index}", stage)
        self.fc = nn.Linear(512, 1000)

    def blocks(self) -> list[Block]:
        return [each for each in self.modules() if isinstance(each, Block)]

    def forward(self, images: Tensor) -> Tensor:
        x = self.pool(self.bn1(self.conv1(images)).relu())
        for block in self.blocks():
            x = block(x)
        return self.fc(self.average(x).flatten(1))


def pretrained() -> ResNet18:
    model, file = ResNet18(), huggingface_hub.hf_hub_download(WEIGHTS, "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(file))
    return model.eval().requires_grad_(False)


def in_tensorflow(model: ResNet18) -> Callable[[Any], Any]:
    """It takes channels-last images, as a TensorFlow user would write it."""
    import tensorflow as tf

    def padded(x: Any, width: int) -> Any:
        return tf.pad(x, [[0, 0], [width, width], [width, width], [0, 0]]) if width else x

    def convolve(x: Any, convolution: Any, norm: Any) -> Any:
        fused = nn.utils.fuse_conv_bn_eval(convolution, norm)
        weight, stride = fused.weight.permute(2, 3, 1, 0).numpy(), fused.stride[0]
        x = padded(x, fused.padding[0]) if stride > 1 else x
        return (
            tf.nn.conv2d(x, weight, stride, "VALID" if stride > 1 else "SAME") + fused.bias.numpy()
        )

    def forward(images: Any) -> Any:
        x = tf.nn.relu(convolve(images, model.conv1, model.bn1))
        x = tf.nn.max_pool2d(padded(x, 1), 3, 2, "VALID")
        for block in model.blocks():
            y = convolve(tf.nn.relu(convolve(x, block.conv1, block.bn1)), block.conv2, block.bn2)
            x = tf.nn.relu(y + (convolve(x, *block.downsample) if block.downsample else x))
        return tf.reduce_mean(x, [1, 2]) @ model.fc.weight.T.numpy() + model.fc.bias.numpy()

    return forward
