"""All that a folder holds for a model: its tensors under the file's names, and its configs."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.export.compressed_tensors import layers, schemes
from torch_qdq.integrations.stored_names import StoredNames


class Contents:
    """`names` are the model's, without those that transformers ties to another as it loads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._model: Any = checkpoint.model
        self.stored = StoredNames(self._model, checkpoint.names)
        self.names = [name for name in checkpoint.names if not self._is_tied(name)]

    def tensors(self, name: str) -> Iterator[dict[str, Tensor]]:
        if name in self.checkpoint.places:
            yield from layers.tensors_of(self.checkpoint, self.stored, name, self._model.dtype)
        else:
            yield self.floats(name)

    def floats(self, name: str) -> dict[str, Tensor]:
        # A norm's factors are powers of two, so its own dtype holds the products.
        tensor = self.checkpoint.floats(name).to(self.stored.dtype_of(name))
        return self.stored.of(name, tensor)

    def write_configs(self, folder: Path) -> None:
        model = self._model
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.quantization_config = schemes.quantization_config(self.checkpoint, self.stored)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

    def _is_tied(self, name: str) -> bool:
        source = getattr(self._model, "all_tied_weights_keys", {}).get(name)
        if source not in self.checkpoint.names or self.checkpoint.places.keys() & {name, source}:
            return False
        first, second = (self.checkpoint.original(each) for each in (name, source))
        return first.equal(second.to(first.device))
