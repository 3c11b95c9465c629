"""Keeps modules that need `export_onnx` out of plain `torch.onnx.export`."""

from torch_qdq._compat import is_in_onnx_export


def refuse_plain_onnx_export() -> None:
    """It would keep float weights, and give a graph that ONNX Runtime computes otherwise."""
    if is_in_onnx_export():
        raise NotImplementedError("Export prepared layers and Tables with torch_qdq.export_onnx")
