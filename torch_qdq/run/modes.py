"""Runs a model in a mode of our choice, and leaves it and the process as they were."""

import contextlib
import sys
import threading
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from torch_qdq.nn import Quantizer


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
def inspecting(model: nn.Module) -> Iterator[None]:
    """Eager evaluation with no gradients. Modes and `enabled` flags get their values back."""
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
    ):
        yield


def random_state(devices: Collection[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


@contextlib.contextmanager
def drawing_from(state: list[Tensor], devices: Collection[torch.device]) -> Iterator[None]:
    with torch.random.fork_rng(devices):
        torch.set_rng_state(state[0])
        for each in zip(state[1:], devices, strict=True):
            torch.cuda.set_rng_state(*each)
        yield
