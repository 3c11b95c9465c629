"""Times a refined 4-bit layer against an unrefined one, on one token. Prints Markdown."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

import torch_qdq as qdq
from timing import time_in_turns

SHAPES = (576, 1536), (4096, 4096)
WEIGHTS = 32 * 2**20  # Of all layers together, so that they come from memory as in a model.


def refined(layers: Any, *, has_factors: bool) -> Any:
    """The time does not depend on the values, so these are random."""
    layers = copy.deepcopy(layers)
    for layer in layers:
        if has_factors:
            factors = torch.randint(-2, 3, (layer.in_features,)).exp2()
            layer.refinement.scale(input_factors=1 / factors, column_factors=factors)
        layer.refinement.change(offsets=torch.randint(-1, 2, layer.weight.shape, dtype=torch.int8))
    return layers


def run(layers: Any, token: torch.Tensor) -> None:
    for layer in layers:
        layer(token)


@torch.no_grad()
def row(inputs: int, outputs: int, dtype: torch.dtype) -> str:
    count = WEIGHTS // (inputs * outputs)
    model = nn.Sequential(*(nn.Linear(inputs, outputs, bias=False) for _ in range(count)))
    plain = qdq.prepare(model.to(dtype), weights=qdq.WeightSpec(4, block_size=32), activations=None)
    models = plain, refined(plain, has_factors=False), refined(plain, has_factors=True)
    token = torch.randn(1, inputs, dtype=dtype)
    base, *others = time_in_turns([partial(run, each, token) for each in models], turn=0.1)
    cells = f"{inputs} to {outputs}", str(dtype).removeprefix("torch."), f"{base / count * 1e3:.2f}"
    return f"| {' | '.join([*cells, *(f'{each / base:.2f}' for each in others)])} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Layer | dtype | Unrefined, ms | With GPTQ | With factors too |")
    print("| --- | --- |" + " ---: |" * 3)
    for dtype in torch.float32, torch.bfloat16:
        for shape in SHAPES:
            print(row(*shape, dtype), flush=True)
