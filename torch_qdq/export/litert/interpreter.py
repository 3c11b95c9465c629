"""Runs a file in LiteRT's interpreter."""

import torch
from torch import Tensor


def run_file(file: bytes, inputs: dict[str, Tensor], *, is_delegated: bool) -> dict[str, Tensor]:
    """With the default delegate, or else with the reference kernels."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.AUTO if is_delegated else OpResolverType.BUILTIN_REF
    interpreter = Interpreter(model_content=file, experimental_op_resolver_type=resolver)
    arrays = {name: each.contiguous().numpy(force=True) for name, each in inputs.items()}
    outputs = interpreter.get_signature_runner()(**arrays)
    return {name: torch.as_tensor(each) for name, each in outputs.items()}
