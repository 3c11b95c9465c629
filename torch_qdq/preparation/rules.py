"""What a target's files demand of `prepare`, beyond their rounding."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from torch_qdq.nn.settings import Settings
from torch_qdq.preparation.overrides import TENSORS


class Rules:
    """For one call. These demand nothing. A candidate is a module or an `OwnWeight`.

    Attributes:
        embeddings: As for `prepare`, as is `all_weights`. A target may turn them on.
        varied: The tensors that an override's bare width or format changes.
    """

    varied: Collection[str] = TENSORS

    def __init__(self, model: nn.Module, *, embeddings: bool, all_weights: bool) -> None:
        self.model, self.embeddings, self.all_weights = model, embeddings, all_weights

    def options_of(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of `prepare` or of an override, while a bare width still differs from a spec."""
        return given

    def defaults_of(self, candidate: Any, defaults: Settings) -> Settings:
        """Its settings before the overrides."""
        return defaults

    def fitted(self, wanted: dict[Any, Settings], names: Mapping[Any, str]) -> dict[Any, Settings]:
        """As the format has them. Raises ValueError for what it cannot hold."""
        return wanted

    def finish(self, prepared: nn.Module) -> None:
        """For what the quantizers of a runtime do that their settings do not say."""
