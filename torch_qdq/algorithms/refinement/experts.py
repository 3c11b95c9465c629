"""The samples that each expert, or a lone matrix, sees in a product that a module makes itself."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_qdq.algorithms.refinement.products import Product
from torch_qdq.nn import QuantizedLayer
from torch_qdq.nn.parameters import refined
from torch_qdq.readers import Read
from torch_qdq.readers.modules import as_rows


def product_of(read: Read) -> Product | None:
    """With a group for each expert. None unless the weight is a matrix or a stack of them."""
    layer, weight, role = read.layer, read.part.weight, read.role
    is_matrix = len(read.axes) == 1 and weight.dim() - read.axes[0] <= 2 and weight.dim() <= 3
    if role.input_place is None or role.is_convolution or not is_matrix:
        return None
    if not isinstance(layer, QuantizedLayer):
        return Product(
            layer, as_rows(weight, read.axes), groups=_count_experts(read), axes=read.axes
        )
    if weight.dim() > 2 or read.axes[0] == layer.layer_type.channel_axis % 2:
        return None
    weight, bias = refined(weight, getattr(layer, "bias", None), layer.weight_quantizer)
    return Product(layer, as_rows(weight, read.axes), bias)


def tokens_by_expert(read: Read, input: Tensor) -> Iterator[tuple[int, Tensor]]:
    """`input` is that of the product, with its channels last."""
    weight, role, count = read.part.weight, read.role, _count_experts(read)
    if count == 1:
        yield 0, input
        return
    numbers = torch.arange(count, device=weight.device).view(-1, 1, 1).expand(weight.shape)
    numbers = read.part.of(numbers.to(torch.int16), casts=False)
    experts = numbers.reshape(len(numbers), -1)[:, 0].tolist()
    if len(set(experts)) == 1 and (numbers == experts[0]).all():
        yield experts[0], input
    elif role.ends_place is not None:
        yield from zip(
            experts, input.tensor_split(read.args[role.ends_place].tolist()), strict=False
        )
    elif role.batch_dim is not None and input.size(dim := _batch_dim(read)) == len(experts):
        yield from zip(experts, input.unbind(dim), strict=True)
    else:
        yield from ((expert, input) for expert in numbers.unique().tolist())


def _count_experts(read: Read) -> int:
    return len(read.part.weight) if read.part.weight.dim() == 3 else 1


def _batch_dim(read: Read) -> int:
    """Once the channels have been moved to the end."""
    role = read.role
    assert role.input_place is not None
    assert role.batch_dim is not None
    rank = read.args[role.input_place].dim()
    return role.batch_dim % rank - (role.input_dim % rank < role.batch_dim % rank)
