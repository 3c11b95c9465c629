"""Keeps transformers from tying a float weight to one that is packed."""

from typing import Any

from torch import nn

Stated = dict[Any, dict[str, str]]  # For each model of transformers, its targets and sources.


def stated_in(model: nn.Module) -> Stated:
    """To be asked while all the parameters are there, as it may state them by patterns."""
    modules: Any = model.modules()
    return {
        each: each.get_expanded_tied_weights_keys()
        for each in modules
        if hasattr(type(each), "get_expanded_tied_weights_keys")
    }


def keep_those_of_floats(stated: Stated) -> None:
    for model, own in stated.items():
        names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        of_all = getattr(model, "all_tied_weights_keys", {})
        model._tied_weights_keys, model.all_tied_weights_keys = (
            {target: source for target, source in each.items() if {target, source} <= names}
            for each in (own, of_all)
        )
