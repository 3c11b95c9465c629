"""Runs a model in a mode of our choice, and leaves it and the process as they were."""

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq.nn import Quantizer


class _Shared:
    """For a setting that is the process's. Calls that overlap share one change of it."""

    def __init__(self, change: Callable[[], Any]) -> None:
        self.change, self.lock, self.users = change, threading.Lock(), 0
        self.undoing = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if self.users == 0:
                self.undoing.enter_context(self.change())
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.undoing.close()


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """TF32 and bfloat16 keep too few bits of a dequantized value.

    torch has an older and a newer set of flags for that, and raises if it finds them at odds.
    """
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    ops = backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn
    before = [each.fp32_precision for each in ops]

    def use_float32() -> None:
        for each in ops:
            each.fp32_precision = "ieee"

    use_float32()
    of_matmul, of_cudnn = torch.get_float32_matmul_precision(), True
    with contextlib.suppress(RuntimeError):  # It is now at odds if it is True.
        of_cudnn = cudnn.allow_tf32
    try:
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        use_float32()
        yield
    finally:
        torch.set_float32_matmul_precision(of_matmul)
        cudnn.allow_tf32 = of_cudnn
        for each, precision in zip(ops, before, strict=True):
            for value in "none", precision:  # With "none", it follows its backend's.
                if each.fp32_precision != precision:
                    each.fp32_precision = value


_COMPILER_OFF = _Shared(lambda: torch.compiler.set_stance("force_eager"))
_FULL_PRECISION = _Shared(_in_full_precision)


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


@contextlib.contextmanager
def inspecting(model: nn.Module) -> Iterator[None]:
    """Eager evaluation in full precision, with no gradients. Modes and flags are restored."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if isinstance(module, Quantizer):
                stack.callback(setattr, module, "enabled", module.enabled)
            # FSDP leaves gathered copies in place of its root's parameters until a backward pass.
            if is_sharded(module) and (reshard := getattr(module, "reshard", None)):
                stack.callback(reshard)
        model.eval()
        with torch.no_grad(), _COMPILER_OFF, _FULL_PRECISION:
            yield


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """What the caller has set for other work must not end up in an integer model or a file."""
    has_other_device = torch.get_default_device().type != "cpu"
    with (
        torch.device("cpu") if has_other_device else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        _FULL_PRECISION,
    ):
        yield


def accelerators_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {each.device for each in tensors if not (each.is_cpu or each.is_meta)}


def random_state(devices: Collection[torch.device]) -> list[Tensor]:
    """The CPU's, and then that of each of these accelerators."""
    others = (torch.get_device_module(each).get_rng_state(each) for each in devices)
    return [torch.get_rng_state(), *others]


@contextlib.contextmanager
def drawing_from(state: list[Tensor], devices: Collection[torch.device]) -> Iterator[None]:
    def restore(state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        for each, device in zip(state[1:], devices, strict=True):
            torch.get_device_module(device).set_rng_state(each, device)

    before = random_state(devices)
    try:
        restore(state)
        yield
    finally:
        restore(before)
