"""Writes a prepared model as ONNX, and checks the file."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._checks import check_flags
from torch_qdq._compat import tree_leaves
from torch_qdq.export.files import checked_path, replacing
from torch_qdq.export.onnx import runtime_guards
from torch_qdq.export.onnx.check import Verification, verify_files
from torch_qdq.export.simulation import Simulation, plain_settings
from torch_qdq.export.taps import tapping
from torch_qdq.integer.freeze import freeze
from torch_qdq.ops.onnx_options import onnx_translation_table, onnx_without_nan, require_onnx
from torch_qdq.workflow.batches import cloned
from torch_qdq.workflow.outputs import named_outputs

OPSET_VERSION = 21  # The first with blocks and 16-bit codes.


def export_onnx(
    model: nn.Module,
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    verify: bool = True,
    dynamic_shapes: Any = None,
    weight_dtype: torch.dtype = torch.uint8,
    tolerance: float = 1e-3,
) -> Verification | None:
    """Writes the model, in eval mode, with integer weights and int32 biases.

    If the export or its check fails, a file at `path` stays as it was.

    Args:
        model: Prepared and calibrated, in float32.
        example_args: One batch, as for `calibrate`. Real data makes the check mean more.
        path: Where to write. Weights over 2 GB go to a file beside it.
        verify: Runs the file in ONNX Runtime, and returns how it differs from the simulation.
        dynamic_shapes: As for `torch.onnx.export`, such as `({0: "batch"},)`.
        weight_dtype: uint8 stores signed weights and activations with 128 added. int8 is for
            runtimes that need it: ONNX Runtime saturates with it on x86 CPUs without VNNI.
        tolerance: The most that a tensor may differ beyond rounding ties, as a share of its
            largest value.

    Raises:
        RuntimeError: If a tensor is past the tolerance. It names the first.
    """
    check_flags(verify=verify)
    if weight_dtype not in (torch.uint8, torch.int8):
        raise TypeError(f"weight_dtype must be torch.uint8 or torch.int8, but got {weight_dtype}")
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number, 0 or more, but got {tolerance!r}")
    destination = checked_path(path)
    with plain_settings():
        simulation = Simulation(model, example_args)
        require_onnx("export_onnx", "onnx", "onnxscript", *["onnxruntime"] * verify)
        from torch_qdq.export.onnx import graph

        expected = simulation.try_out()
        frozen = freeze(simulation.model)
        runtime_guards.adapt(frozen, weight_dtype)
        program = _export_with_taps(frozen, simulation.arguments, dynamic_shapes)
        graph.finish(program.model, list(expected))

        with replacing(destination) as file:
            tapped_file = file.parent / f"{file.name}.taps" / "model.onnx"
            if verify:
                tapped_file.parent.mkdir()
                program.save(tapped_file)
            graph.keep_outputs(program.model, len(expected))
            program.save(file)
            if not verify:
                return None
            names = program.exported_program.graph_signature.user_inputs
            feeds = dict(zip(names, tree_leaves(simulation.arguments), strict=True))
            return verify_files(
                simulation, expected, feeds, file=file, tapped_file=tapped_file, tolerance=tolerance
            )


def _export_with_taps(frozen: nn.Module, arguments: Any, dynamic_shapes: Any) -> Any:
    """A program that returns the model's outputs and then each quantized activation."""
    taps: list[Tensor] = []

    def record(name: str, exact: Tensor, quantized: Tensor) -> Tensor:
        taps.append(quantized.clone())  # An in-place ReLU may follow.
        return quantized

    def add_taps(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, ...]:
        # The exporter would rename an input that is returned as it is.
        return *(each.clone() for each in named_outputs(output).values()), *taps

    args, kwargs = cloned(arguments)
    with tapping(frozen, record), onnx_without_nan():
        frozen.register_forward_pre_hook(lambda *_: taps.clear(), prepend=True)
        frozen.register_forward_hook(add_taps)
        return torch.onnx.export(
            frozen,
            args,
            kwargs=kwargs,
            dynamo=True,
            verbose=False,
            optimize=False,
            opset_version=OPSET_VERSION,
            dynamic_shapes=dynamic_shapes,
            custom_translation_table=onnx_translation_table(OPSET_VERSION),
        )
