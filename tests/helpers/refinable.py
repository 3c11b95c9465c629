"""A small language model with outliers, and what the tests of `refine` ask of a model."""

import torch
from torch import nn

import torch_qdq as qdq
from models import Forward, calibrate
from torch_qdq.nn.refinement import Refinement

KINDS = "prepare", "prepare_graph"


class LanguageModel(nn.Module):
    """Two layers read one norm, and the head is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(24, 32), nn.Linear(32, 24, bias=False)
        self.norm, self.last_norm = nn.LayerNorm(32), nn.LayerNorm(32)
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)
        self.head.weight = self.embedding.weight
        with torch.no_grad():
            self.embedding.weight /= 8
            for norm in self.norm, self.last_norm:
                norm.weight[3] = 60
            for reader in self.gate, self.up, self.head:
                reader.weight[:, 3] /= 10

    def forward(self, tokens):
        x = self.embedding(tokens)
        normed = self.norm(x)
        x = x + self.down(self.gate(normed).sigmoid() * self.up(normed))
        return self.head(self.last_norm(x))


def tokens(count):
    return torch.randint(24, (count, 7))


def prepared(kind, model, batch, **options):
    example = [batch] * (kind == "prepare_graph")
    if isinstance(model, LanguageModel):
        options["overrides"] = {"embedding": None}
    return calibrate(getattr(qdq, kind)(model, *example, **options), batch)


def refinements(model):
    """The names of the parts that are in use."""
    found = (each.parts() for each in model.modules() if isinstance(each, Refinement))
    return {name for parts in found for name in parts}


def correlated(*shape):
    """Along every axis but the first."""
    x = torch.randn(shape)
    for axis in range(1, len(shape)):
        x = x + 2 * x.mean(axis, keepdim=True) + x.roll(1, axis)
    return x


def lopsided(middle):
    """The channels between its layers have very different sizes."""
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1)
    sizes = torch.logspace(-1.5, 1.5, 8)
    layers[0].weight.data *= sizes.view(-1, 1, 1, 1)
    layers[0].bias.data *= sizes
    layers[1].weight.data /= sizes.view(-1, 1, 1, 1)
    return Forward(middle, first=layers[0], second=layers[1], third=layers[2])


@torch.no_grad()
def error_of(model, float_model, *inputs):
    expected = float_model(*inputs)
    return float((model(*inputs) - expected).float().norm() / expected.float().norm())


@torch.no_grad()
def uneven_block(activation, spread=60):
    """One channel of its depthwise convolution's input is far louder than the others."""
    model = nn.Sequential(
        nn.Conv2d(4, 8, 1),
        activation(),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        activation(),
        nn.Conv2d(8, 4, 1, bias=False),
    )
    model[0].weight[0] *= spread
    model[2].weight[0] /= spread
    return model.requires_grad_(False)


class Detecting(nn.Module):
    """Has a gate with factors, parts that stay apart, and a topk. A stored pickle names it."""

    def __init__(self):
        super().__init__()
        self.block = uneven_block(nn.Hardswish).requires_grad_()

    def forward(self, x):
        y = self.block(x).flatten(2).sigmoid()
        return torch.cat([y[:, :2] * 640, y[:, 2:]], 1).topk(3).values
