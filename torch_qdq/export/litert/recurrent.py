"""Unrolls a recurrent layer in floats. Its weights stay codes, and all steps share them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from torch_qdq.export.litert.builder import Builder, Operand
from torch_qdq.export.litert.call import OpToWrite, writers
from torch_qdq.export.litert.elementwise import broadcast
from torch_qdq.export.litert.moves import joined
from torch_qdq.export.litert.products import Weights, fully_connected
from torch_qdq.targets.families import RECURRENT

State = list[Operand]  # The hidden state, and an LSTM's cell.


def _recurrent(add: Builder, call: OpToWrite) -> Any:
    options, is_lstm = call.options, call.op == "aten.lstm"
    if "batch_sizes" in options or any(isinstance(each, Operand) for each in options["params"]):
        return NotImplemented
    x = add.operand(options["input"])
    x = x.permuted([1, 0, 2]) if options["batch_first"] else x
    starts = [
        add.operand(_for_any_batch(s)) for s in (options["hx"] if is_lstm else [options["hx"]])
    ]
    directions, parameters, ends = 1 + options["bidirectional"], options["params"], []
    count = len(parameters) // (options["num_layers"] * directions)
    for layer in range(options["num_layers"]):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = parameters[index * count : (index + 1) * count]
            biases = own[2:4] if options["has_biases"] else [None, None]
            of_input, of_state = map(partial(Weights.of_floats, add), own[:2], biases)
            projection = Weights.of_floats(add, own[-1], None) if count % 2 else None
            sums, state = (
                fully_connected(add, x, of_input),
                [add.take(s, 0, [index]) for s in starts],
            )
            steps, order = [], -1 if index % directions else 1
            for time in range(x.shape[0])[::order]:
                parts = add.take(sums, 0, [time]), fully_connected(add, state[0], of_state)
                state = _CELLS[call.op](_Ops(add), *parts, state)
                state[0] = fully_connected(add, state[0], projection) if projection else state[0]
                steps.append(state[0])
            outputs.append(joined(add, steps[::order], 0))
            ends.append(state)
        x = joined(add, outputs, 2)
    last = [joined(add, list(each), 0) for each in zip(*ends, strict=True)]
    return [x.permuted([1, 0, 2]) if options["batch_first"] else x, *last]


def _for_any_batch(state: Any) -> Any:
    is_shared = isinstance(state, Tensor) and bool((state == state[:, :1]).all())
    return state[:, :1] if is_shared else state


class _Ops:
    def __init__(self, add: Builder) -> None:
        self.add, self.sub, self.mul = (partial(broadcast, add, c) for c in ("ADD", "SUB", "MUL"))
        self.sigmoid, self.tanh, self.relu = (
            partial(add.unary, code) for code in ("LOGISTIC", "TANH", "RELU")
        )
        self._take = add.take

    def chunks(self, x: Operand, count: int) -> list[Operand]:
        size = x.shape[2] // count
        return [self._take(x, 2, range(at * size, (at + 1) * size)) for at in range(count)]


def _lstm(ops: _Ops, of_input: Operand, of_state: Operand, state: State) -> State:
    write, forget, new, read = ops.chunks(ops.add(of_input, of_state), 4)
    kept = ops.mul(ops.sigmoid(forget), state[1])
    cell = ops.add(kept, ops.mul(ops.sigmoid(write), ops.tanh(new)))
    return [ops.mul(ops.sigmoid(read), ops.tanh(cell)), cell]


def _gru(ops: _Ops, of_input: Operand, of_state: Operand, state: State) -> State:
    (*ours, new), (*theirs, old) = ops.chunks(of_input, 3), ops.chunks(of_state, 3)
    reset, update = map(ops.sigmoid, map(ops.add, ours, theirs))
    new = ops.tanh(ops.add(new, ops.mul(reset, old)))
    return [ops.add(new, ops.mul(update, ops.sub(state[0], new)))]


_CELLS: dict[str, Callable[[_Ops, Operand, Operand, State], State]] = {
    "aten.lstm": _lstm,
    "aten.gru": _gru,
    "aten.rnn_tanh": lambda ops, a, b, state: [ops.tanh(ops.add(a, b))],
    "aten.rnn_relu": lambda ops, a, b, state: [ops.relu(ops.add(a, b))],
}

WRITERS = writers({RECURRENT: _recurrent})
