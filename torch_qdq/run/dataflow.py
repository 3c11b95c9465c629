"""Shows which torch functions read which tensors, by watching a run of a model."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq._compat import tree_leaves
from torch_qdq.readers.mode import name_of, read_by

Tag = TypeVar("Tag", bound=Hashable)


@dataclass(frozen=True, eq=False)
class TorchCall:
    """`name` has no overload, and is the same for the form that works in place."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    function: Any = None

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("input")

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self.args, self.kwargs)

    @property
    def read(self) -> tuple[Any, ...]:
        """The arguments whose values it reads."""
        return read_by(self.name, (*self.args, *self.kwargs.values()))

    def arguments(self, *names: str) -> dict[str, Any]:
        return dict(zip(names, self.args, strict=False)) | self.kwargs


class Flow(Generic[Tag]):
    """Follows the tensors in `tags`, and notes in `readers` who reads those with each tag.

    Args:
        carry: For a call whose only tensor has this tag, the tag of its result. None is a read.
    """

    def __init__(self, carry: Callable[[TorchCall, Tag], Tag | None] = lambda *_: None) -> None:
        self.tags = WeakTensorKeyDictionary()
        self.readers: dict[Tag, set[Any]] = collections.defaultdict(set)
        self._carry = carry

    def tag_of(self, value: object) -> Tag | None:
        return self.tags.get(value) if isinstance(value, Tensor) else None

    def see(self, call: TorchCall, reader: object = None) -> None:
        tensors = call.tensors
        tag = self.tag_of(tensors[0]) if len(tensors) == 1 else None
        carried = None if tag is None else self._carry(call, tag)
        if carried is not None and isinstance(call.result, Tensor):
            self.tags[call.result] = carried  # If it worked in place, later readers see only this.
        else:
            for tensor in filter(self.tags.__contains__, tensors):
                self.readers[self.tags[tensor]].add(reader)

    def end(self) -> None:
        """Within `watching`, after the run. None reads what is alive, as it has been kept."""
        for tag in self.tags.values():
            self.readers[tag].add(None)
        self.tags.clear()


class Watcher(TorchFunctionMode):
    def __init__(self, on_call: Callable[[TorchCall], None]) -> None:
        super().__init__()
        self.on_call = on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        reads_only_metadata = isinstance(result, int | torch.Size | torch.dtype | torch.device)
        if not reads_only_metadata:
            self.on_call(TorchCall(name_of(func).strip("_"), args, kwargs or {}, result, func))
        return result


@contextlib.contextmanager
def watching(model: nn.Module, on_call: Callable[[TorchCall], None]) -> Iterator[list[Any]]:
    """Yields the model's outputs, which so stay alive, in whatever container they are."""
    outputs: list[Any] = []
    with model.register_forward_hook(lambda *call: outputs.append(call[-1])), Watcher(on_call):
        yield outputs


@contextlib.contextmanager
def hooked(
    modules: Iterable[nn.Module], hook: Any, *, before: bool = False, **options: bool
) -> Iterator[None]:
    """Puts one forward hook on each of the modules."""
    with contextlib.ExitStack() as hooks:
        for each in modules:
            register: Any = each.register_forward_pre_hook if before else each.register_forward_hook
            hooks.enter_context(register(hook, **options))
        yield


def tensors_in(*trees: Any) -> list[Tensor]:
    return [each for each in tree_leaves(trees) if isinstance(each, Tensor)]
