"""Helpers that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from torch_qdq._extension import native

ROOT = Path(__file__).parents[2]
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() and native.has_cuda else [])]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CODES = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32)
INF = float("inf")
NAN = float("nan")


def thread_counts(device):
    """CPU threads mean nothing to the CUDA kernels, on a GPU or in the shim."""
    return (1, 2, 5) if device.type == "cpu" and native.cpu_kernels != "cuda shim" else (1,)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def map_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def to_device(tree, device):
    return map_tensors(lambda tensor: tensor.to(device), tree)


def assert_same_bits(actual, expected, context=""):
    """Dtype, shape and every bit, the sign of zero too. Any NaN equals any NaN."""
    for ours, theirs in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), context
        ours, theirs = (tensor.detach().cpu().double() for tensor in (ours, theirs))
        same = (ours.view(torch.int64) == theirs.view(torch.int64)) | ours.isnan() & theirs.isnan()
        assert same.all(), (
            f"{context}: {int((~same).sum())} of {same.numel()} differ, first at "
            f"{(~same).nonzero()[0].tolist()}: {ours[~same][0].item()} != {theirs[~same][0].item()}"
        )


def assert_values(actual, values, dtype=None):
    assert_same_bits(actual, torch.tensor(values, dtype=dtype or actual.dtype))


def rounded_by_ml_dtypes(x, format):
    """A float32 tensor in a small float format, saturated first. Some formats have no NaN."""
    ml_dtypes = pytest.importorskip("ml_dtypes", reason="needs ml_dtypes")
    names = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e2m1": "float4_e2m1fn"}
    dtype = getattr(ml_dtypes, names.get(format, f"float6_{format}fn"))
    top = float(ml_dtypes.finfo(dtype).max)
    saturated = x.cpu().nan_to_num().clamp_(-top, top).numpy()
    rounded = torch.from_numpy(saturated.astype(dtype).astype("float32")).to(x.device)
    return x.where(x.isnan(), rounded)


def gradients(output, args, grad):
    """By position, for each argument that requires one."""
    tracked = {i: arg for i, arg in enumerate(args) if getattr(arg, "requires_grad", False)}
    found = torch.autograd.grad(output, list(tracked.values()), grad, retain_graph=True)
    return dict(zip(tracked, found, strict=True))


def assert_gradients_match(actual, expected, context=""):
    """The input's bit for bit. Others may be sums, which the reference takes in another order."""
    for position, gradient in actual.items():
        if position == 0:
            assert_same_bits(gradient, expected[0], context)
        else:
            rtol = max(torch.finfo(gradient.dtype).eps, 1e-9)
            wanted = expected[position].to(gradient)
            torch.testing.assert_close(gradient, wanted, rtol=rtol, atol=1e-9)


def with_gaps(tensor):
    """The same values at a storage offset, with a gap after each."""
    storage = tensor.new_zeros((*tensor.shape, 2))
    return storage[..., 1].copy_(tensor)


def with_memory_order(tensor, order):
    """The same values, dense, with the dimensions in `order` from the outermost in memory."""
    stored = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return stored.copy_(tensor)


def column_major(tensor):
    return with_memory_order(tensor, list(reversed(range(tensor.dim()))))


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


MEMORY_LAYOUTS = {
    "contiguous": torch.clone,
    "column_major": column_major,
    "with_gaps": with_gaps,
    "misaligned": misaligned,
}


def files_named(*names):
    """The test files of these names, in whichever folder each is."""
    return [next((ROOT / "tests").rglob(f"test_{name}.py")) for name in names]


def run_python(*args, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
