"""Runs an integer model on an example, step by step, and writes each step for LiteRT.

What does not depend on the inputs' values is thereby a constant of the file.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from torch_qdq._compat import tree_leaves
from torch_qdq.export.choices import is_choice
from torch_qdq.export.litert import elementwise, moves, pools, products, recurrent, reductions
from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.call import OpToWrite
from torch_qdq.export.litert.decompositions import decomposed, is_in_place
from torch_qdq.export.litert.graph import Unsupported
from torch_qdq.export.litert.steps import write_step
from torch_qdq.export.litert.writes import written_into
from torch_qdq.graph.nodes import arguments_of, has_tag, is_torch_op, op_of, operands_of
from torch_qdq.graph.program import NAME, SUBPROGRAM, fetch
from torch_qdq.integer.kernels import KernelStep
from torch_qdq.integer.micro.steps import PerChannel
from torch_qdq.integer.model import IntegerModel
from torch_qdq.integer.steps import Parameters, Step
from torch_qdq.targets.families import BLIND, aten

_WRITERS = {
    op: writer
    for module in (elementwise, moves, pools, products, recurrent, reductions)
    for op, writer in module.WRITERS.items()
}


@dataclass(frozen=True)
class Result:
    """`written` has operands in place of the tensors that depend on the inputs, or hold codes."""

    example: Any
    written: Any


class Recorder:
    """`tensors` has each of the model's quantized tensors that is computed in the file.

    `choices` has the indices that each of the model's ops has picked.
    """

    def __init__(self, model: IntegerModel, add: Builder) -> None:
        self.tensors: dict[str, Operand] = {}
        self.choices: list[Operand] = []
        self.codes_behind: dict[Operand, Operand] = {}
        self._model, self._add = model, add
        self._state = _memory_of([*model.buffers()])
        self._names = {step: name for name, step in model.named_steps().items()}

    def run(self, inputs: list[Result]) -> list[Result]:
        return self._run(self._model.trace.program.graph(), self._model, iter(inputs), None)

    def _run(
        self, graph: fx.Graph, owner: nn.Module, inputs: Iterator[Result], outer: Node | None
    ) -> Any:
        """`outer` is the model's own op, if the graph is a decomposition of it."""
        results: dict[Node, Any] = {}
        for node in graph.nodes:
            if node.op == "output":
                return fx.map_arg(node.args[0], results.__getitem__)
            if node.op == "placeholder":
                results[node] = next(inputs)
            elif node.op == "get_attr":
                state = None if SUBPROGRAM in node.meta else fetch(owner, str(node.target))
                results[node] = Result(state, state)
            else:
                self._add.name = (outer or node).meta.get(NAME, "")
                try:
                    results[node] = self._call(node, results, outer)
                    if outer is None and node.all_input_nodes:
                        self._note_choice(node, results)
                except Unsupported as error:
                    raise _refusal(node, outer or node, error) from None

    def _note_choice(self, node: Node, results: dict[Node, Result]) -> None:
        input, result = results[node.all_input_nodes[0]].example, results[node]
        if is_choice(op_of(node).removeprefix("aten."), input, result.example):
            indices = result.written[1] if isinstance(result.example, tuple) else result.written
            self.choices.append(self._add.operand(indices))

    def _call(self, node: Node, results: dict[Node, Result], outer: Node | None) -> Result:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: results[each].example)
        written, options = fx.map_arg((node.args, node.kwargs), lambda each: results[each].written)
        operands = _operands_in((written, options))
        _check_is_repeatable(node)
        if is_in_place(node):
            return self._in_place(node, results, args, kwargs, outer)
        function: Any = node.target
        function = fetch(self._model, function) if node.op == "call_module" else function
        is_weight = isinstance(function, Parameters)
        example = function.floats() if is_weight else function(*args, **kwargs)
        if op_of(node) in aten("empty empty_like new_empty"):
            example.zero_()  # Or the file would have whatever the memory had.

        def applied_to(first: Tensor) -> Any:
            return function(first, *args[1:], **kwargs)

        if function is operator.getitem:
            return Result(example, _item(*written))
        if is_weight:
            self._add.dequantized[example[0]] = function
        if all(each.value.data is not None for each in operands) or op_of(node) in BLIND:
            grids = [function.output] if isinstance(function, Step) else []
            return Result(
                example, self._constant(example, grids + [x.value.grid for x in operands])
            )
        if isinstance(function, Step):
            return Result(example, self._step(function, [*written], options, example, applied_to))
        if writer := _WRITERS.get(op_of(node)):
            given: Any = arguments_of(node) if is_torch_op(node) else dict(enumerate(node.args))
            named: Any = fx.map_arg(given, lambda each: results[each].written)
            call = OpToWrite(op_of(node), [*named.values()], named, example, applied_to)
            if (result := writer(self._add, call)) is not NotImplemented:
                return Result(example, result)
        if not is_torch_op(node):
            raise Unsupported
        return Result(example, self._decomposed(node, node.target, results, args, kwargs, outer))

    def _in_place(
        self, node: Any, results: dict[Node, Result], args: Any, kwargs: Any, outer: Node | None
    ) -> Result:
        """The tensor that owns the memory gets a new operand, and its views are taken again."""
        memory, view = _memory_of(args[:1]), node.args[0]
        if not memory:  # It is empty.
            return results[view]
        base, *views = (n for n, each in results.items() if memory & _memory_of(each.example))
        is_own = base.op != "placeholder" and isinstance(results[base].example, Tensor)
        if memory & self._state or not is_own or not isinstance(args[0], Tensor):
            raise Unsupported("in place, on an input, on the model's state or on several tensors")
        new, whole = None, results[base].written
        if _operands_in([whole, *(results[each].written for each in node.all_input_nodes)]):
            whole = self._add.operand(whole)

            def on_a_copy(first: Tensor, *others: Any, **options: Any) -> Tensor:
                return node.target(first.clone(), *others, **options)

            new = self._add.operand(self._decomposed(node, on_a_copy, results, args, kwargs, outer))
        node.target(*args, **kwargs)
        if new is not None:
            example = results[base].example
            results[base] = Result(example, written_into(self._add, whole, example, args[0], new))
            for each in views:
                again = results[each.all_input_nodes[0]] if is_in_place(each) else None
                results[each] = again or self._call(each, results, outer)
        return results[view]

    def _constant(self, example: Any, grids: list[Any]) -> Any:
        def written(each: Any) -> Any:
            has_codes = isinstance(each, Tensor) and grids and grids[0] is not None
            return self._add.constant(each.to(grids[0].dtype), grids[0]) if has_codes else each

        return map_aggregate(example, written)

    def _step(
        self, step: Step, args: list[Any], options: Any, example: Any, applied_to: Any
    ) -> Operand:
        if isinstance(step, KernelStep):
            op = step.op.rpartition(".")[0]
            result = _WRITERS[op](
                self._add, OpToWrite(op, args, options, example, applied_to, step)
            )
        else:
            result = write_step(self._add, step, *args)
        if step.output is None:
            self.codes_behind[result] = args[0]
            return result
        result = elementwise.clamped(
            self._add, result, step.output, may_fuse=isinstance(step, KernelStep | PerChannel)
        )
        self.tensors[self._names[step]] = result
        return result

    def _decomposed(
        self, node: Node, function: Any, results: Any, args: Any, kwargs: Any, outer: Node | None
    ) -> Any:
        try:
            module = decomposed(op_of(node), function, args, kwargs)
        except RuntimeError as error:  # As when it reads a tensor's values.
            raise Unsupported from error
        if any(each.target == node.target for each in module.graph.nodes):
            raise Unsupported
        inputs = (results[each] for each in operands_of(node))
        tensors = (each for each in inputs if isinstance(each.example, Tensor))
        outputs = self._run(module.graph, module, tensors, outer or node)
        return map_aggregate(outputs, lambda each: getattr(each, "written", None))


def _operands_in(arguments: Any) -> list[Operand]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Operand)]


def _memory_of(arguments: Any) -> set[int]:
    tensors = (each for each in tree_leaves(arguments) if isinstance(each, Tensor))
    return {each.untyped_storage().data_ptr() for each in tensors} - {0}


def _item(results: Any, index: Any) -> Any:
    if results[index] is None and _operands_in(results):
        raise Unsupported("with its indices")
    return results[index]


def _check_is_repeatable(node: Node) -> None:
    if any(SUBPROGRAM in each.meta for each in node.all_input_nodes):
        raise Unsupported
    if not is_torch_op(node):
        return
    options = arguments_of(node)
    rates = [options[name] for name in ("train", "training", "p", "dropout_p") if name in options]
    if has_tag(node, torch.Tag.nondeterministic_seeded) and all(rates):
        raise Unsupported("with torch's random numbers")


def _refusal(node: Node, outer: Node, error: Unsupported) -> NotImplementedError:
    what = " ".join(filter(None, [op_of(node).replace("call_module", "its kernel"), str(error)]))
    part = "" if node is outer else f", which {op_of(outer)} needs"
    return NotImplementedError(
        "model has an op that cannot be written for LiteRT, "
        f"at {outer.meta.get(NAME)!r}: {what}{part}"
    )
