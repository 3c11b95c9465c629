"""`prepare_graph`, step by step."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node

from torch_qdq._checks import check_type
from torch_qdq.graph import structure
from torch_qdq.graph.model import QuantizedGraph, Trace
from torch_qdq.graph.nodes import FOLDED_NORM, MODULE, fixed_nodes, op_of
from torch_qdq.graph.signature import Signature
from torch_qdq.graph.submodules import refuse_direct_calls
from torch_qdq.integrations.pretrained.saving import extend_save_pretrained
from torch_qdq.nn import Quantizer, model_tree
from torch_qdq.nn.host import add_refinement
from torch_qdq.nn.mixins import mix_in
from torch_qdq.nn.settings import (
    ActivationSpec,
    Settings,
    WeightSpec,
    checked_settings,
)
from torch_qdq.preparation.graph import editing, following, integer_only, recurrent, sizes, training
from torch_qdq.preparation.graph.carried_state import refuse_carried_state
from torch_qdq.preparation.graph.channels import link_channels
from torch_qdq.preparation.graph.matching import Group, Matching
from torch_qdq.preparation.graph.mutation import remove_mutation
from torch_qdq.preparation.graph.naming import OpName, is_layer, name_ops
from torch_qdq.preparation.graph.placement import Insertions, Placement, left_in_float
from torch_qdq.preparation.graph.precision import needing_floats
from torch_qdq.preparation.graph.results import note_last_floats
from torch_qdq.preparation.graph.rewrites import rewrite
from torch_qdq.preparation.graph.tracing import Traced, trace
from torch_qdq.preparation.overrides import Change, Overrides, changes_by_layer, overridden
from torch_qdq.run import models
from torch_qdq.run.batches import example_arguments
from torch_qdq.targets import families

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
        signature, in_eval, trace_again = _trace_in_eval_mode(result, arguments, dynamic_shapes)
        is_fixable = defaults.target.integer_only and dynamic_shapes is None
        if is_fixable and integer_only.has_free_length(in_eval.graph):
            signature, in_eval, trace_again = _trace_in_eval_mode(result, arguments, ())
        in_training = _trace_in_train_mode(result, trace_again, in_eval)
        traces = list(filter(None, [in_eval, in_training]))
        following.observe_dtypes(result, [each.graph for each in traces], trace_again)
        for traced in traces:
            for name, constant in traced.constants.items():
                result.register_buffer(name, constant, persistent=False)
            remove_mutation(traced.graph)
            if defaults.target.integer_only:
                integer_only.rewrite(traced.graph, result)
            rewrite(traced.graph, result, overrides)
        insertions, float_ops = _plan(result, in_eval, defaults, overrides)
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


def _trace_in_eval_mode(
    model: nn.Module, arguments: Any, dynamic_shapes: Any
) -> tuple[Signature, Traced, Callable[..., Traced]]:
    signature, tensors = Signature.of(model.forward), {}
    for path, value in signature.given(*arguments).items():
        if isinstance(value, Tensor):
            tensors[path] = value
        elif isinstance(value, structure.CONSTANTS):
            signature.constants[path] = value
        else:
            raise TypeError(
                "example_args may hold tensors, numbers and strings, in tuples, dicts and "
                f"dataclasses, but {structure.shown(path)} is a {type(value).__name__}"
            )
    if not tensors:
        raise ValueError("example_args must hold a tensor")
    dims = sizes.free_batch(tensors)
    signature.size_names = {path: {0: "batch"} for path in tensors}
    if dynamic_shapes is not None:
        dims = sizes.requested(dynamic_shapes, signature.by_name(*arguments), tensors)
        signature.size_names = dict(zip(tensors, map(sizes.names_of, dims), strict=True))
        dims = list(map(sizes.without_names, dims))

    given = list(tensors.values())
    widened = list(map(sizes.widened, given, dims))
    attempts = [widened, given] if [*map(id, widened)] != [*map(id, given)] else [given]
    template = structure.template_of(arguments)
    with training.in_mode(model, training=False):
        for inputs in attempts:
            run = partial(trace, model, template, inputs, dims)
            try:
                if (traced := run()).assigns_tensors:
                    refuse_carried_state(model, template, given)
            except Exception as error:
                if inputs is not given:
                    continue
                raise RuntimeError(
                    f"model cannot be traced with example_args: {_summary(error)}\n"
                    "torch_qdq.prepare quantizes a model layer by layer, and does not trace it."
                ) from error
            # A model that needs its size of 1 has been traced with a wrong one.
            if all(map(_admits, traced.shapes, given)):
                break
    signature.tensors = dict(zip(tensors, traced.shapes, strict=True))
    return signature, traced, run


def _admits(shape: list[Any], tensor: Tensor) -> bool:
    return all(least <= size for (least, _), size in zip(shape, tensor.shape, strict=True))


def _trace_in_train_mode(
    model: nn.Module, trace_again: Callable[[], Traced], in_eval: Traced
) -> Traced | None:
    try:
        with training.in_mode(model, training=True):
            traced = trace_again()
        if not sizes.covers(traced.shapes, in_eval.shapes):
            raise ValueError("it fixes a size that is free in eval mode, as len(x) does")
        return traced
    except Exception as error:
        warnings.warn(
            "model cannot be traced in train mode, so train() will switch on its dropout and "
            f"nothing else: {_summary(error)}",
            stacklevel=3,
        )
        return None


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n\n")[0] or type(error).__name__


def _plan(
    model: nn.Module, traced: Traced, defaults: Settings, overrides: Overrides
) -> tuple[Insertions, list[tuple[str, str]]]:
    """Adds the quantized ops to the model. Also returns each op that stays in float, and why."""
    target = defaults.target
    matching = Matching(traced.graph, target, needing_floats(traced.graph, model, target))
    matrices = recurrent.matrices_of(traced.graph)
    if target.integer_only:
        matching.refused |= integer_only.others_in_float(traced.graph, matching)
    if not (matching.groups or matrices or (target.integer_only and matching.refused)):
        raise ValueError("model has no op that the target can run on codes")
    weights = {group.main: group.weight for group in matching.groups}
    ops = [node for node in traced.graph.nodes if node in weights or node in matching.refused]
    names = name_ops(model, {node: weights.get(node) for node in ops})

    aliases: dict[Any, list[str]] = {node: names[node].aliases for node in ops}
    aliases |= model_tree.names_by_module(model)
    aliases |= {group: _aliases(group, names, model) for group in matching.groups}
    aliases |= {node: [str(node.target), *aliases[layer]] for node, layer in matrices.items()}
    changes = changes_by_layer(overrides, aliases, [*matching.groups, *matrices])
    settings = {
        group: _settings_of(group, str(names[group.main]), defaults, changes[group])
        for group in matching.groups
    }

    folded = {
        each: each.main.meta[FOLDED_NORM] for each in settings if FOLDED_NORM in each.main.meta
    }
    for group in folded:  # It stands for the norm too, whose readers get codes.
        group.kernel = replace(group.kernel, can_return_floats=False)
    vars(model)["folded_norms"] = {norm: names[group.main].path for group, norm in folded.items()}

    reasons = dict(matching.refused)
    for group, reason in left_in_float(matching, settings).items():
        reasons[group.main] = reason
        del settings[group]
    if target.integer_only:
        wide = integer_only.wide_groups(traced.graph, settings, changes)
        reasons = integer_only.true_reasons(reasons, matching, settings, wide)
        integer_only.refuse(reasons, names, defaults.target_name)
        placement: Placement = integer_only.IntegerPlacement(matching, settings, names, wide)
    else:
        placement = Placement(matching, settings, names)
    float_ops = [(str(names[node]), reasons[node]) for node in ops if node in reasons]
    editing.annotate(traced.graph, settings, matching.moves, names)
    insertions = placement.carry_out(model)
    own = {each: overridden(defaults, changes[each]) for each in matrices}
    insertions.matrices = recurrent.add_places(model, own)
    return insertions, float_ops


def _settings_of(group: Group, name: str, defaults: Settings, changes: list[Change]) -> Settings:
    """Also makes the kernel return codes, if `outputs` asks for them."""
    if defaults.target.integer_only:  # It has no weights of over 8 bits.
        changes = [
            {"activations": ActivationSpec(each)} if isinstance(each, int) and each > 8 else each
            for each in changes
        ]
    settings = overridden(defaults, changes)
    asked: dict[str, Any] = {}
    for change in changes:
        # None switches `tables` off along with the activations, and a width brings back both.
        if isinstance(change, dict) and change.get("activations", True):
            asked |= change
    is_function = group.is_table or op_of(group.main) in families.ELEMENTWISE + families.aten(
        "sigmoid tanh"
    )
    if is_function and asked.get("tables") is False:
        return replace(settings, activations=None)
    has_codes = settings.activations is not None and settings.activations.has_fixed_codes
    if asked.get("outputs") and (has_codes or group.kernel.weight):
        if not has_codes:
            raise ValueError(
                f"overrides has outputs=True for {name!r}, but a graph quantizes outputs only "
                "with static integer activations"
            )
        group.kernel = replace(group.kernel, can_return_floats=False)
    elif asked.get("outputs") is False and has_codes and not group.kernel.can_return_floats:
        raise ValueError(
            f"overrides has outputs=False for {name!r}, whose integer kernel can only return "
            "codes. Use None to leave the op in float"
        )
    return settings


def _aliases(group: Group, names: dict[Node, OpName], model: nn.Module) -> list[str]:
    """A group of several nodes also answers to the layers that ran them."""
    modules = {node.meta[MODULE] for node in group.nodes} - {"", group.main.meta[MODULE]}
    layers = [name for name in modules if is_layer(model.get_submodule(name))]
    return [*names[group.main].aliases, *layers]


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
