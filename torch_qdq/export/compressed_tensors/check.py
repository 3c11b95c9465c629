"""Reads a folder back with the functions of compressed-tensors, and compares it with the model."""

import json
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from compressed_tensors.utils.match import is_match
from torch import Tensor, nn

from torch_qdq.export.compressed_tensors import shards
from torch_qdq.export.compressed_tensors.contents import Contents
from torch_qdq.export.compressed_tensors.layers import layers_of

_PROBE_SHAPE = 4, 64


class Check:
    def __init__(self, folder: Path, contents: Contents) -> None:
        self._contents, self._files = contents, shards.Reader(folder)
        config = json.loads((folder / "config.json").read_bytes())["quantization_config"]
        del config["version"]
        self._config = QuantizationConfig.model_validate(config)
        self._linear = nn.Linear(1, 1, device="meta")

    def compare(self, name: str) -> None:
        """Raises unless the folder has that tensor of the model, to the last bit."""
        checkpoint, stored = self._contents.checkpoint, self._contents.stored
        if name not in checkpoint.places:
            for key, expected in self._contents.floats(name).items():
                _require_equal(key, self._files.get(key), expected)
            return
        expected, inputs = checkpoint.simulated(name), checkpoint.places[name].input_quantizer
        for layer, rows in layers_of(checkpoint, stored, name).items():
            scheme = self._scheme_of(layer)
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            keys = (key for key in compressor.compression_param_names(scheme) if "weight" in key)
            state = {key: self._files.get(f"{layer}.{key}") for key in keys}
            weight = compressor.decompress(state, scheme)["weight"]
            _require_equal(f"{layer}.weight", weight.to(expected.dtype), expected[rows])
            if inputs is not None:
                self._compare_inputs(layer, scheme.input_activations, inputs, expected)

    def _scheme_of(self, layer: str) -> Any:
        for scheme in self._config.config_groups.values():
            if is_match(layer, self._linear, scheme.targets, self._config.ignore):
                return scheme
        raise RuntimeError(f"The folder's config.json has no scheme for {layer!r}")

    def _compare_inputs(self, layer: str, arguments: Any, quantizer: Any, like: Tensor) -> None:
        probe = torch.randn(_PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
        if not quantizer.per_call:  # So that it spans the range.
            probe *= quantizer.scale.cpu() * quantizer.quant_max / 2
        probe = probe.to(like.dtype)
        scale, zero_point, global_scale = (
            self._files.get(f"{layer}.input_{key}")
            for key in ("scale", "zero_point", "global_scale")
        )
        if arguments.dynamic:
            scale, zero_point = compute_dynamic_scales_and_zp(
                probe, arguments, self._linear, global_scale
            )
        found = fake_quantize(probe, scale, zero_point, arguments, global_scale)
        device = like.device if quantizer.per_call else quantizer.scale.device
        _require_equal(f"the input of {layer}", found, quantizer.forward(probe.to(device)))


def _require_equal(what: str, found: Tensor | None, expected: Tensor) -> None:
    expected = expected.cpu()
    is_like = found is not None and (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not (is_like and found is not None and found.allclose(expected, 0, 0, equal_nan=True)):
        raise RuntimeError(
            f"The folder differs from the simulation in {what!r}, so nothing was written. "
            "verify=False writes it anyway"
        )
