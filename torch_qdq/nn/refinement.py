"""What `refine` has found for one place. The model's own parameters stay as they were."""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_qdq._compat import assert_on_device, is_traced, version_of
from torch_qdq._groups import group_shape
from torch_qdq.nn.nonuniform import NonUniformQuantizer
from torch_qdq.nn.quantizer import Quantizer
from torch_qdq.ops.affine.dynamic import KernelFactors

FACTORS = "input_factors", "column_factors", "row_factors", "output_factors"
ROUNDING = "bias_shift", "offsets", "gains"  # These hold for one weight on one grid.
PARTS = *FACTORS, *ROUNDING
_LARGE = "offsets", "gains"
_SAMPLED = 16
NOT_WHOLE = (
    "Only a part of what refine found has been loaded. Pass the whole state dict to "
    "load_state_dict. A loader that goes by the keys of the model, as torch.distributed.checkpoint "
    "does, needs a refined model, or dcp_to_torch_save first"
)


class Rounding(NamedTuple):
    """The parts of a `Refinement` that change how a weight is rounded."""

    offsets: Tensor | None = None
    gains: Tensor | None = None


NEAREST = Rounding()


class Refinement(nn.Module):
    """The buffers have their shapes from the start, and change nothing until `refine` sets them.

    Only `offsets` and `gains`, which are large, are None until then.

    Attributes:
        input_factors: Multiply the input's channels, before it is quantized.
        column_factors: Multiply the weight's input channels.
        row_factors: Multiply the weight's output channels, and the bias.
        output_factors: Multiply the output's channels, after it is quantized.
        bias_shift: Makes up for the mean error of the quantized weight.
        offsets: For each weight, how far to move it first. On an integer grid, in codes.
        gains: Multiply the scale that each group of the weight would have.
        mark: Which of these are in use, a checksum of the offsets, and the weight's grid. A
            loader that leaves something out thus gives an error, and not another model.
        sample: Some values of the float weight, from before any training. Zeros if unknown.
        enabled: If False, the place computes as if it had not been refined.
        input_share: One over the number of places that take its input's factors out.
        output_share: One over the number that put its output's factors in.
    """

    input_factors: Tensor
    column_factors: Tensor
    row_factors: Tensor
    output_factors: Tensor
    bias_shift: Tensor
    offsets: Tensor | None
    gains: Tensor | None
    mark: Tensor
    sample: Tensor
    input_share = output_share = 1.0
    scale_shape: tuple[int, ...] | None = None  # Unknown for a module's own weight.

    def __init__(
        self, quantizer: Quantizer, shape: torch.Size, source: Tensor, **shapes: Any
    ) -> None:
        """`source` is the parameter that the weight is made from, and `shapes` has the vectors'."""
        super().__init__()
        codes: Any = quantizer.quant_min, quantizer.quant_max
        if isinstance(quantizer, NonUniformQuantizer):
            codes = zlib.crc32(quantizer.format.encode()), 0
        self.grid = [*codes, int(quantizer.axis is not None), quantizer.block_size or 0]
        if shapes:
            self.scale_shape = group_shape(shape, **quantizer.grouping(source)) or (1,)
        self.weight_shape, self.enabled = tuple(shape), True
        for name in PARTS:
            vector = torch.empty(shapes[name], dtype=torch.float32) if name in shapes else None
            self.register_buffer(name, vector)
        self.register_buffer("mark", torch.zeros(6, dtype=torch.int64))
        self.register_buffer("sample", _sample_of(source).to(self.mark.device))
        # Whether the rest of a checkpoint may be yet to come, and whether this load has the weight.
        self.awaits_weight = self.meets_weight = False
        self.change(**dict.fromkeys(PARTS))

    def parts(self) -> tuple[str, ...]:
        """The names of those that apply. DDP and some loaders set buffers without telling us."""
        if not is_traced():
            if self._stamp != self._current_stamp():
                self._read_state()
            if self.awaits_weight:
                self.awaits_weight = False
        if self.problem:
            raise RuntimeError(self.problem)
        return self._parts if self.enabled else ()

    def rounding(self, weight: Tensor) -> Rounding:
        """On the weight's device, as those of an offloaded layer are offloaded too."""
        if self.offsets is None and self.gains is None:
            return NEAREST
        offsets, gains = self.offsets, self.gains
        if offsets is not None and offsets.device != weight.device:
            offsets = offsets.to(weight.device)
        return Rounding(offsets, gains if gains is None else gains.to(weight.device, torch.float32))

    def imbalance(self) -> float:
        """It sums to zero over a model, as each factor is taken out again somewhere."""
        return self._imbalance if self.parts() else 0.0

    def check_in_graph(self) -> None:
        """A graph holds for the parts that there were when it was traced."""
        if torch.compiler.is_dynamo_compiling() or (is_traced() and torch.compiler.is_compiling()):
            assert_on_device(self.mark[0] == _bits_of(self._parts), NOT_WHOLE)

    def applied_to(self, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Any:
        """With the factors. `is_transposed` is for a matrix that has its outputs last."""
        rows, columns = self._rows_and_columns()
        if rows is None and columns is None:
            return weight, bias
        return with_factors(weight, rows, columns, is_transposed), self.scaled_bias(bias)

    def kernel_factors(self, weight: Tensor, is_transposed: bool) -> KernelFactors | None:
        """Those that `applied_to` gives the weight. None if it has none that the kernel takes."""
        rows, columns = self._rows_and_columns()
        if (rows is None and columns is None) or not weight.is_contiguous():
            return None
        factors = (columns, rows) if is_transposed else (rows, columns)
        # A grouped convolution has other column factors in each group, and FSDP may cast buffers.
        fits = all(
            each is None or (each.shape == (size,) and each.dtype == torch.float32)
            for each, size in zip(factors, weight.shape, strict=False)
        )
        if fits and columns is not None and weight.dim() > 2:
            return rows, columns.repeat_interleave(math.prod(weight.shape[2:]))
        return factors if fits else None

    def scaled_bias(self, bias: Tensor | None) -> Tensor | None:
        if bias is None or "row_factors" not in self.parts():
            return bias
        return times(bias, self.row_factors)

    def shifted_bias(self, bias: Tensor | None) -> Tensor | None:
        if bias is None or "bias_shift" not in self.parts():
            return bias
        return (bias + self.bias_shift).to(bias.dtype)

    def _rows_and_columns(self) -> tuple[Tensor | None, Tensor | None]:
        parts = self.parts()
        rows = self.row_factors if "row_factors" in parts else None
        return rows, self.column_factors if "column_factors" in parts else None

    def change(self, **parts: Tensor | None) -> None:
        """None resets a part. No tensor is written to, so `buffers()` serve as a snapshot."""
        for name, value in parts.items():
            present = getattr(self, name)
            if name in _LARGE:
                setattr(self, name, value)
            elif present is not None and value is None:
                setattr(self, name, torch.full_like(present, name in FACTORS))
            elif value is not None:
                setattr(self, name, value.reshape(present.shape).to(torch.float32, copy=True))
        self.mark = self.mark.new_tensor(self._true_mark())
        self._read_state()

    def scale(self, **factors: Tensor) -> None:
        """On top of earlier factors. The rounding of the weight's old values no longer holds."""
        products = {k: v * getattr(self, k).flatten().to(v.device) for k, v in factors.items()}
        self.change(**products, **dict.fromkeys(ROUNDING))

    def has_moved(self, weight: Tensor) -> bool:
        """From the sample, by more than a change of dtype would explain."""
        now = _sample_of(weight).to(self.sample.device)
        return bool(now.any() and self.sample.any()) and not now.allclose(self.sample, 2**-7, 1e-7)

    def meet_weight(self, present: Tensor, incoming: Tensor | None) -> None:
        """Called before each load. Another weight that is no shard of ours is a new float model."""
        self.meets_weight = incoming is not None
        if incoming is None or self.awaits_weight or incoming.shape != present.shape:
            return
        if has_values(incoming) and not self.mark.is_meta:
            has_rounding = not set(ROUNDING).isdisjoint(self._parts)
            if has_rounding and (self.has_moved(incoming) or differs(present, incoming)):
                self.change(**dict.fromkeys(ROUNDING))
            self.sample = _sample_of(incoming).to(self.sample.device)

    def problem_with(self, stored: dict[str, Tensor]) -> str | None:
        # The mark's problem, if it has one, explains the others.
        for name, tensor in sorted(stored.items(), key=lambda each: each[0] != "mark"):
            present = getattr(self, name)
            if tensor.is_meta:
                continue
            if name == "offsets":
                # A module's own weight is quantized as a matrix, whose shape only a run shows.
                is_matrix = self.row_factors is None and tensor.dim() == 2
                is_matrix = is_matrix and tensor.numel() == math.prod(self.weight_shape)
                if tensor.dtype != torch.int8 or not (
                    is_matrix or tensor.shape == self.weight_shape
                ):
                    return f"offsets must be int8, of the shape {list(self.weight_shape)}"
            elif name == "gains":
                if tensor.shape != (self.scale_shape or tensor.shape):
                    return f"gains must be of the shape {list(self.scale_shape or ())}"
                if not (tensor.isfinite() & (tensor != 0)).all():
                    return "gains must be finite and not zero"
            elif present is None or tensor.shape != present.shape:
                expected = "absent" if present is None else f"of the shape {list(present.shape)}"
                return f"{name} must be {expected}, but has the shape {list(tensor.shape)}"
            elif name == "mark" and tensor[0] and tensor[2:].tolist() != self.grid:
                return (
                    f"mark says that the weight was refined with {_described(tensor[2:].tolist())}"
                    f", but it has {_described(self.grid)}. Prepare it with the same specs"
                )
            elif name in FACTORS and not ((tensor > 0) & (tensor < math.inf)).all():
                return f"{name} must be positive and finite"
            elif name in ROUNDING and not tensor.isfinite().all():
                return f"{name} must be finite"
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing, _, errors = args
        keys = {name: prefix + name for name in (*PARTS, "mark", "sample")}
        stored = {name: state_dict[key] for name, key in keys.items() if key in state_dict}
        if not stored:  # A float model's checkpoint has nothing for us, which is no error.
            self.awaits_weight &= not self.meets_weight
            return
        if "mark" in stored and not (stored["mark"].is_meta or stored["mark"].any()):
            for name in stored.keys() & PARTS:  # The layer may have been resized since `prepare`.
                present = getattr(self, name)
                is_vector = present is not None and name not in _LARGE
                if is_vector and (stored[name] == (name in FACTORS)).all():
                    unused = stored[name].new_full(present.shape, name in FACTORS)
                    stored[name] = state_dict[keys[name]] = unused
        if problem := self.problem_with(stored):
            errors.append(prefix + problem)
            return
        for name in _LARGE:
            if name in stored:
                setattr(self, name, torch.empty_like(stored[name], device=self.mark.device))
            elif "mark" in stored and not stored["mark"].is_meta:
                if not stored["mark"][0] & _bits_of((name,)):
                    setattr(self, name, None)
                elif getattr(self, name) is None:
                    missing.append(keys[name])
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.awaits_weight = not self.meets_weight
        self._read_state()

    def _current_stamp(self) -> Any:
        """To read a GPU's tensor would be to wait for it."""
        mark = self.mark
        return mark.tolist() if mark.is_cpu else (mark.data_ptr(), version_of(mark))

    def parts_in_use(self) -> tuple[str, ...]:
        def is_in_use(name: str, part: Tensor | None) -> bool:
            return part is not None and (name in _LARGE or bool((part != (name in FACTORS)).any()))

        return (
            () if self.mark.is_meta else tuple(n for n in PARTS if is_in_use(n, getattr(self, n)))
        )

    def _true_mark(self) -> list[int]:
        if not (parts := self.parts_in_use()):
            return [0] * len(self.mark)
        some = [] if self.offsets is None else _spaced(self.offsets, 1024).tolist()
        return [_bits_of(parts), sum(i * each for i, each in enumerate(some, 1)), *self.grid]

    def _read_state(self) -> None:
        self._stamp, self._parts = self._current_stamp(), self.parts_in_use()
        shares = [self.input_share] * 2 + [self.output_share] * 2
        self._imbalance = sum(
            share * float(getattr(self, name).cpu().double().log().flatten().cumsum(0).mean())
            for name, share in zip(FACTORS, shares, strict=True)
            if name in self._parts
        )
        self.problem = self.problem_with(dict(self.named_buffers()))
        if not (self.problem or self.mark.is_meta or self.mark.tolist() == self._true_mark()):
            self.problem = NOT_WHOLE

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follows only the device. What `to_empty` leaves, a float checkpoint would not set."""
        was_meta, device = self.mark.is_meta, fn(self.mark).device
        super()._apply(lambda t: torch.zeros_like(t, device=device) if was_meta else t.to(device))
        if was_meta:
            self.change(**dict.fromkeys(PARTS))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "gains"):  # It was pickled before there were any.
            self.register_buffer("gains", None)

    def extra_repr(self) -> str:
        return ", ".join(self._parts)


def times(tensor: Tensor, factors: Tensor) -> Tensor:
    return (tensor * factors).to(tensor.dtype)


def with_factors(
    weight: Tensor, rows: Tensor | None, columns: Tensor | None, is_transposed: bool
) -> Tensor:
    if rows is None and columns is None:
        return weight
    matrix = weight_factors(rows, columns, weight.T.shape if is_transposed else weight.shape)
    return times(weight, matrix.T if is_transposed else matrix)


def weight_factors(rows: Tensor | None, columns: Tensor | None, shape: torch.Size) -> Tensor:
    """In a shape that broadcasts to a weight of `[outputs, inputs of a group, ...]`."""
    matrix: Any = 1 if rows is None else rows[:, None]
    if columns is not None:
        by_group = columns.view(-1, shape[1])
        groups = by_group.size(0)
        matrix = matrix * (
            by_group.repeat_interleave(shape[0] // groups, 0) if groups > 1 else by_group
        )
    return matrix.view(*matrix.shape, *[1] * (len(shape) - 2))


def _bits_of(parts: tuple[str, ...]) -> int:
    return sum([1 << index for index, name in enumerate(PARTS) if name in parts])


def _described(grid: list[int]) -> str:
    groups = f"blocks of {grid[3]}" if grid[3] else "channels" if grid[2] else "one range"
    codes = f"codes {grid[0]}..{grid[1]}" if grid[1] else f"the format numbered {grid[0]}"
    return f"{codes} in {groups}"


def has_values(tensor: Tensor) -> bool:
    """Not if it is offloaded, fake or sharded."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and tensor.numel() > 0


def differs(present: Tensor, incoming: Tensor) -> bool:
    return has_values(present) and not present.equal(incoming.to(present))


def _spaced(tensor: Tensor, count: int) -> Tensor:
    places = torch.arange(count, device=tensor.device) * (tensor.numel() - 1) // (count - 1)
    return tensor.reshape(-1)[places]  # Apple's GPUs have no `take`.


def _sample_of(weight: Tensor) -> Tensor:
    if not has_values(weight):
        return torch.zeros(_SAMPLED, dtype=torch.float32, device="cpu")
    return _spaced(weight.detach(), _SAMPLED).float().nan_to_num(0, 0, 0)
