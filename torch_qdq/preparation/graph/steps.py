"""`prepare_graph`, step by step."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from torch_qdq._checks import check_type
from torch_qdq.graph.model import QuantizedGraph, Trace
from torch_qdq.graph.nodes import fixed_nodes
from torch_qdq.graph.submodules import refuse_direct_calls
from torch_qdq.integrations.pretrained.saving import extend_save_pretrained
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.nn.host import add_refinement
from torch_qdq.nn.mixins import mix_in
from torch_qdq.nn.settings import (
    ActivationSpec,
    WeightSpec,
    checked_settings,
)
from torch_qdq.preparation.graph import editing, following, integer_only, recurrent, training
from torch_qdq.preparation.graph.both_modes import trace_in_eval_mode, trace_in_train_mode
from torch_qdq.preparation.graph.channels import link_channels
from torch_qdq.preparation.graph.mutation import remove_mutation
from torch_qdq.preparation.graph.placement import Insertions
from torch_qdq.preparation.graph.planning import plan
from torch_qdq.preparation.graph.results import note_last_floats
from torch_qdq.preparation.graph.rewrites import rewrite
from torch_qdq.preparation.graph.tracing import Traced
from torch_qdq.preparation.overrides import Overrides
from torch_qdq.run import models
from torch_qdq.run.batches import example_arguments

M = TypeVar("M", bound=nn.Module)


def prepare_graph(
    model: M,
    example_args: Any,
    *,
    target: str = "onnxruntime",
    weights: int | str | WeightSpec | None = 8,
    activations: int | str | ActivationSpec | None = 8,
    learn_ranges: bool = False,
    overrides: Overrides | None = None,
    dynamic_shapes: Any = None,
) -> M:
    """Returns a copy of the model with a quantizer on each tensor that the target keeps as codes.

    The copy has the model's class, attributes and parameters, and runs a graph that `torch.export`
    has traced. BatchNorm is folded. Call `calibrate` before running it.

    Args:
        model: A float model, which is left as it was.
        example_args: One batch, as for `calibrate`. Later calls must pass the same arguments.
        target: "onnxruntime", "litert", "litert-reference", "litert-micro" or a registered one.
        weights: A bit width, a format such as "e4m3" or "mxfp4", a `WeightSpec`, or None for float.
        activations: The same, with an `ActivationSpec`.
        learn_ranges: Gives each range a parameter for the optimizer.
        overrides: As for `prepare`. An op that is no layer has a name such as "layer1.0.add".
            A tensor between ops of different widths gets the widest.
        dynamic_shapes: The sizes that may vary, as for `torch.export.export`, or with names for
            `Dim`s. By default the first size of each input may, where the model allows it.

    Raises:
        RuntimeError: If the model cannot be traced. `prepare` takes such models.
        ValueError: If the target has no floats and an op would need them. It names each such op.
    """
    models.check_float_model(model, "prepare_graph")
    if placed := model_tree.modules_of(model, Quantizer):
        raise ValueError(f"model has a quantizer already, {next(iter(placed))!r}; use prepare")
    options = {"weights": weights, "activations": activations, "learn_ranges": learn_ranges}
    defaults = checked_settings(target, outputs=False, tables=True, **options)
    if defaults.target.factors != "multiplied":
        raise ValueError(f"target {target!r} takes a model's weights and no graph; use prepare")
    arguments = example_arguments(model, example_args)
    overrides = {} if overrides is None else overrides
    check_type("overrides", overrides, Mapping)

    # Otherwise a caller's inference mode would give a model that cannot be trained.
    with torch.inference_mode(False):
        result: Any = models.copy_of(model)
        signature, in_eval, trace_again = trace_in_eval_mode(result, arguments, dynamic_shapes)
        is_fixable = defaults.target.integer_only and dynamic_shapes is None
        if is_fixable and integer_only.has_free_length(in_eval.graph):
            signature, in_eval, trace_again = trace_in_eval_mode(result, arguments, ())
        in_training = trace_in_train_mode(result, trace_again, in_eval)
        traces = list(filter(None, [in_eval, in_training]))
        following.observe_dtypes(result, [each.graph for each in traces], trace_again)
        for traced in traces:
            for name, constant in traced.constants.items():
                result.register_buffer(name, constant, persistent=False)
            remove_mutation(traced.graph)
            if defaults.target.integer_only:
                integer_only.rewrite(traced.graph, result)
            rewrite(traced.graph, result, overrides)
        insertions, float_ops = plan(result, in_eval, defaults, overrides)
        float_ops += _layers_not_reached(model, in_eval)
        result.eval_trace, result.train_trace = _carry_out(insertions, result, in_eval, in_training)
    result.traced_signature, result.target_name, result.float_ops = signature, target, float_ops
    vars(result).pop("forward", None)
    for weight in mix_in(result, QuantizedGraph).placed_weights():
        add_refinement(weight)
    link_channels(result, [each.graph for each in traces])
    refuse_direct_calls(result)
    extend_save_pretrained(result)
    return result


def _layers_not_reached(model: nn.Module, traced: Traced) -> list[tuple[str, str]]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    read = {id(parameters.get(node.target)) for node in traced.graph.find_nodes(op="get_attr")}
    return [
        (name, "it is not used for example_args, or only in train mode")
        for name, module in model.named_modules()
        if any(each.dim() > 1 and id(each) not in read for each in module.parameters(recurse=False))
    ]


def _carry_out(
    insertions: Insertions, model: nn.Module, in_eval: Traced, in_training: Traced | None
) -> tuple[Trace, Trace]:
    pairs, fixed = None, fixed_nodes(in_eval.graph)
    if in_training is not None:
        pairs = training.counterparts(in_eval.graph, in_training.graph)
        editing.add_quantizers(insertions, pairs)
        if missing := [
            repr(path) for group, path in insertions.weighted.items() if group.main not in pairs
        ]:
            warnings.warn(
                f"These ops are missing or differ in train mode, and are quantized only in eval "
                f"mode: {', '.join(missing)}",
                stacklevel=3,
            )
    editing.add_quantizers(insertions, {node: node for node in in_eval.graph.nodes})
    editing.outline_tables(insertions, model, fixed, pairs or {})
    training.follow_modules(in_eval.graph, pairs)
    note_last_floats(in_eval.graph, model)
    traces = []
    for traced in filter(None, [in_eval, in_training]):
        recurrent.add_calls(traced.graph, insertions.matrices)
        traces.append(Trace(following.following_program(traced.graph, model), traced.outputs))
    return traces[0], traces[-1]
