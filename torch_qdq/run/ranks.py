"""Combines what the processes of torch.distributed have seen."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Ranks:
    """With `is_wanted=False`, or without torch.distributed, there is only this one."""

    def __init__(
        self, model: nn.Module, group: "dist.ProcessGroup | None", is_wanted: bool
    ) -> None:
        self._group = group
        self.has_others = is_wanted and dist.is_available() and dist.is_initialized()
        devices = (
            each.device for each in (*model.parameters(), *model.buffers()) if not each.is_meta
        )
        self._device = next(devices, torch.device("cpu"))

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduced(tensor, "SUM")

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduced(tensor, "MAX")

    def pooled(self, items: list[Any], task: str) -> list[Any]:
        """Those of all ranks, in the ranks' order."""
        if not self.has_others:
            return items
        with self.failing_together(task):
            ours = _pickled(items)
        everyone: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(everyone, ours, self._group)
        return [item for each in everyone for item in self._unpickled(each)]

    def of_first(self, value: Any) -> Any:
        """The first rank's. None on that rank itself, which has nothing to take."""
        is_first = dist.get_rank(self._group) == 0
        box: list[Any] = [_pickled(value) if is_first else None]
        dist.broadcast_object_list(box, group=self._group, group_src=0)
        return None if is_first else self._unpickled(box[0])

    def _unpickled(self, data: bytes) -> Any:
        """What was on another rank's accelerator comes to ours."""

        def placed(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._device)

        return torch.load(io.BytesIO(data), map_location=placed, weights_only=False)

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
        if not (self.has_others and tensor.numel()):
            return tensor
        reduced = tensor.to(self._device, copy=True)
        dist.all_reduce(reduced, getattr(dist.ReduceOp, op), self._group)
        return reduced.to(tensor.device)


def _pickled(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()
