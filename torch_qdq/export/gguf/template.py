"""The float file from llama.cpp's converter, whose metadata and layout an export takes."""

import os
from pathlib import Path

import gguf

from torch_qdq.export.gguf.blocks import FLOAT_TYPES
from torch_qdq.export.gguf.container import File

ADVICE = "Make it from this model, or its base, with convert_hf_to_gguf.py --outtype f16"


class Template(File):
    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"template must be a str or a path, but got {type(path).__name__}")
        shown, path = repr(str(path)), Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"template must name a GGUF file, but got {shown}. {ADVICE}")
        try:
            super().__init__(path)
        except (LookupError, OverflowError, ValueError) as error:
            raise ValueError(f"template {shown} is damaged, or no GGUF file. {ADVICE}") from error
        if problem := self._problem():
            raise ValueError(f"template {shown} {problem}. {ADVICE}")
        self.architecture = self.value("general.architecture")
        known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        if self.architecture not in known:
            raise ValueError(
                f"template {shown} has the architecture {self.architecture!r}, which the gguf "
                "package does not know; try pip install --upgrade gguf"
            )
        # No model has more blocks than tensors, whatever a damaged file says.
        blocks = min(self.count("block_count"), len(self.entries))
        self.names = gguf.get_tensor_name_map(known[self.architecture], blocks)

    def count(self, key: str) -> int:
        """0 if there is none, or one for each block."""
        value = self.value(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0

    def _problem(self) -> str | None:
        if self.value("split.count") not in (None, 0, 1):
            return "is one part of a split file, which llama-gguf-split --merge can join"
        if self.endianness != gguf.GGUFEndian.LITTLE:
            return "is big-endian"
        if not self.entries:
            return "has no tensors"
        for each in self.entries.values():
            if each.type not in FLOAT_TYPES.values():
                return f"is quantized already: {each.name!r} is {each.type.name}"
        return None
