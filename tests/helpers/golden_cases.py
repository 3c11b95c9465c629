"""Reads tests/golden: calls, with the answers that the runtimes themselves gave."""

import functools
import json
from pathlib import Path

import numpy as np
import torch

_FOLDER = Path(__file__).parents[1] / "golden"
_ACTIVATIONS = {
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": torch.nn.functional.gelu,
    "elu": torch.nn.functional.elu,
}

CASES = json.loads((_FOLDER / "cases.json").read_text(encoding="utf-8"))


@functools.cache
def _arrays(op):
    with np.load(_FOLDER / f"{op}.npz") as archive:
        return dict(archive)


def decode(case, field):
    def decoded(value):
        match value:
            case {"array": key}:
                return torch.tensor(_arrays(case["op"])[key])
            case {"dtype": str(name)}:
                return getattr(torch, name)
            case {"fn": name}:
                return _ACTIVATIONS[name]
            case dict():
                return {key: decoded(each) for key, each in value.items()}
            case list():
                return [decoded(each) for each in value]
        return value

    return decoded(case[field])
