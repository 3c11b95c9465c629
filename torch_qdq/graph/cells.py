"""Unrolls a recurrent layer, in whichever ops the caller has."""

from collections.abc import Callable
from typing import Any, Protocol

State = list[Any]  # The hidden state, and an LSTM's cell.
Layer = tuple[Any, Any]  # A weight and its bias.


class CellOps(Protocol):
    """On tensors of `[time, batch, channels]`."""

    def linear(self, x: Any, layer: Layer) -> Any: ...

    def take(self, x: Any, axis: int, start: int, count: int) -> Any: ...

    def cat(self, parts: list[Any], axis: int) -> Any: ...

    def apply(self, op: str, *operands: Any) -> Any:
        """`op` is "add", "sub", "mul", "sigmoid", "tanh", "relu" or "dropout"."""

    def enter(self, cell: int | None) -> None:
        """Called before each step of a cell, and with None after its last."""


def unrolled(
    ops: CellOps, op: str, options: dict[str, Any], x: Any, starts: State, sizes: tuple[int, int]
) -> list[Any]:
    """Returns the output and the last states. `sizes` has the length and a gate's width."""
    directions, parameters, ends = 1 + options["bidirectional"], options["params"], []
    count, (length, width) = len(parameters) // (options["num_layers"] * directions), sizes

    def parts(sums: Any, number: int) -> list[Any]:
        return [ops.take(sums, 2, at * width, width) for at in range(number)]

    for layer in range(options["num_layers"]):
        outputs, x = [], ops.apply("dropout", x) if layer else x
        for index in range(layer * directions, (layer + 1) * directions):
            own = parameters[index * count : (index + 1) * count]
            of_input, of_state = zip(
                own[:2], own[2:4] if options["has_biases"] else [None] * 2, strict=True
            )
            sums, state = ops.linear(x, of_input), [ops.take(s, 0, index, 1) for s in starts]
            steps, order = [], -1 if index % directions else 1
            for time in range(length)[::order]:
                ops.enter(index)
                both = ops.take(sums, 0, time, 1), ops.linear(state[0], of_state)
                state = _CELLS[op](ops.apply, parts, *both, state)
                state[0] = ops.linear(state[0], (own[-1], None)) if count % 2 else state[0]
                steps.append(state[0])
            ops.enter(None)
            outputs.append(ops.cat(steps[::order], 0))
            ends.append(state)
        x = ops.cat(outputs, 2)
    return [x, *(ops.cat(list(each), 0) for each in zip(*ends, strict=True))]


def _lstm(f: Any, parts: Any, of_input: Any, of_state: Any, state: State) -> State:
    write, forget, new, read = parts(f("add", of_input, of_state), 4)
    kept = f("mul", f("sigmoid", forget), state[1])
    cell = f("add", kept, f("mul", f("sigmoid", write), f("tanh", new)))
    return [f("mul", f("sigmoid", read), f("tanh", cell)), cell]


def _gru(f: Any, parts: Any, of_input: Any, of_state: Any, state: State) -> State:
    (*ours, new), (*theirs, old) = parts(of_input, 3), parts(of_state, 3)
    reset, update = (f("sigmoid", f("add", a, b)) for a, b in zip(ours, theirs, strict=True))
    new = f("tanh", f("add", new, f("mul", reset, old)))
    return [f("add", new, f("mul", update, f("sub", state[0], new)))]


_CELLS: dict[str, Callable[..., State]] = {
    "aten.lstm": _lstm,
    "aten.gru": _gru,
    "aten.rnn_tanh": lambda f, _, a, b, state: [f("tanh", f("add", a, b))],
    "aten.rnn_relu": lambda f, _, a, b, state: [f("relu", f("add", a, b))],
}
GATES = {"aten.lstm": 4, "aten.gru": 3, "aten.rnn_tanh": 1, "aten.rnn_relu": 1}
