"""The torch functions that multiply by a weight, and the dimensions that each sums over."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Role:
    """What a function does with one operand, if that is a weight. Places count its arguments.

    Attributes:
        summed: The operand's dimensions that the product sums over.
        input_dim: The input's dimension that meets them.
        batch_dim: The input's dimension that runs along the operand's first, if they are paired.
        ends_place: That of the ends of each expert's tokens, in a grouped product.
    """

    place: int
    summed: tuple[int, ...]
    input_place: int | None = None
    input_dim: int = -1
    batch_dim: int | None = None
    bias_place: int | None = None
    ends_place: int | None = None
    is_convolution: bool = False


Roles = Callable[[list[Any]], list[Role]]


def _linear(args: list[Any]) -> list[Role]:
    return [Role(1, (-1,), 0, bias_place=2), Role(0, (-1,), 1)]


def _matmul(left: int, right: int, args: list[Any]) -> list[Role]:
    ranks = args[left].dim(), args[right].dim()
    inner, batch = -min(ranks[1], 2), -3 if min(ranks) > 2 else None
    return [Role(right, (inner,), left, -1, batch), Role(left, (-1,), right, inner, batch)]


def _grouped(args: list[Any]) -> list[Role]:
    if args[0].dim() == 2 and args[1].dim() == 3:
        return [Role(1, (-2,), 0, ends_place=2)]
    return _matmul(0, 1, args)


def _convolution(is_transposed: bool, args: list[Any]) -> list[Role]:
    rank = args[1].dim()
    summed = 0 if is_transposed else 1, *range(2, rank)
    return [Role(1, summed, 0, 1 - rank, bias_place=2, is_convolution=True)]


def _einsum(args: list[Any]) -> list[Role]:
    given, arrow, output = args[0].replace(" ", "").partition("->")
    terms, roles = [_dims_by_letter(each) for each in given.split(",")], []
    for index, term in enumerate(terms):
        others = [each for at, each in enumerate(terms) if at != index]
        shared = [letter for letter in term if any(letter in each for each in others)]
        summed = [letter for letter in shared if not arrow or letter not in output]
        dims = tuple(term[letter] for letter in summed)
        if summed and len(others) == 1:
            batch_dim = None if shared[0] in summed or term[shared[0]] else others[0][shared[0]]
            roles.append(Role(index + 1, dims, 2 - index, others[0][summed[-1]], batch_dim))
        elif summed:
            roles.append(Role(index + 1, dims))
    return roles


def _dims_by_letter(term: str) -> dict[str, int]:
    before, _, after = term.partition("...")
    dims = {letter: dim for dim, letter in enumerate(before)}
    return dims | {letter: dim - len(after) for dim, letter in enumerate(after)}


_MATRICES = partial(_matmul, 0, 1)
_SUMS = partial(_matmul, 1, 2)

# By the function's name: the keywords of its first arguments, and their roles.
PRODUCTS: dict[str, tuple[tuple[str, ...], Roles]] = {
    "linear": (("input", "weight", "bias"), _linear),
    "matmul": (("input", "other"), _MATRICES),
    "__matmul__": ((), _MATRICES),
    "__rmatmul__": ((), partial(_matmul, 1, 0)),
    "mv": (("input", "vec"), _MATRICES),
    "mm": (("input", "mat2"), _MATRICES),
    "bmm": (("input", "mat2"), _MATRICES),
    "addmm": (("input", "mat1", "mat2"), _SUMS),
    "baddbmm": (("input", "batch1", "batch2"), _SUMS),
    "einsum": ((), _einsum),
    "_grouped_mm": (("input", "mat2", "offs"), _grouped),
    **{
        f"conv{kind}{rank}d": (("input", "weight", "bias"), partial(_convolution, bool(kind)))
        for kind in ("", "_transpose")
        for rank in (1, 2, 3)
    },
}


def operands_of(name: str, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """A product's arguments in the places that its roles count, and its other options."""
    keywords, given, options = PRODUCTS[name][0], list(args), dict(kwargs)
    while len(given) < len(keywords) and keywords[len(given)] in options:
        given.append(options.pop(keywords[len(given)]))
    if name == "einsum" and isinstance(given[-1], list | tuple):
        given = [*given[:-1], *given[-1]]
    return given, options


# Each takes matrices with a row for each output, and most of their inputs arise within it.
RECURRENT = {
    kind + cell for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")
}
