"""Writes a prepared model as ONNX, and checks the file."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._checks import check_choice, check_flags
from torch_qdq._compat import quiet_onnx_exporter
from torch_qdq.export.choices import Choosing
from torch_qdq.export.files import checked_path, replacing
from torch_qdq.export.float_distance import distance_from_float
from torch_qdq.export.input_grids import add_input_grids
from torch_qdq.export.onnx import ends, placeholders
from torch_qdq.export.onnx.attention import ZeroingBlindQueries
from torch_qdq.export.onnx.cache import example_of
from torch_qdq.export.onnx.check import Check, DivergenceError, Verification
from torch_qdq.export.onnx.example import naming_bad_shapes
from torch_qdq.export.simulation import Simulation
from torch_qdq.export.taps import tapping
from torch_qdq.integer.freeze import freeze
from torch_qdq.integrations.generation import use_plain_kernels
from torch_qdq.nn.model_tree import places_of, refuse_small_floats
from torch_qdq.ops.onnx_options import onnx_translation_table, onnx_without_nan, require_onnx
from torch_qdq.ops.small_floats.onnx import FLOAT8_DTYPES
from torch_qdq.run.modes import plain_settings
from torch_qdq.run.outputs import named_outputs
from torch_qdq.run.state import copied

OPSET_VERSION = 21  # The first with blocks, and with 4-bit and 16-bit codes.

# The type of 8-bit weights. None is int8 only for those that cannot saturate.
_WEIGHT_DTYPES = {"any": None, "vnni": torch.int8, "arm64": torch.int8}
_SATURATES = (
    " The cause is that this CPU has no VNNI, so the runtime saturates its sums of uint8 times "
    "int8: with uint8 weights the check passes. Leave out weight_dtype for a file that is right on "
    "any CPU, prepare with weights=7 for one that is also as fast as int8, or pass cpu='vnni' or "
    "cpu='arm64' if it is to run only on those."
)


def export_onnx(
    model: nn.Module,
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    verify: bool = True,
    integer_io: bool = False,
    portable: bool = False,
    dynamic_shapes: Any = None,
    cpu: str = "any",
    weight_dtype: torch.dtype | None = None,
    tolerance: float = 1e-3,
) -> Verification | None:
    """Writes the model, in eval mode, with integer or FP8 weights.

    If the export or its check fails, a file at `path` stays as it was. A warning says if the model
    is far from the float one on the example.

    Args:
        model: Prepared and calibrated. In bfloat16 or float16 it keeps its codes and scales, and
            the file computes in float32.
        example_args: One batch, as for `calibrate`. Real data makes the check mean more. With
            a `DynamicCache` of transformers, filled or empty, the file serves any batch and
            lengths. It takes `past_key_values.0.key` and returns `present.0.key`, and so on.
        path: Where to write. Weights over 1.5 GiB go to a file beside it.
        verify: Runs the file in ONNX Runtime, and returns how it differs from the simulation.
        integer_io: Has the file take codes in place of floats, and return those that it has. Its
            metadata has their grids.
        portable: Writes plain QDQ for other runtimes, with nothing that is there for ONNX Runtime.
        dynamic_shapes: As for `torch.onnx.export`, such as `({0: "batch"},)`. By default, the
            sizes that `prepare_graph` left free are free in the file.
        cpu: What the file is to run on. With "any", weights that would saturate on x86 without
            VNNI are stored as uint8. "vnni" and "arm64" keep them int8, which is faster.
        weight_dtype: Overrides that choice, for signed activations too. uint8 adds 128 to signed
            codes, and int8 is for runtimes that need it.
        tolerance: The most that a tensor may differ beyond rounding ties, as a share of its
            largest value.

    Raises:
        RuntimeError: If a tensor is past the tolerance. It names the first.
    """
    check_flags(verify=verify, integer_io=integer_io, portable=portable)
    check_choice("cpu", cpu, _WEIGHT_DTYPES)
    if weight_dtype not in (None, torch.uint8, torch.int8):
        raise TypeError(
            f"weight_dtype must be torch.uint8, torch.int8 or None, but got {weight_dtype}"
        )
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number, 0 or more, but got {tolerance!r}")
    destination = checked_path(path)
    with plain_settings():
        simulation = Simulation(model, example_args, widens=True)
        refuse_small_floats(simulation.model, "export_onnx", FLOAT8_DTYPES)
        require_onnx("export_onnx", "onnx", "onnxscript", *["onnxruntime"] * verify)
        from onnxscript import optimizer

        from torch_qdq.export.onnx import lowering

        use_plain_kernels(simulation.model)
        example = example_of(simulation, dynamic_shapes)
        if integer_io:
            add_input_grids(simulation)
        expected, frozen = simulation.try_out(), freeze(simulation.model)
        items = placeholders.install(
            frozen, has_unsigned_activations=weight_dtype != torch.int8, has_tables=not portable
        )
        with naming_bad_shapes(simulation, dynamic_shapes):
            draft, choices = _export_with_taps(frozen, *example.to_trace(frozen))
        lowering.fold_as_traced(draft.model, draft.exported_program)
        optimizer.optimize_ir(draft.model)
        names = example.name_inputs(draft.model, draft.exported_program.graph_signature.user_inputs)
        places = places_of(simulation.model)
        slack: Any = {places[i.name]: i.error for i in items if isinstance(i, placeholders.Lookup)}
        check = Check(
            simulation, expected, names, example.others(), choices, slack, tolerance, portable
        )

        def write(file: Path, dtype: torch.dtype | None) -> tuple[bool, Callable[[], Verification]]:
            """Returns whether some CPUs saturate with the weights, and the file's check."""
            program = torch.onnx.ONNXProgram(draft.model.clone(), None)
            may_saturate = lowering.finish(program.model, items, dtype, list(expected), portable)
            twin_file = _new_file_beside(file, "twin")
            if verify:
                program.save(twin_file)
            lowering.remove_taps(program.model, len(expected))
            if integer_io:
                ends.take_and_return_codes(program.model)
            program.save(file)
            return may_saturate, partial(check.verify, file, twin_file)

        with replacing(destination) as file:
            may_saturate, verified = write(file, weight_dtype or _WEIGHT_DTYPES[cpu])
            try:
                result = verified() if verify else None
            except DivergenceError as error:
                if not may_saturate:
                    raise
                # The same values in a type that this CPU computes exactly.
                result = write(_new_file_beside(file, "unsigned"), torch.uint8)[1]()
                if cpu == "any":
                    raise DivergenceError(f"{error}{_SATURATES}") from None
            from_float = distance_from_float(example.as_given())
            return result and replace(result, from_float=from_float)


def _new_file_beside(file: Path, purpose: str) -> Path:
    """In a folder of its own, so that neither it nor its weights are kept."""
    folder = file.with_name(f"{file.name}.{purpose}")
    folder.mkdir()
    return folder / "model.onnx"


def _export_with_taps(frozen: nn.Module, arguments: Any, dynamic_shapes: Any) -> tuple[Any, int]:
    """A program with the outputs of a twin, as `Check` has them, and the number of its choices."""
    taps: list[Tensor] = []
    choices: list[Tensor] = []
    mode = contextlib.ExitStack()

    def record(name: str, exact: Tensor, quantized: Tensor) -> Tensor:
        taps.append(quantized.clone())  # An in-place ReLU may follow.
        return quantized

    def begin(*call: Any) -> None:
        del taps[:], choices[:]
        mode.enter_context(ZeroingBlindQueries())
        mode.enter_context(Choosing(lambda choice: choices.append(choice.indices.clone())))

    def add_taps(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, ...]:
        mode.close()
        # The exporter would rename an input that is returned as it is.
        return *(each.clone() for each in named_outputs(output).values()), *taps, *choices

    args, kwargs = copied(arguments)
    with tapping(frozen, record), onnx_without_nan(), quiet_onnx_exporter():
        frozen.register_forward_pre_hook(begin, prepend=True)
        frozen.register_forward_hook(add_taps, always_call=True)
        program = torch.onnx.export(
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
    return program, len(choices)
