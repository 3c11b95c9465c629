"""Writes a quantized model as a .tflite file, and checks it."""

import functools
import importlib.util
import os
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from torch_qdq._checks import check_flags
from torch_qdq._compat import tree_map_only
from torch_qdq.export.files import checked_path, replacing
from torch_qdq.export.float_distance import distance_from_float
from torch_qdq.export.input_grids import add_input_grids
from torch_qdq.export.litert.batch import with_free_batch
from torch_qdq.export.litert.check import Agreement, Check
from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.signature import check_inputs, graph_of, is_for_micro
from torch_qdq.export.simulation import Simulation
from torch_qdq.graph import QuantizedGraph
from torch_qdq.integer.arithmetic import this_cpu
from torch_qdq.integer.convert import arithmetic_name, check_has_no_hooks, convert_on_cpu
from torch_qdq.integer.cpus import switched_to
from torch_qdq.integer.model import IntegerModel
from torch_qdq.nn import model_tree
from torch_qdq.run import models
from torch_qdq.run.batches import example_arguments
from torch_qdq.run.modes import plain_settings


def export_litert(
    model: nn.Module,
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    verify: bool = True,
    integer_io: bool = False,
) -> Agreement | None:
    """Writes a .tflite file that computes what `convert(model)` does.

    If the export or its check fails, a file at `path` stays as it was. A warning says if the model
    is far from the float one on the example.

    Args:
        model: From `prepare_graph` with one of the LiteRT targets, and calibrated. Or what
            `convert` has made of that.
        example_args: One batch, which gives the file its shapes. Real data makes the check mean
            more.
        path: Where to write.
        verify: Runs the file in LiteRT's interpreter, and returns how many outputs are equal, what
            runs outside the delegate, and the error from float. For "litert-micro" it runs in
            Micro's, and also returns the size of the arena.
        integer_io: Has the file take and return codes in place of floats.

    Raises:
        NotImplementedError: If LiteRT cannot run an op. It names the op and its module.
        RuntimeError: If the interpreter computes something else. It names the first such tensor.
    """
    check_flags(verify=verify, integer_io=integer_io)
    destination, model = checked_path(path), models.unwrapped(model)
    model_tree.refuse_small_floats(model, "export_litert")
    if importlib.util.find_spec("ai_edge_litert") is None:
        raise ImportError("export_litert needs the litert extra: pip install ai-edge-litert")
    with plain_settings():
        check_has_no_hooks(model)
        simulation = Simulation(model, example_args) if isinstance(model, QuantizedGraph) else None
        if simulation is not None and integer_io:
            add_input_grids(simulation)
        if isinstance(model, IntegerModel):
            integer = switched_to(this_cpu(), models.copy_of(model, on_cpu=True))
        else:
            integer = convert_on_cpu(model if simulation is None else simulation.model)
        if arithmetic_name(integer.target_name) == "onnxruntime":
            raise ValueError(
                "model must be prepared with target='litert', 'litert-reference' or "
                f"'litert-micro', but its target is {integer.target_name!r}"
            )
        if verify and is_for_micro(integer) and importlib.util.find_spec("tflite_micro") is None:
            raise ImportError(
                "export_litert needs the litert-micro extra to check this file: pip install "
                "tflite-micro. Where that has no wheel, pass verify=False"
            )
        if any(getattr(step, "zero_point", None) is not None for step in integer.modules()):
            raise ValueError("model has asymmetric weights, which LiteRT cannot run")
        arguments = example_arguments(model, example_args)
        arguments = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), arguments)
        inputs = integer.traced_signature.inputs(*arguments)
        check_inputs(integer, inputs)
        build = functools.partial(graph_of, integer, integer_io=integer_io)
        # Micro plans its memory once, for fixed shapes.
        graph = None if is_for_micro(integer) else with_free_batch(build, integer, inputs)
        graph = graph or build(inputs)
        file = serialized(graph)
        agreement = Check(integer, arguments).verify(graph, file) if verify else None
        from_float = None if simulation is None else distance_from_float(simulation)
    with replacing(destination) as temporary:
        temporary.write_bytes(file)
    return agreement and replace(agreement, from_float=from_float)
