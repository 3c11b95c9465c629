"""Every private torch API that the package uses, each with what happens without it.

A torch that lacks one loses only the feature that needs it, with one warning. There are two
exceptions, without which no custom op or module can be written: an op's `_schema`, and
`nn.Module`'s `_buffers`, `_apply` and `_load_from_state_dict`.
"""

import contextlib
import ctypes
import functools
import inspect
import logging
import pkgutil
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload: TypeAlias = Any


def warn_of_loss(consequence: str, reason: object) -> None:
    warnings.warn(
        f"torch_qdq does not fit torch {torch.__version__} ({reason}), so {consequence}. "
        "All else works.",
        RuntimeWarning,
        stacklevel=2,
    )


def _find_all(consequence: str, **paths: str) -> Any:
    """The objects at these "module:attribute" paths, or None if one is missing."""
    found = SimpleNamespace()
    for name, path in paths.items():
        try:
            setattr(found, name, pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            warn_of_loss(consequence, f"it has no {path.replace(':', '.')}")
            return None
    return found


def _find(path: str, fallback: Any, consequence: str) -> Any:
    found = _find_all(consequence, only=path)
    return fallback if found is None else found.only


def _unavailable(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"torch_qdq has no {feature} on torch {torch.__version__}")

    return refuse


# Ops


def schema_of(op: OpOverload) -> Any:
    return op._schema


def address_of_tensor_wrapper() -> int | None:
    """That of `THPVariable_Wrap(at::TensorBase&&)`, which makes a tensor's Python object."""
    try:
        function = ctypes.CDLL(torch._C.__file__)["_Z16THPVariable_WrapON2at10TensorBaseE"]
    except (AttributeError, OSError) as error:
        warn_of_loss("small calls are slower", error)
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


mark_side_effect = _find(
    "torch.fx.node:has_side_effect",
    lambda op: op,
    "a compiled graph drops a check whose result it does not use",
)

# What is watching a call

count_dispatch_modes: Callable[[], int] = _find(
    "torch._C:_len_torch_dispatch_stack", lambda: 1, "small calls are slower"
)
is_jit_tracing: Callable[[], bool] = _find(
    "torch._C:_is_tracing", lambda: True, "small calls are slower"
)
is_func_transform_active: Callable[[], bool] = _find(
    "torch._C:_are_functorch_transforms_active", lambda: False, "torch.func has no derivatives"
)
_HAS_EXPORTING_FLAG = bool(
    _find_all("torch.compile may refuse NumPy parameters", flag="torch.compiler:_is_exporting_flag")
)


def is_exporting() -> bool:
    # torch 2.11 also takes the public function as true under torch.compile.
    return (
        torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()
    )


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without its import of the compiler.

    If a later torch ignores the mark, it traces the function, which only takes longer.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


_frames = _find_all(
    "all_weights needs fullgraph=True under torch.compile",
    set_strategy="torch._C._dynamo.eval_frame:set_code_exec_strategy",
    Strategy="torch._C._dynamo.eval_frame:_FrameExecStrategy",
    skip="torch._C._dynamo.eval_frame:_FrameAction.SKIP",
)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo may still trace it as part of a caller, which `torch.compiler.disable` forbids."""
    if _frames is not None:
        _frames.set_strategy(function.__code__, _frames.Strategy(_frames.skip, _frames.skip))


# As `torch.compiler.disable`, which imports the compiler at once and not on the first call.
outside_graphs: Callable[[Callable[..., Any]], Callable[..., Any]] = _find(
    "torch:_disable_dynamo", torch.compiler.disable, "importing torch_qdq is slower"
)


# (subclass, shape, dtype=, device=), for a tensor that has no memory of its own.
new_wrapper_tensor: Callable[..., Any] = _find(
    "torch:Tensor._make_wrapper_subclass",
    lambda cls, shape, **options: torch.empty(shape, **options).as_subclass(cls),
    "torch.export refuses some modules that read a packed weight",
)


def break_graphs_at(subclass: type[Tensor]) -> None:
    """Dynamo then leaves each use of such a tensor to Python."""
    config = pkgutil.resolve_name("torch._dynamo.config")
    getattr(config, "nontraceable_tensor_subclasses", set[Any]()).add(subclass)


COMPILER_OF_FRAMES = "torch._dynamo.convert_frame"  # The module that is on the stack as it traces.

# Earlier compilers do not show `.T` and `.mT` to a function mode.
COMPILES_FUNCTION_MODES = torch.__version__ >= "2.14"  # Compared as versions.


def is_traced() -> bool:
    """Whether a tracer, a mode or a transform of this thread may stand between us and the data."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or count_dispatch_modes()
        or is_func_transform_active()
        or is_jit_tracing()
    )


assert_on_device: Callable[[Tensor, str], None] = _find(
    "torch:_assert_async",
    lambda condition, message: None,
    "a compiled quantizer with no range gives a less helpful error",
)

# Autograd and torch.func

_HAS_DUAL_LEVEL = bool(
    _find_all(
        "calls that record gradients are slower", it="torch.autograd.forward_ad:_current_level"
    )
)


def may_record_tangents() -> bool:
    return not _HAS_DUAL_LEVEL or torch.autograd.forward_ad._current_level >= 0


transform_levels = _find_all(
    "torch.func has no derivatives",
    Function="torch.autograd.function:_SingleLevelFunction",
    allow_function="torch._functorch.utils:enable_single_level_autograd_function",
    records_tangents="torch._C:_is_fwd_grad_enabled",
    recording_tangents="torch.autograd.forward_ad:_set_fwd_grad_enabled",
    below_autograd="torch._C:_AutoDispatchBelowAutograd",
    has_kernel="torch._C:_dispatch_has_kernel_for_dispatch_key",
)

vmap_levels = _find_all(
    "torch.vmap falls back on torch's own loop",
    current="torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter",
    wrap="torch._C._functorch:_add_batch_dim",
    unwrap="torch._C._functorch:_unwrap_batched",
    excluding="torch._C:_ExcludeDispatchKeyGuard",
    KeySet="torch._C:DispatchKeySet",
    key="torch._C:DispatchKey.FuncTorchBatched",
)

# Parts of torch that are slow to import, and are looked into once someone else has imported them

INDUCTOR = "torch._inductor.lowering"
DTENSOR = "torch.distributed.tensor"


@functools.cache
def inductor() -> Any:
    return _find_all(
        "torch.compile does not fuse the ops with their neighbours",
        lowerings=f"{INDUCTOR}:lowerings",
        fallback_handler=f"{INDUCTOR}:fallback_handler",
        make_pointwise=f"{INDUCTOR}:make_pointwise",
        expand=f"{INDUCTOR}:expand",
        view=f"{INDUCTOR}:view",
        config="torch._inductor:config",
        state="torch._inductor.virtualized:V",
        ops="torch._inductor.virtualized:ops",
    )


@functools.cache
def dtensor() -> Any:
    # A sharding strategy, the public way, can neither add a collective nor take plain parameters.
    return _find_all(
        "the ops do not take DTensors",
        handlers=f"{DTENSOR}:DTensor._op_dispatcher._custom_op_handlers",
        all_reduce="torch.distributed._functional_collectives:all_reduce",
        wait="torch.distributed._functional_collectives:wait_tensor",
    )


# ONNX export


def is_in_onnx_export() -> bool:
    """Whether this thread is traced for `torch.onnx.export`, whose flags are the process's."""
    if torch.compiler.is_dynamo_compiling():
        return is_exporting() and _exporter_flag()
    return bool(count_dispatch_modes()) and is_exporting() and torch.onnx.is_in_onnx_export()


def _exporter_flag() -> bool:
    """Dynamo, on which the exporter falls back, takes the public function as false."""
    try:
        from torch.onnx._internal.exporter import _flags
    except ImportError:
        return False
    return getattr(_flags, "_is_onnx_exporting", False)


@contextlib.contextmanager
def quiet_onnx_exporter() -> Iterator[None]:
    """Without what it says of torch's own affairs. If torch moves those lines, they show again."""

    def is_of_use(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("torchvision is not installed")

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)", FutureWarning)
        logger.addFilter(is_of_use)
        try:
            yield
        finally:
            logger.removeFilter(is_of_use)


def requested_onnx_opset() -> int | None:
    """The exporter does not tell a model its `opset_version`, so we read the call's argument."""
    export = inspect.unwrap(torch.onnx.export).__code__
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is export)
    return next((frame.f_locals.get("opset_version") for frame in frames), None)


_modes = _find_all(
    "the ops cannot be exported to ONNX",
    no_dispatch_modes="torch.utils._python_dispatch:_disable_current_modes",
    no_function_modes="torch._C:DisableTorchFunction",
)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    if _modes is None:
        _unavailable("ONNX export")()
    with _modes.no_dispatch_modes(), _modes.no_function_modes():
        yield


# Models

_trees = _find_all(
    "whole models cannot be calibrated, reported on or exported",
    leaves="torch.utils._pytree:tree_leaves",
    map_only="torch.utils._pytree:tree_map_only",
)
tree_leaves: Callable[[Any], list[Any]] = _trees.leaves if _trees else _unavailable("workflow")
tree_map_only: Callable[..., Any] = _trees.map_only if _trees else _unavailable("workflow")

HAS_CONVOLUTION_STEPS = bool(
    _find_all(
        "convolutions stay in float",
        forward="torch.nn:Conv2d._conv_forward",
        padding="torch.nn:ConvTranspose2d._output_padding",
    )
)


def convolve(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return layer._conv_forward(input, weight, bias)


def has_own_convolution(layer: nn.Module, base: type) -> bool:
    """Whether a subclass changes what `convolve` does, as weight standardization may."""
    return getattr(type(layer), "_conv_forward", None) is not getattr(base, "_conv_forward", None)


def output_padding_of(layer: Any, input: Tensor, output_size: list[int] | None) -> list[int]:
    rank = len(layer.kernel_size)
    return layer._output_padding(
        input, output_size, layer.stride, layer.padding, layer.kernel_size, rank, layer.dilation
    )


def _without_overrides(function: Any) -> Callable[..., Any]:
    """A copy that runs its own steps under a function mode, in place of asking the mode again."""
    scope = {name: each for name, each in function.__globals__.items() if name != "__name__"}
    scope["has_torch_function"] = lambda tensors: False
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


attention_in_steps = _without_overrides(nn.functional.multi_head_attention_forward)


def has_hooks(module: nn.Module, *kinds: str) -> bool:
    """Of any kind such as "forward_pre". True if torch does not tell, which is the safe answer."""
    return any(getattr(module, f"_{kind}_hooks", True) for kind in kinds)


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """For code in a hurry: to read one as an attribute takes a microsecond."""
    return module._buffers


def remove_load_hooks(module: nn.Module, is_meant: Callable[[Any], bool]) -> None:
    """For hooks whose handles have not come along into a copy or a pickle."""
    hooks = getattr(module, "_load_state_dict_pre_hooks", {})
    for key in [key for key, each in hooks.items() if is_meant(getattr(each, "hook", each))]:
        del hooks[key]


_has_global_hooks: Callable[[], bool] = _find(
    "torch.nn.modules.module:_has_any_global_hook", lambda: True, "prepared layers are slower"
)


def is_call_watched(module: nn.Module) -> bool:
    """Whether calling the module may do more than its class's `forward`."""
    return bool(
        "forward" in module.__dict__
        or getattr(module, "_forward_hooks", True)
        or getattr(module, "_forward_pre_hooks", True)
        or getattr(module, "_backward_hooks", True)
        or getattr(module, "_backward_pre_hooks", True)
        or _has_global_hooks()
    )


def version_of(tensor: Tensor) -> int:
    """How often it has been written to. Inference tensors do not count that."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


# What every module has, and a forward pass does not change. FSDP swaps the parameters.
MODULE_INTERNALS = frozenset([*vars(nn.Module()), "_compiled_call_impl"]) - {"_buffers"}


@contextlib.contextmanager
def standing_in(module: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """For its `forward` and its hooks. If a later torch ignores this, the module runs as usual."""
    name = "_compiled_call_impl"
    before = vars(module).get(name)
    vars(module)[name] = call
    try:
        yield
    finally:
        vars(module)[name] = before


_autograd_state = _find_all(
    "all_weights does not notice a product that its module checkpoints",
    saving_hooks="torch._C._autograd:_top_saved_tensors_default_hooks",
    records_tangents="torch._C:_is_fwd_grad_enabled",
)


def innermost_checkpoint() -> object:
    """Compares equal within one checkpointed function. A reentrant one is an autograd.Function."""
    if _autograd_state is None:
        return None
    pack, _ = _autograd_state.saving_hooks(True) or (None, None)
    is_checkpoint = getattr(pack, "__module__", None) == "torch.utils.checkpoint"
    return pack if is_checkpoint else None, _autograd_state.records_tangents()


def state_metadata(state_dict: Any, prefix: str) -> dict[str, Any]:
    """What a module stores here comes back to it when `torch.save`'s file is loaded."""
    return getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})


def inside_compiled(model: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if `model` is its wrapper."""
    return dict(model.named_children()).get("_orig_mod")


def litert_operators(interpreter: Any) -> list[dict[str, Any]] | None:
    """LiteRT has no public way to list them. Without this one, they are unknown."""
    if hasattr(interpreter, "_get_ops_details"):
        return list(interpreter._get_ops_details())
    warnings.warn(
        "torch_qdq does not fit this LiteRT (it has no Interpreter._get_ops_details), so "
        "outside_delegate is None. All else works.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None
