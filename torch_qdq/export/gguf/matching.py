"""Finds the transform of each tensor, as the one that agrees with the template's values.

Training has moved the model's values, so they need only be near.
"""

import collections
import math
import operator
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.export.gguf.container import Entry
from torch_qdq.export.gguf.origins import EMBEDDING, HEAD, Origin, origins_of, role_of
from torch_qdq.export.gguf.template import ADVICE, Template
from torch_qdq.export.gguf.transforms import PADDING, Transform, gathered, transforms_for
from torch_qdq.integrations import transformers
from torch_qdq.run.progress import progress_bar

# The converter computes these from the configuration.
CONSTANTS = {"rope_freqs", "rope_factors_long", "rope_factors_short"}

_PLAIN_ROPES = "default", "linear", "yarn", "llama3"  # The converter copies their numbers.
_ROPE_KEYS = "freq_base", "scaling.factor"
_SAMPLED_ROWS = 256
_MOST_DISTANCE = 0.5  # Of a row. Equal rows have 0, and unrelated ones about 1.
_MOST_ASTRAY = 0.1  # The share of a matrix's squares that may be in rows further off than that.
_MOST_GAIN = 4 / 3  # Training adds to a matrix, but hardly scales it.
_VECTOR_DRIFT = 0.25  # How far training may move a constant vector, such as a bias of zeros.


@dataclass(frozen=True, eq=False)
class Match:
    """`entry` has the rows `order` of the model's tensors `names`, after `transform`."""

    entry: Entry
    names: tuple[str, ...]
    transform: Transform
    order: Tensor


@dataclass(frozen=True)
class _Agreement:
    distance: float
    is_near: bool


def match_tensors(checkpoint: Checkpoint, template: Template, shows: bool) -> dict[str, Match]:
    """By the template's names. A head that it lacks is laid out as its embedding is."""
    origins = origins_of(checkpoint.names, template)
    _check_names(checkpoint, template, origins)
    _check_rope(checkpoint, template)
    entries = [each for each in template.entries.values() if each.name in origins]

    def order_of(entry: Entry, transform: Transform) -> Tensor | None:
        origin = origins[entry.name]
        return transform.order(entry, origin, _shapes(checkpoint, origin), template)

    by_role: dict[str, dict[Entry, dict[Transform, _Agreement]]] = collections.defaultdict(dict)
    for entry in progress_bar(entries, "Matching", "tensor", shows):
        role, origin = role_of(entry.name), origins[entry.name]
        orders = {t: o for t in transforms_for(role) if (o := order_of(entry, t)) is not None}
        if not orders:
            shape = tuple(_shapes(checkpoint, origin)[0])
            raise _refusal(entry, origin, f"its shape is {entry.shape}, and the model's {shape}")
        tensors = [checkpoint.original(name) for name in origin.names]
        _check_finite(origin, tensors)
        by_role[role][entry] = _agreements(template, entry, tensors, orders)

    # One layer alone may not tell, and a bias has to follow its weight.
    chosen = {role: _best(role, [*found.values()]) for role, found in by_role.items()}
    if HEAD in origins and HEAD not in template.entries and EMBEDDING in template.entries:
        like = template.entries[EMBEDDING]
        entries.append(Entry(HEAD, like.shape, like.type))
        chosen["output"] = chosen["token_embd"]

    matches = {}
    for entry in entries:
        role, origin = role_of(entry.name), origins[entry.name]
        order, found = order_of(entry, chosen[role]), by_role[role].get(entry)
        if order is None or (found and not found[chosen[role]].is_near):
            reason = "their values disagree, as with another model or an unknown transform"
            raise _refusal(entry, origin, reason)
        matches[entry.name] = Match(entry, origin.names, chosen[role], order)
    if EMBEDDING in matches:
        _check_vocabulary(checkpoint, template, matches[EMBEDDING])
    return matches


def _check_names(checkpoint: Checkpoint, template: Template, origins: dict[str, Origin]) -> None:
    for name in template.entries:
        if name not in origins and role_of(name) not in CONSTANTS:
            raise ValueError(f"template has {name!r}, but model has no such tensor. {ADVICE}")
    model, used = checkpoint.model, {name for each in origins.values() for name in each.names}
    elsewhere = transformers.beside_the_language_model(model)
    for name, _ in model.named_parameters(remove_duplicate=False):
        is_ours = model.get_submodule(name.rpartition(".")[0]) not in elsewhere
        if name in checkpoint.names and name not in used and (is_ours or name in checkpoint.places):
            raise ValueError(f"model has {name!r}, but template has no such tensor. {ADVICE}")


def _check_rope(checkpoint: Checkpoint, template: Template) -> None:
    """Fine-tuning for a longer context changes it, and no tensor would show that."""
    kinds = transformers.rope_parameters_of(checkpoint.model)
    if not kinds or any(each.get("rope_type") not in _PLAIN_ROPES for each in kinds):
        return
    base, factor = (template.value(f"{template.architecture}.rope.{k}") for k in _ROPE_KEYS)
    bases = [each["rope_theta"] for each in kinds]
    factors = [each["factor"] if each["rope_type"] in ("linear", "yarn") else 1 for each in kinds]
    for what, theirs, ours in ("base", base, bases), ("scaling", factor or 1, [max(factors)]):
        if theirs is not None and not any(math.isclose(theirs, v, rel_tol=1e-6) for v in ours):
            raise ValueError(
                f"template has a RoPE {what} of {theirs:g}, but model has {max(ours):g}. Make the "
                "template from a model with these settings"
            )


def _check_finite(origin: Origin, tensors: list[Tensor]) -> None:
    for name, tensor in zip(origin.names, tensors, strict=True):
        if not all(each.isfinite() for each in tensor.aminmax()):
            raise ValueError(f"model has values that are not finite in {name!r}")


def _check_vocabulary(checkpoint: Checkpoint, template: Template, match: Match) -> None:
    origin, padding = Origin(match.names), (match.order == PADDING).nonzero().flatten()
    ours = math.prod(_shapes(checkpoint, origin)[0]) // match.entry.row_length
    counts = f"it has {len(match.order)} tokens, and the model {ours}"
    if len(padding) and template.floats(match.entry, padding).any():
        raise _refusal(match.entry, origin, counts)
    if ours > len(match.order):
        warnings.warn(
            f"The last rows of {match.names[0]!r} are left out, as template lacks them: {counts}."
            " If those are tokens that you added, make the template from the model that has them",
            stacklevel=4,
        )


def _shapes(checkpoint: Checkpoint, origin: Origin) -> list[torch.Size]:
    return [operator.attrgetter(name)(checkpoint.model).shape for name in origin.names]


def _refusal(entry: Entry, origin: Origin, reason: str) -> ValueError:
    return ValueError(
        f"template's {entry.name!r} does not correspond to model's {origin.names[0]!r}: {reason}. "
        + ADVICE
    )


def _agreements(
    template: Template, entry: Entry, tensors: list[Tensor], orders: dict[Transform, Tensor]
) -> dict[Transform, _Agreement]:
    # At random, as even steps could all fall on the rows that a permutation leaves in place.
    rows = torch.randperm(entry.row_count, generator=torch.Generator().manual_seed(0), device="cpu")
    rows = rows if entry.is_vector else rows[:_SAMPLED_ROWS]
    theirs = template.floats(entry, rows).double()
    compare = _of_vectors if entry.is_vector else _of_matrices
    return {
        each: compare(gathered([each.as_rows(t, entry) for t in tensors], order[rows]), theirs)
        for each, order in orders.items()
    }


def _of_vectors(ours: Tensor, theirs: Tensor) -> _Agreement:
    """About their means, since any two norms are alike in being near 1."""
    ours = ours.double()
    spread = ours.var(correction=0) + theirs.var(correction=0)
    room = spread + _VECTOR_DRIFT**2 + 0.01 * theirs.square().mean()
    distance = float((ours - theirs).square().mean() / room)
    return _Agreement(distance, distance <= _MOST_DISTANCE)


def _of_matrices(ours: Tensor, theirs: Tensor) -> _Agreement:
    ours = ours.double()
    errors, squares = (ours - theirs).square().sum(1), theirs.square().sum(1)
    both, total = ours.square().sum(1) + squares, squares.sum()
    astray = squares[errors > _MOST_DISTANCE * both].sum()
    is_unscaled = total / _MOST_GAIN <= (ours * theirs).sum() <= total * _MOST_GAIN
    distance = float(errors.sum() / both.sum().clamp(min=1e-300))
    return _Agreement(distance, bool(is_unscaled and astray <= _MOST_ASTRAY * total))


def _best(role: str, found: list[dict[Transform, _Agreement]]) -> Transform:
    def total(transform: Transform) -> float:
        return sum(each[transform].distance if transform in each else math.inf for each in found)

    return min(transforms_for(role), key=total)
