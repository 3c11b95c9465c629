"""Table lookup as Gather, with integer interpolation for int16."""

import torch

from torch_qdq.ops.onnx.values import Value


def table(input: Value, table: Value, *, layout: str) -> Value:
    code = input.cast(torch.int32)
    if input.dtype != torch.int16:
        # A negative index counts from the end, which is LiteRT's order.
        return table.take(code + 128 if layout == "tosa" else code)
    entries, index = table.cast(torch.int32), (code + 32768) / 128
    entry, fraction = entries.take(index), code % 128
    slope = entries.take(index + 1) - entry
    if layout == "tosa":
        return entry * 128 + slope * fraction
    rise = _wrapped(slope) * fraction + 64
    # Div rounds towards zero, and a shift rounds down.
    return _wrapped(entry + (rise - rise % 128) / 128).cast(torch.int16)


def _wrapped(v: Value) -> Value:
    return (v + 32768) % 65536 - 32768
