"""`export_gguf`."""

import importlib.util
import os

import torch
from torch import nn

from torch_qdq._checks import check_flags
from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.export.files import checked_path, replacing
from torch_qdq.run.modes import plain_settings
from torch_qdq.run.progress import progress_bar, shows_progress


def export_gguf(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    template: str | os.PathLike[str],
    verify: bool = True,
    progress: bool | None = None,
) -> None:
    """Writes a file for llama.cpp, with the very codes and scales that the model simulates.

    It takes one tensor at a time. If it fails, an earlier file at `path` stays as it was.

    Args:
        model: A model of transformers from `prepare(target="gguf")`, with any adapters merged.
        path: The file to write. It may be `template`.
        template: The F32, F16 or BF16 file that llama.cpp's `convert_hf_to_gguf.py` makes of the
            float model, or of the model that it was fine-tuned from. It gives the metadata, the
            tokenizer and the layout of each tensor. All weights are those of `model`.
        verify: Reads the file back, and raises unless each tensor equals the simulation's.
        progress: Whether to show progress bars. By default, only on a terminal or in a notebook.
    """
    check_flags(verify=verify)
    destination, shows = checked_path(path), shows_progress(progress)
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("export_gguf needs the gguf extra: pip install gguf")
    import gguf

    from torch_qdq.export.gguf import container
    from torch_qdq.export.gguf.contents import Contents
    from torch_qdq.export.gguf.matching import match_tensors
    from torch_qdq.export.gguf.template import Template

    like = Template(template)
    with plain_settings(), replacing(destination) as written:
        checkpoint = Checkpoint(model, "gguf", "export_gguf")
        contents = Contents(checkpoint, like, match_tensors(checkpoint, like, shows))
        facts = {
            "general.file_type": contents.file_type(),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        metadata = like.metadata | {
            key: gguf.GGUFValue(value, gguf.GGUFValueType.UINT32) for key, value in facts.items()
        }
        names = progress_bar(contents.entries, "Writing", "tensor", shows)
        tensors = (torch.cat([*contents.stored(name)]) for name in names)
        container.write(written, metadata, contents.entries.values(), tensors)
        if verify:
            file = container.File(written)
            for name in progress_bar(contents.entries, "Verifying", "tensor", shows):
                contents.check(file, name)
