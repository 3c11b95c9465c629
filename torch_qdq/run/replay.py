"""Records the calls of a model's blocks in one run, to repeat one of them or to skip some."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq._compat import has_hooks, standing_in, tree_leaves, tree_map_only, version_of
from torch_qdq.graph.structure import CONSTANTS
from torch_qdq.nn import Quantizer
from torch_qdq.nn.place import Place
from torch_qdq.nn.uses import listening
from torch_qdq.run.dataflow import hooked, tensors_in
from torch_qdq.run.state import copied


class ReplayError(Exception):
    """A block gives something else by itself than it does within the model."""


@dataclass(frozen=True)
class Earlier:
    """One of the tensors that an earlier call returned."""

    call: int
    position: int


Values = dict[Earlier, Tensor]


@dataclass
class BlockCall:
    """An object among the arguments, such as a cache, is as the first block was given it."""

    block: nn.Module
    arguments: Any
    checksum: Tensor | None = None
    output: Any = None


class Recording:
    """Of one run.

    Attributes:
        uses: For each place and quantizer, the calls that use it. None is outside any.
        starts: For the same, how many calls were over when it was first used.
        size: How many values of arguments it holds, which no block returned.
    """

    def __init__(self, model: nn.Module, blocks: list[nn.Module], *, keeps_outputs: bool) -> None:
        self.calls: list[BlockCall] = []
        self.uses: dict[nn.Module, set[int | None]] = collections.defaultdict(set)
        self.starts: dict[nn.Module, int] = {}
        self.size = 0
        self._model, self._blocks, self._keeps_outputs = model, blocks, keeps_outputs
        self._last_reads: dict[Earlier, int] = {}
        self._depth = 0

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        self._known, self._objects = WeakTensorKeyDictionary(), dict[int, Any]()
        # Those that do more than return something.
        self._impure = {
            block
            for block in self._blocks
            if any(has_hooks(each, "forward", "forward_pre") for each in block.modules())
        }
        users = [each for each in self._model.modules() if isinstance(each, Quantizer | Place)]
        with (
            listening(lambda use: self._note(use.place)),
            hooked(self._blocks, self._enter, before=True, prepend=True, with_kwargs=True),
            hooked(self._blocks, self._leave, with_kwargs=True),
            hooked(users, lambda module, _: self._note(module), before=True),
        ):
            yield
        del self._known, self._objects

    def repeat(self, index: int, values: Values) -> Values:
        """`values` is what the call before gave. Returns what later calls need."""
        call = self.calls[index]
        args, kwargs = copied(
            tree_map_only(Earlier, values.__getitem__, call.arguments), self._model
        )
        try:
            output = call.block(*args, **kwargs)
        except Exception as error:
            raise ReplayError from error
        if not is_close(checksum_of(output), call.checksum):
            raise ReplayError
        values = values | {Earlier(index, at): each for at, each in enumerate(tensors_in(output))}
        return {key: each for key, each in values.items() if self._last_reads.get(key, 0) > index}

    def count_before(self, changed: Iterable[nn.Module]) -> int:
        """Of the calls that would give the same if these quantizers were changed."""
        return min(
            (self.starts.get(each, len(self.calls)) for each in changed), default=len(self.calls)
        )

    @contextlib.contextmanager
    def skipping(self, count: int) -> Iterator[None]:
        """In the next run, that many calls only return what they did in this one."""
        pending = [each for each in self.calls[:count][::-1] if each.block not in self._impure]

        def skip(*args: Any, **kwargs: Any) -> Any:
            output = copied(pending.pop().output, self._model)
            if not pending:
                stack.close()
            return output

        with contextlib.ExitStack() as stack:
            for block in {each.block for each in pending}:
                stack.enter_context(standing_in(block, skip))
            yield

    def _note(self, module: nn.Module) -> None:
        weights = getattr(module, "weight_quantizer", None)  # It is not called while it is off.
        for each in filter(None, [module, weights]):
            self.uses[each].add(len(self.calls) - 1 if self._depth else None)
            self.starts.setdefault(each, len(self.calls) - bool(self._depth))

    def _enter(self, block: nn.Module, *arguments: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            kept = tree_map_only(
                lambda leaf: not isinstance(leaf, CONSTANTS), self._kept, arguments
            )
            self.calls.append(BlockCall(block, kept))
            self._given = _state_of(arguments)
        else:
            self._impure.add(block)

    def _leave(self, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            call = self.calls[-1]
            if self._given != _state_of((args, kwargs)):
                self._impure.add(block)
            call.checksum = checksum_of(output)
            call.output = copied(output, self._model) if self._keeps_outputs else None
            for position, tensor in enumerate(tensors_in(output)):
                self._known[tensor] = Earlier(len(self.calls) - 1, position), version_of(tensor)

    def _kept(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            if id(leaf) not in self._objects:
                self._objects[id(leaf)] = leaf, copied(leaf, self._model)
            return self._objects[id(leaf)][1]
        if self._known.get(leaf, (None, None))[1] != version_of(leaf):
            self._known[leaf] = copied(leaf), version_of(leaf)
            self.size += leaf.numel()
        kept = self._known[leaf][0]
        if isinstance(kept, Earlier):
            self._last_reads[kept] = len(self.calls)
        return kept


def _state_of(arguments: Any) -> list[Any]:
    """It changes if a tensor or a container is written to."""
    leaves = tree_leaves(arguments)
    return [(id(each), isinstance(each, Tensor) and version_of(each)) for each in leaves]


def checksum_of(output: Any) -> Tensor:
    sums = [
        each.abs().sum(dtype=torch.float32).cpu()
        for each in tensors_in(output)
        if each.is_floating_point()
    ]
    return torch.stack([torch.zeros((), dtype=torch.float32, device="cpu"), *sums])


def is_close(ours: Tensor, theirs: Any) -> bool:
    """A GPU need not sum in the same order twice."""
    return ours.shape == theirs.shape and ours.allclose(theirs, 1e-6, 0, equal_nan=True)
