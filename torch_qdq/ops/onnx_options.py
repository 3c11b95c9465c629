"""What users pass to torch.onnx.export, or put around it."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

# QuantizeLinear leaves the code of NaN open, but a test beside it prevents integer kernels.
HANDLES_NAN = ContextVar("HANDLES_NAN", default=True)


def require_onnx(caller: str, *packages: str) -> None:
    if missing := [each for each in packages if importlib.util.find_spec(each) is None]:
        raise ImportError(f"{caller} needs the onnx extra: pip install {' '.join(missing)}")


def onnx_translation_table(opset_version: int = 18) -> dict[Callable[..., Any], Callable[..., Any]]:
    """The `custom_translation_table` for raw ops and for programs from `torch.export`.

    Args:
        opset_version: At most the export's. From 21, blocks and 16-bit codes become
            QuantizeLinear and DequantizeLinear too, and not plain arithmetic.
    """
    if opset_version not in range(18, 24):
        raise ValueError(f"opset_version must be in 18..23, but got {opset_version!r}")
    require_onnx("onnx_translation_table", "onnx", "onnxscript")
    from torch_qdq._integration.onnx.script import translators

    return translators(opset_version)


@contextlib.contextmanager
def onnx_without_nan() -> Iterator[None]:
    """An export within this has no test for NaN beside QuantizeLinear.

    A runtime can then use integer kernels, and gives NaN a code of its own choice.
    """
    token = HANDLES_NAN.set(False)
    try:
        yield
    finally:
        HANDLES_NAN.reset(token)
