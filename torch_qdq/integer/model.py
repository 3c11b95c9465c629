"""The model that `convert` returns."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import tree_map_only
from torch_qdq._float64 import has_float64
from torch_qdq.graph.model import Trace
from torch_qdq.graph.signature import Signature
from torch_qdq.graph.structure import filled
from torch_qdq.integer.steps import Step
from torch_qdq.nn import QuantizedTensor
from torch_qdq.nn.model_tree import joined
from torch_qdq.nn.quantizer import keeping_dtype
from torch_qdq.run.outputs import unused_name

# Takes a tensor's name, its step, what that reads and the codes. May return others to go on with.
Visit = Callable[[str, Step, tuple[Any, ...], Tensor], Tensor | None]


class IntegerModel(nn.Module):
    """Computes what the target computes. It takes and returns floats, and has no gradients.

    Attributes:
        target_name: That given to `prepare_graph`.
        cpu_name: That of the runtime whose bits it gives, "x86_64" or "arm64".
        float_ops: The name of each op that runs in float, and why.
    """

    trace: Trace
    anchor: Tensor
    cpu_name = "x86_64"  # Format 0.2 knows no other.

    def __init__(self, signature: Signature, target_name: str) -> None:
        super().__init__()
        self.traced_signature, self.target_name = signature, target_name
        self.float_ops: list[tuple[str, str]] = []
        self.step_paths: dict[str, str] = {}
        # Float ops that make a tensor take its device and dtype from here.
        self.register_buffer("anchor", torch.empty(0, dtype=torch.float32), persistent=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.traced_signature.inputs(args, kwargs)
        given = next((each.device for each in inputs if isinstance(each, Tensor)), None)
        if given is None or has_float64(given):
            return filled(self.trace.outputs, iter(self._run(inputs)))
        outputs = self._run(tree_map_only(Tensor, Tensor.cpu, inputs))
        moved = tree_map_only(Tensor, lambda each: each.to(given), outputs)
        return filled(self.trace.outputs, iter(moved))

    def _run(self, inputs: Any) -> Any:
        device = "cpu" if self.anchor.is_meta else self.anchor.device.type
        with torch.no_grad(), torch.autocast(device, enabled=False):
            return self.trace.program.run(self, *inputs)

    def tensors(self, *args: Any, **kwargs: Any) -> dict[str, QuantizedTensor]:
        """Runs the model, and returns its quantized tensors in the order that it computes them.

        An op's output has the op's name, such as "layer1.0.add". A float that is quantized for an
        op has a name such as "conv1.input".
        """
        found = {}

        def record(name: str, step: Step, operands: Any, codes: Tensor) -> None:
            assert step.output is not None
            scale = self.anchor.new_full((), step.output.scale)
            found[name] = QuantizedTensor(codes, scale, codes.new_full((), step.output.zero_point))

        with self.visiting(record):
            self(*args, **kwargs)
        return found

    @contextlib.contextmanager
    def visiting(self, visit: Visit) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, step in self.named_steps().items():
                hook = step.register_forward_hook(lambda *call, name=name: visit(name, *call))
                hooks.enter_context(hook)
            yield

    def named_steps(self) -> dict[str, Step]:
        """Those that return codes."""
        steps: Any = {name: self.get_submodule(path) for name, path in self.step_paths.items()}
        return {name: step for name, step in steps.items() if step.output is not None}

    def add_step(self, name: str, step: Step) -> str:
        """Returns its path. A name that is taken gets a number."""
        stem, count = name, 1
        while name in self.step_paths:
            count += 1
            name = f"{stem}#{count}"
        holder = self._holder(joined("layers", name))
        attribute = unused_name("step", dir(holder))
        holder.add_module(attribute, step)
        self.step_paths[name] = joined("layers", name, attribute)
        return self.step_paths[name]

    def add_state(self, name: str, tensor: Tensor) -> str:
        """For a parameter or a buffer that a float op reads. Returns its path."""
        path = joined("floats", name)
        holder, _, attribute = path.rpartition(".")
        self._holder(holder).register_buffer(attribute, tensor.detach().clone())
        return path

    def _holder(self, path: str) -> nn.Module:
        holder: nn.Module = self
        for name in path.split("."):
            if not isinstance(getattr(holder, name, None), nn.Module):
                setattr(holder, name, nn.Module())
            holder = getattr(holder, name)
        return holder

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not has_float64(fn(torch.empty(0, dtype=torch.int8, device="cpu")).device):
            fn = Tensor.cpu  # The runtimes' arithmetic needs float64.
        return super()._apply(keeping_dtype(fn), recurse)
