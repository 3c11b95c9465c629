"""Writes a prepared model as ONNX, and checks the file."""

import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_qdq._checks import check_flags
from torch_qdq.nn import NumericVerify, QuantizedLayer
from torch_qdq.ops.onnx_options import onnx_translation_table, onnx_without_nan, require_onnx
from torch_qdq.workflow import survey
from torch_qdq.workflow.deployed import freeze
from torch_qdq.workflow.outputs import named_outputs
from torch_qdq.workflow.running import as_arguments, cloned, noting_calls
from torch_qdq.workflow.taps import tapping
from torch_qdq.workflow.verify import Verification, verify_files

OPSET_VERSION = 21  # The first with blocks and 16-bit codes.

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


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
    destination, arguments = _checked_path(path), _checked_arguments(example_args)
    simulation = _simulation_of(survey.unwrapped(model))
    require_onnx("export_onnx", "onnx", "onnxscript", *["onnxruntime"] * verify)
    from torch_qdq.workflow import onnx_graph

    def run() -> Any:
        args, kwargs = cloned(arguments)
        return simulation(*args, **kwargs)

    output_names = _trial_run(simulation, run)
    program = _export_with_taps(simulation, arguments, weight_dtype, dynamic_shapes, output_names)
    onnx_graph.finish(program.model)

    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        file, tapped_file = Path(folder, destination.name), Path(folder, "taps", "model.onnx")
        if verify:
            tapped_file.parent.mkdir()
            program.save(tapped_file)
        onnx_graph.keep_outputs(program.model, len(output_names))
        program.save(file)
        result = None
        if verify:
            names = program.exported_program.graph_signature.user_inputs
            feeds = dict(zip(names, tree_leaves(arguments), strict=True))
            result = verify_files(
                simulation, run, feeds, file=file, tapped_file=tapped_file, tolerance=tolerance
            )
        for written in sorted(filter(Path.is_file, Path(folder).iterdir()), reverse=True):
            written.replace(destination.with_name(written.name))
    return result


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a path, but got {type(path).__name__}")
    destination = Path(path).expanduser().resolve()
    if destination.is_dir() or not destination.parent.is_dir():
        raise ValueError(f"path must name a file in a folder that exists, but got {str(path)!r}")
    return destination


def _checked_arguments(example_args: Any) -> Arguments:
    arguments = as_arguments(example_args)
    if arguments is None:
        raise TypeError(
            "example_args must be a tensor, a tuple of arguments or a dict of keyword arguments, "
            f"but got {type(example_args).__name__}"
        )
    return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), arguments)


def _simulation_of(model: nn.Module) -> nn.Module:
    """A copy on the CPU, which is where the file is checked."""
    if not survey.quantized_layers(model):
        raise ValueError("model has no quantizers; pass the one that torch_qdq.prepare returned")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise TypeError(
                f"model must be float32, but {name!r} is {parameter.dtype}; call float()"
            )
    simulation = survey.copy_of(model).cpu().eval()
    for check in survey.modules_of(simulation, NumericVerify).values():
        check.quantizer.enabled = False
    return simulation


@torch.no_grad()
def _trial_run(simulation: nn.Module, run: Callable[[], Any]) -> list[str]:
    """Returns the outputs' names. A model's errors are clearer here than in the exporter."""
    layers = survey.modules_of(simulation, QuantizedLayer)
    called: set[nn.Module] = set()
    with noting_calls(layers.values(), called):
        names = list(named_outputs(run()))
    if not names:
        raise TypeError("model must return a tensor, or a tuple, dict or dataclass that holds one")
    if uncalled := [repr(name) for name, layer in layers.items() if layer not in called]:
        warnings.warn(
            f"These layers were not called: {', '.join(uncalled)}. One whose parent reads its "
            "weight directly is exported in float.",
            stacklevel=4,
        )
    return names


def _export_with_taps(
    simulation: nn.Module,
    arguments: Arguments,
    weight_dtype: torch.dtype,
    dynamic_shapes: Any,
    output_names: list[str],
) -> Any:
    """A program that returns the model's outputs and then each quantized activation."""
    deployed = survey.copy_of(simulation, shares_parameters=True)
    freeze(deployed, weight_dtype)
    taps: list[Tensor] = []

    def record(name: str, exact: Tensor, quantized: Tensor) -> Tensor:
        taps.append(quantized.clone())  # An in-place ReLU may follow.
        return quantized

    def add_taps(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, ...]:
        return *named_outputs(output).values(), *taps

    args, kwargs = cloned(arguments)
    with tapping(deployed, record), onnx_without_nan(), torch.no_grad():
        deployed.register_forward_pre_hook(lambda *_: taps.clear(), prepend=True)
        deployed.register_forward_hook(add_taps)
        return torch.onnx.export(
            deployed,
            args,
            kwargs=kwargs,
            dynamo=True,
            verbose=False,
            optimize=False,
            opset_version=OPSET_VERSION,
            dynamic_shapes=dynamic_shapes,
            output_names=output_names,
            custom_translation_table=onnx_translation_table(OPSET_VERSION),
        )
