"""Words the warnings of what `prepare` leaves in float without being asked to."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch_qdq.nn.layer import weight_of
from torch_qdq.nn.model_tree import MOST_IN_FLOAT
from torch_qdq.nn.settings import Settings
from torch_qdq.preparation import eligibility
from torch_qdq.preparation.candidates import Candidates, module_of
from torch_qdq.preparation.own_weights import OwnWeight


def gaps(
    found: Candidates, wanted: Mapping[Any, Settings], quantized: Collection[Any], all_weights: bool
) -> Iterator[str]:
    """`wanted` has all that the options ask for."""
    holders = set(map(module_of, quantized))
    if reasons := [
        f"{found.names[each][0]!r} ({reason})"
        for each, reason in found.obstacles.items()
        if each in wanted and each not in holders
    ]:
        yield f"These layers stay in float: {', '.join(reasons)}"

    sizes = {each: _count_weights(each) for each in (*found.layers, *found.own_weights)}
    missed = [
        w for w in found.own_weights if w in wanted and wanted[w].weights and w not in quantized
    ]
    share = sum(sizes[each] for each in missed) / max(sum(sizes.values()), 1)
    if share > MOST_IN_FLOAT:
        largest = found.names[max(missed, key=sizes.__getitem__)][0]
        advice = "all_weights=True quantizes those that a module reads by itself"
        yield (
            f"{share:.0%} of the weights stay in float, embeddings aside, such as {largest!r}; "
            f"{'report lists the reasons' if all_weights else advice}"
        )


def _count_weights(candidate: Any) -> int:
    if isinstance(candidate, OwnWeight):
        return candidate.tensor.numel()
    return 0 if eligibility.is_embedding(candidate) else weight_of(candidate).numel()
