"""A small detector in the style of YOLO, from a camera's bytes to the best boxes."""

import torch
from torch import Tensor, nn

CLASSES, BEST = 3, 5
STRIDES = 8, 16


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.split, self.join = conv(inputs, outputs), conv(3 * half, outputs)
        self.inner = nn.Sequential(conv(half, half, 3), conv(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.split(x).chunk(2, 1)
        return self.join(torch.cat([first, second, second + self.inner(second)], 1))


class Detector(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        stem = conv(3, width, 3, 2), conv(width, width, 3, 2), conv(width, 2 * width, 3, 2)
        self.fine = nn.Sequential(*stem, CrossStage(2 * width, 2 * width))
        self.coarse = nn.Sequential(
            conv(2 * width, 4 * width, 3, 2), CrossStage(4 * width, 4 * width)
        )
        self.up, self.neck = nn.Upsample(scale_factor=2), CrossStage(6 * width, 2 * width)
        self.heads = nn.ModuleList(nn.Conv2d(each * width, 4 + CLASSES, 1) for each in (2, 4))

    def dense(self, pixels: Tensor) -> Tensor:
        """`[images, 4 + classes, cells]`, with each cell's centre, size and scores."""
        fine = self.fine(pixels.permute(0, 3, 1, 2).float() / 255)
        coarse = self.coarse(fine)
        levels, boxes, scores = [self.neck(torch.cat([self.up(coarse), fine], 1)), coarse], [], []
        for head, features, stride in zip(self.heads, levels, STRIDES, strict=True):
            box, score = head(features).flatten(2).split([4, CLASSES], 1)
            cells = torch.cartesian_prod(*(torch.arange(size) for size in features.shape[2:]))
            box = box.sigmoid() * 4
            box[:, :2] = (box[:, :2] - 1.5 + cells.T) * stride
            box[:, 2:] *= 2 * stride
            boxes.append(box)
            scores.append(score)
        return torch.cat([torch.cat(boxes, 2), torch.cat(scores, 2).sigmoid()], 1)

    def forward(self, pixels: Tensor) -> Tensor:
        """`[images, best, 4 + classes]`, from uint8 images that have the channels last."""
        cells = self.dense(pixels).transpose(1, 2)
        best = cells[..., 4:].amax(2).topk(BEST).indices
        return cells.gather(1, best[..., None].expand(-1, -1, 4 + CLASSES))
