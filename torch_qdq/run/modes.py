"""Runs a model in a mode of our choice, and leaves it and the process as they were."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from torch_qdq.nn import Quantizer
from torch_qdq.nn.model_tree import modules_of
from torch_qdq.readers import listening


class _CompilerOff:
    """The compiler's stance is the process's, so calls that overlap share one change of it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.stance = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if self.users == 0:
                self.stance.enter_context(torch.compiler.set_stance("force_eager"))
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.stance.close()


_COMPILER_OFF = _CompilerOff()


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


@contextlib.contextmanager
def inspecting(model: nn.Module) -> Iterator[contextlib.ExitStack]:
    """Eager evaluation with no gradients. Afterwards, modes and `enabled` flags are as they were.

    Yields a stack for hooks, which it removes.
    """
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if isinstance(module, Quantizer):
                stack.callback(setattr, module, "enabled", module.enabled)
            # FSDP leaves gathered copies in place of its root's parameters until a backward pass.
            if is_sharded(module) and (reshard := getattr(module, "reshard", None)):
                stack.callback(reshard)
        model.eval()
        with torch.no_grad(), _COMPILER_OFF:
            yield stack


@contextlib.contextmanager
def in_train_mode(model: nn.Module) -> Iterator[None]:
    """Within `inspecting`. Buffers, such as BatchNorm's statistics, get their values back."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        if not isinstance(module, Quantizer)
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        model.train()
        with keeping_random_state(model):
            yield
    finally:
        model.eval()
        for module, name, buffer, value in buffers:
            if not buffer.equal(value):  # An expanded one cannot be written to.
                buffer.copy_(value)
            setattr(module, name, buffer)


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """What the caller has set for other work must not end up in an integer model or a file."""
    has_other_device = torch.get_default_device().type != "cpu"
    with (
        torch.device("cpu") if has_other_device else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        yield


def keeping_random_state(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng({each.device for each in model.parameters() if each.is_cuda})


def enable_only(model: nn.Module, quantizers: Iterable[Quantizer]) -> None:
    wanted = set(quantizers)
    for quantizer in modules_of(model, Quantizer).values():
        quantizer.enabled = quantizer in wanted


@contextlib.contextmanager
def noting_calls(modules: Iterable[nn.Module], called: set[nn.Module]) -> Iterator[None]:
    """A layer whose parent multiplies by its weight counts as called."""
    with contextlib.ExitStack() as hooks, listening(lambda read: called.add(read.layer)):
        for each in modules:
            hooks.enter_context(each.register_forward_hook(lambda module, *_: called.add(module)))
        yield
