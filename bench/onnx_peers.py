"""A model's float ONNX file, and what ONNX Runtime's own quantizers make of it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor, nn

Batch = dict[str, Tensor]

WEIGHT_TYPES: dict[str, dict[str, Any]] = {
    "int8": {"weight_type": QuantType.QInt8},
    "uint8": {"weight_type": QuantType.QUInt8},
    "7-bit": {"weight_type": QuantType.QInt8, "reduce_range": True},
}


def feed(batch: Batch) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Batch]) -> None:
        self.feeds = map(feed, batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def export_float(model: nn.Module, example: Batch, path: Path, dynamic_shapes: Any) -> None:
    options = {"dynamic_shapes": dynamic_shapes, "external_data": False, "verbose": False}
    torch.onnx.export(model, (), path, kwargs=example, **options)


def _once(path: Path, write: Callable[[Path], object]) -> Path:
    """Writes the file unless it is there. An interrupted run leaves nothing under its name."""
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        write(unfinished)
        unfinished.replace(path)
    return path


class Peers:
    """Each method gives the path of a file in `folder`, and builds it if it is not there."""

    def __init__(self, model: nn.Module, example: Batch, dynamic_shapes: Any, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.float_file = _once(
            folder / "float.onnx", lambda path: export_float(model, example, path, dynamic_shapes)
        )

    def _preprocessed(self, **options: Any) -> Path:
        def write(path: Path) -> None:
            quantization.quant_pre_process(self.float_file, path, **options)

        return _once(self.folder / "preprocessed.onnx", write)

    def static(self, weights: str, batches: list[Batch]) -> Path:
        def write(path: Path) -> None:
            quantization.quantize_static(
                self._preprocessed(),
                path,
                _Reader(batches),
                quant_format=quantization.QuantFormat.QDQ,
                per_channel=True,
                activation_type=QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod.MinMax,
                **WEIGHT_TYPES[weights],
            )

        return _once(self.folder / f"static-{weights}.onnx", write)

    def dynamic(self, weights: str) -> Path:
        def write(path: Path) -> None:
            # Its symbolic shape inference gives up on a transformer of free length.
            source = self._preprocessed(skip_symbolic_shape=True)
            # Its default is one scale for a whole weight, which would flatter our accuracy.
            quantization.quantize_dynamic(source, path, per_channel=True, **WEIGHT_TYPES[weights])

        return _once(self.folder / f"dynamic-{weights}.onnx", write)

    def four_bit(self, block_size: int) -> Path:
        def write(path: Path) -> None:
            model = onnx.load(self.float_file)
            quantizer = MatMulNBitsQuantizer(model, block_size=block_size, is_symmetric=True)
            quantizer.process()
            quantizer.model.save_model_to_file(str(path))

        return _once(self.folder / f"four-bit-{block_size}.onnx", write)
