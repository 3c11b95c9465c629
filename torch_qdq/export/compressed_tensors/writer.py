"""`export_compressed_tensors`."""

import contextlib
import importlib.util
import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_qdq._checks import check_flags
from torch_qdq.export.checkpoint import Checkpoint
from torch_qdq.export.files import replacing
from torch_qdq.integrations import fused_layers
from torch_qdq.nn import model_tree
from torch_qdq.run import models
from torch_qdq.run.modes import plain_settings
from torch_qdq.run.progress import progress_bar, shows_progress


def export_compressed_tensors(
    quantized: nn.Module,
    folder: str | os.PathLike[str],
    *,
    verify: bool = True,
    progress: bool | None = None,
) -> None:
    """Writes the model's own codes as a folder for vLLM, which transformers loads too.

    It needs the `compressed-tensors` extra. If the call fails, the folder is as it was.

    Args:
        quantized: A model of transformers from `prepare(target="vllm")`, in the dtype that it is
            to be served in. It may be offloaded.
        folder: Made if need be. An earlier export in it is replaced, and its other files stay.
            It must hold no other model or adapter. Save the tokenizer there yourself.
        verify: Reads the files back, and raises unless they give the simulation's weights and
            round inputs as it does.
        progress: As for `calibrate`.
    """
    if not isinstance(quantized, nn.Module):
        raise TypeError(f"quantized must be an nn.Module, but got {type(quantized).__name__}")
    check_flags(verify=verify)
    is_shown, model = shows_progress(progress), models.unwrapped(quantized)
    destination = _checked_folder(folder)
    if importlib.util.find_spec("compressed_tensors") is None:
        raise ImportError(
            "export_compressed_tensors needs the compressed-tensors extra: "
            "pip install compressed-tensors"
        )
    with plain_settings():
        _check_ranges(model)
        checkpoint = Checkpoint(model, "vllm", "export_compressed_tensors")
        _warn_of_dtype(checkpoint)
        is_new = not destination.exists()
        destination.mkdir(exist_ok=True)
        try:
            _write(checkpoint, destination, verify, is_shown)
        except BaseException:
            if is_new:
                with contextlib.suppress(OSError):
                    destination.rmdir()
            raise


def _write(checkpoint: Checkpoint, destination: Path, verify: bool, is_shown: bool) -> None:
    from torch_qdq.export.compressed_tensors import shards
    from torch_qdq.export.compressed_tensors.check import Check
    from torch_qdq.export.compressed_tensors.contents import Contents

    contents = Contents(checkpoint)
    with replacing(destination / "config.json") as config:
        draft = config.parent
        contents.write_configs(draft)
        with progress_bar(contents.names, "Writing", "tensor", is_shown) as names:
            shards.write(draft, (each for name in names for each in contents.tensors(name)))
        written = shards.weight_files(draft)
        for name in written:  # safetensors may leave a file to its owner alone.
            shutil.copymode(config, draft / name)
        if verify:
            check = Check(draft, contents)
            with progress_bar(contents.names, "Verifying", "tensor", is_shown) as names:
                for name in names:
                    check.compare(name)
    for name in shards.weight_files(destination) - written:
        (destination / name).unlink()


def _checked_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a str or a path, but got {type(folder).__name__}")
    destination = Path(folder).expanduser().resolve()
    if not (destination if destination.exists() else destination.parent).is_dir():
        raise ValueError(
            f"folder must name a folder, or a new one in one that exists, but got {str(folder)!r}"
        )
    if (destination / "adapter_config.json").exists():
        raise ValueError(
            f"folder {str(folder)!r} holds an adapter, which transformers would apply again as it "
            "loads the export; pass another"
        )
    config = destination / "config.json"
    if config.is_file() and any(destination.glob("model*.safetensors")) and not _is_export(config):
        raise ValueError(
            f"folder {str(folder)!r} holds a model whose float weights would be lost; pass another"
        )
    return destination


def _is_export(config: Path) -> bool:
    try:
        method = json.loads(config.read_bytes())["quantization_config"]["quant_method"]
    except (KeyError, TypeError, ValueError):
        return False
    return method == "compressed-tensors"


def _check_ranges(model: nn.Module) -> None:
    for name, place in model_tree.places_of(model).items():
        if not all(each.is_ready for each in place.quantizers().values()):
            raise ValueError(
                f"quantized has no range yet for {name!r}; call torch_qdq.calibrate(model, batches)"
            )
    for layers in fused_layers.sharing_layers(model):
        if len({tuple(each.weight_quantizer.ends.tolist()) for each in layers.values()}) > 1:
            raise ValueError(
                f"quantized has different ranges for {', '.join(map(repr, layers))}, but vLLM runs "
                "them as one layer; load a whole state dict, or a float one"
            )


def _warn_of_dtype(checkpoint: Checkpoint) -> None:
    model: Any = checkpoint.model
    places: Any = checkpoint.places.values()
    formats = {each.prepared_with.weights.format for each in places}
    if formats & {"nvfp4", "mxfp4"} and model.dtype != torch.bfloat16:
        warnings.warn(
            f"quantized is {model.dtype}, but transformers runs FP4 weights only in bfloat16; cast "
            "it with to(torch.bfloat16) to simulate that",
            stacklevel=3,
        )
