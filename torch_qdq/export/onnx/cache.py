"""An example with transformers' cache, which a file takes and returns as plain tensors."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from torch_qdq._compat import tree_leaves
from torch_qdq.export.onnx import ends
from torch_qdq.export.onnx.example import Example
from torch_qdq.export.simulation import Simulation
from torch_qdq.graph.signature import Signature
from torch_qdq.integrations import generation
from torch_qdq.integrations.generation import Past
from torch_qdq.run.outputs import named_outputs

_MASK, _POSITIONS = "attention_mask", "position_ids"
_FOR_EACH_TOKEN = "input_ids", "inputs_embeds", "token_type_ids", _POSITIONS
_PRESENT = "present."
_PAST, _NEW, _TOTAL = "past_sequence_length", "sequence_length", "total_sequence_length"

# Of the calls that we make up. torch would write a traced size of 0 or 1 into the graph.
_BATCH, _PROMPT, _PADDING, _TRACED = 3, 5, 2, 2


def example_of(simulation: Simulation, dynamic_shapes: Any) -> Example:
    named = Signature.of(simulation.model.forward).by_name(*simulation.arguments)
    for name, value in named.items():
        if generation.is_cache(value):
            generation.check_cache(name, value, simulation.model)
            if dynamic_shapes is not None:
                raise ValueError(
                    f"dynamic_shapes must be None, as example_args has the cache {name!r}. The "
                    "batch and the lengths are free without it"
                )
            return CachedExample(simulation, named, name)
    return Example(simulation, dynamic_shapes)


class CachedExample(Example):
    """From here on, the simulation takes a `Past` for the cache, and also returns the next one."""

    def __init__(self, simulation: Simulation, named: dict[str, Any], name: str) -> None:
        super().__init__(simulation, None)
        self._name, self._named = name, dict(named)
        past = {
            key: each.detach().to("cpu", torch.float32)
            for key, each in generation.tensors_in(named[name]).items()
        }
        batch, length = _checked_sizes(named, name, _length_of(past))
        if named.get(_POSITIONS) is not None:  # One row may stand for all.
            self._named[_POSITIONS] = named[_POSITIONS].expand(batch, length).contiguous()

        model = simulation.model
        model.register_forward_pre_hook(partial(_take_past, name), with_kwargs=True)
        self._hook = model.register_forward_hook(partial(_add_present, name), with_kwargs=True)

        prompt = self._call(_BATCH, _PROMPT, {})
        self._past = self._present_after(prompt)
        if not self._past or any(each.size(2) != _PROMPT for each in self._past.values()):
            raise ValueError(
                f"example_args has the cache {name!r}, but the model does not add each token to it"
            )
        past = past or self._no_past(batch)
        if past.keys() != self._past.keys() or any(len(each) != batch for each in past.values()):
            raise ValueError(
                f"example_args has the cache {name!r}, which must be empty, or be filled by this "
                f"model for a batch of {batch}"
            )
        simulation.arguments = (), self._named | {name: past}

    def to_trace(self, frozen: nn.Module) -> tuple[Any, Any]:
        call, free = self._call(_BATCH, _TRACED, self._past), ShapesCollection()
        for tensor, dims in self._size_names(call).items():
            free[tensor] = dict.fromkeys(dims, Dim.DYNAMIC)
        _spell_out_keywords(frozen, call)
        return ((), call), free.dynamic_shapes(frozen, (), call)

    def name_inputs(self, model: Any, names: list[Any]) -> list[Any]:
        call = self.simulation.arguments[1]
        feeds = dict(zip(names, tree_leaves(call), strict=True))
        ends.name_sizes(model, feeds, self._size_names(call), are_shared=True)
        sums = f"{_PAST} + {_NEW}", f"{_NEW} + {_PAST}"
        for value in model.graph.outputs:
            value.shape = type(value.shape)(_TOTAL if str(n) in sums else n for n in value.shape)
        keys = {tensor: f"past_key_values.{key}" for key, tensor in call[self._name].items()}
        usual = {name: keys[each] for name, each in feeds.items() if each in keys}
        for value in model.graph.inputs:
            value.name = usual.get(value.name, value.name)
        return [usual.get(name, name) for name in names]

    def others(self) -> dict[str, Simulation]:
        first_row = {key: each[:1] for key, each in self._past.items()}
        calls = {
            "a batch of prompts": self._call(_BATCH, _PROMPT, self._no_past(_BATCH)),
            "one token after a prompt": self._call(1, 1, first_row),
        }
        return {what: self.simulation.on(((), call)) for what, call in calls.items()}

    def as_given(self) -> Simulation:
        self._hook.remove()
        return self.simulation

    def _call(self, batch: int, length: int, past: Past) -> dict[str, Any]:
        """With the example's tokens, repeated as needed. The first row is padded on the left."""
        call, earlier = dict(self._named), _length_of(past)
        mask = torch.ones(batch, earlier + length, dtype=torch.long)
        if call.get(_MASK) is not None:
            mask[0, :_PADDING] = 0
            call[_MASK] = mask.to(call[_MASK].dtype)
        places = torch.arange(batch)[:, None] * _PROMPT + torch.arange(earlier, earlier + length)
        for name in _FOR_EACH_TOKEN:
            if (given := call.get(name)) is None:
                continue
            if name == _POSITIONS:
                call[name] = (mask.cumsum(1) - 1).clamp(min=0)[:, earlier:].to(given.dtype).clone()
            else:
                tokens = given.flatten(0, 1)
                call[name] = tokens[places % len(tokens)]
        return call | {self._name: past}

    def _present_after(self, call: dict[str, Any]) -> Past:
        outputs = self.simulation.on(((), call)).run()
        return {k.removeprefix(_PRESENT): v for k, v in outputs.items() if k.startswith(_PRESENT)}

    def _no_past(self, batch: int) -> Past:
        return {k: v.new_empty(batch, v.size(1), 0, v.size(3)) for k, v in self._past.items()}

    def _size_names(self, call: dict[str, Any]) -> dict[Tensor, dict[int, str]]:
        names = {each: {2: _PAST} for each in call[self._name].values()}
        for name, each in call.items():
            if isinstance(each, Tensor):
                names[each] = {1: _TOTAL if name == _MASK else _NEW}
        return {each: {0: "batch_size", **dims} for each, dims in names.items()}


def _spell_out_keywords(model: nn.Module, names: Iterable[str]) -> None:
    """Before torch 2.14, export fails on free sizes if an argument goes to `**kwargs`."""
    forward: Any = partial(model.forward)
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    forward.__signature__ = inspect.Signature(keywords)
    model.forward = forward


def _take_past(name: str, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {name: generation.cache_of(kwargs[name])}


def _add_present(name: str, model: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    present = generation.tensors_in(kwargs[name])
    return named_outputs(output) | {_PRESENT + key: each for key, each in present.items()}


def _length_of(past: Past) -> int:
    return max((each.size(2) for each in past.values()), default=0)


def _checked_sizes(named: dict[str, Any], cache_name: str, earlier: int) -> tuple[int, int]:
    """The example's batch and number of new tokens."""
    beside = f"Beside the cache {cache_name!r}, example_args"
    tensors = {
        name: each
        for name, each in named.items()
        if name != cache_name and any(isinstance(leaf, Tensor) for leaf in tree_leaves(each))
    }
    for name, each in tensors.items():
        if name not in (*_FOR_EACH_TOKEN, _MASK) or not isinstance(each, Tensor):
            raise ValueError(
                f"{beside} may have only the tensors {', '.join(_FOR_EACH_TOKEN)} and {_MASK}, "
                f"but has {name!r}"
            )
    tokens = tensors.get("input_ids", tensors.get("inputs_embeds"))
    if tokens is None or tokens.dim() < 2 or not tokens.numel():
        raise ValueError(f"{beside} needs input_ids or inputs_embeds, for a batch of tokens")
    batch, length = tokens.shape[:2]
    for name, each in tensors.items():
        shape = [batch, earlier + length if name == _MASK else length]
        is_one_row = name == _POSITIONS and each.shape == (1, length)
        if not (each is tokens or is_one_row or list(each.shape) == shape):
            raise ValueError(
                f"{beside} needs {name} of the shape {shape}, for {earlier} cached tokens and "
                f"{length} new ones, but got {list(each.shape)}"
            )
    return batch, length
