"""A small language model with outliers, and what the tests of `refine` ask of a model."""

import torch
from torch import nn

import torch_qdq as qdq
from models import calibrate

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
    return {key.rpartition(".")[2] for key in model.state_dict() if "refinement" in key}
