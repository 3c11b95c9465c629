"""Combines what the processes of torch.distributed have seen."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Ranks:
    """With `is_wanted=False`, or without torch.distributed, there is only this one."""

    def __init__(
        self, model: nn.Module, group: "dist.ProcessGroup | None", is_wanted: bool
    ) -> None:
        self._group = group
        self._has_others = is_wanted and dist.is_available() and dist.is_initialized()
        devices = (
            each.device for each in (*model.parameters(), *model.buffers()) if not each.is_meta
        )
        self._device = next(devices, torch.device("cpu"))

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduced(tensor, "SUM")

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduced(tensor, "MAX")

    @contextlib.contextmanager
    def failing_together(self, task: str) -> Iterator[None]:
        """Or the other ranks would wait for one that has failed."""
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            failures = self.sum(torch.tensor([int(has_failed)], device="cpu"))
        if failures:
            raise RuntimeError(f"{task} failed on another rank")

    def _reduced(self, tensor: Tensor, op: str) -> Tensor:
        if not (self._has_others and tensor.numel()):
            return tensor
        reduced = tensor.to(self._device, copy=True)
        dist.all_reduce(reduced, getattr(dist.ReduceOp, op), self._group)
        return reduced.to(tensor.device)
