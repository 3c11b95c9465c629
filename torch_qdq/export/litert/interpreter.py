"""Runs a file in LiteRT's interpreter."""

from typing import Any

import torch
from torch import Tensor

from torch_qdq._compat import litert_operators


def run_file(file: bytes, inputs: dict[str, Tensor], *, is_delegated: bool) -> dict[str, Tensor]:
    """With the default delegate, or else with the reference kernels."""
    arrays = {name: each.contiguous().numpy(force=True) for name, each in inputs.items()}
    outputs = _interpreter(file, is_delegated).get_signature_runner()(**arrays)
    return {name: torch.as_tensor(each) for name, each in outputs.items()}


def undelegated(file: bytes) -> list[int] | None:
    """The indices of the operators that the default delegate leaves, if LiteRT tells."""
    interpreter = _interpreter(file, is_delegated=True)
    interpreter.allocate_tensors()
    if (operators := litert_operators(interpreter)) is None:
        return None
    # The delegate's nodes come last, and stand for those that they have replaced.
    producers = {each: op for op in operators for each in op["outputs"]}
    pending, reached = [each["index"] for each in interpreter.get_output_details()], {}
    while pending:
        if (op := producers.get(pending.pop())) is not None and op["index"] not in reached:
            reached[op["index"]] = op["op_name"]
            pending.extend(op["inputs"])
    return sorted(index for index, code in reached.items() if code != "DELEGATE")


def _interpreter(file: bytes, is_delegated: bool) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.AUTO if is_delegated else OpResolverType.BUILTIN_REF
    return Interpreter(model_content=file, experimental_op_resolver_type=resolver)
