"""SmoothQuant (Xiao et al., 2022): moves an input's outliers into the weights that read it.

The factors are powers of two, so they change no result in float, wherever they are applied.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torch_qdq.algorithms.refinement.products import Call, Product
from torch_qdq.algorithms.refinement.runs import Runs, scale_by
from torch_qdq.graph import QuantizedGraph
from torch_qdq.graph.nodes import op_of
from torch_qdq.nn import FakeQuantize, QuantizedLayer, model_tree

_STRENGTHS = 0.5, 0.4, 0.6, 0.3, 0.7, 0.8  # The paper's alpha.
# With float inputs, outliers only magnify the weights' errors, most of which GPTQ then removes.
_STRENGTH_FOR_WEIGHTS = 0.25
_MOST_BITS_FOR_WEIGHTS = 4
_MOST_EXPONENT = 8  # Of a factor, so that float16 holds the results.
_WORTHWHILE = 0.8  # Of the error that there was, as a multiplication may have to stay.


@dataclass(eq=False)
class _Input:
    """One that some layers share, with the least, greatest and mean square of each channel."""

    low: Tensor
    high: Tensor
    squares: Tensor
    count: int
    products: dict[Any, Product] = field(default_factory=dict)

    def take_in(self, other: "_Input") -> None:
        self.low, self.high = self.low.minimum(other.low), self.high.maximum(other.high)
        self.squares, self.count = self.squares + other.squares, self.count + other.count
        self.products |= other.products


def smooth(runs: Runs) -> bool:
    layers, changed = _eligible(runs), set()
    inputs = _gather(runs, layers) if layers else []
    for input in inputs:
        holders = set(map(_holder, input.products))
        readers = {layer for layer in layers if _holder(layer) in holders}
        if readers == input.products.keys() and (factors := _best_factors(input)) is not None:
            for holder, layer in {_holder(each): each for each in readers}.items():
                name = "input_factors" if layer.input_quantizer else "float_input_factors"
                scale_by(holder, **{name: factors.reciprocal()})
            for product in input.products.values():
                scale_by(product.quantizer, weight_factors=product.turned(factors[None]))
            changed |= holders
    runs.recalibrate(changed)
    return bool(inputs)


def _holder(layer: Any) -> FakeQuantize:
    """The quantizer that keeps the factors of the layer's input."""
    return layer.input_quantizer or layer.weight_quantizer


def _eligible(runs: Runs) -> set[Any]:
    """The layers whose input is quantized from floats, for nothing but quantized linear layers."""
    refused: set[Any] = {None}
    for layer in model_tree.quantized_layers(runs.model).values():
        quantizers = model_tree.quantizers_of(layer).items()
        refused.update(
            each for role, each in quantizers if role != "input" or layer not in runs.layers
        )
    for model in model_tree.modules_of(runs.model, QuantizedGraph).values():
        for trace in model.eval_trace, model.train_trace:
            for node in trace.program.graph().find_nodes(op="call_module"):
                if any(op_of(user) not in ("aten.linear", "aten.sym_size") for user in node.users):
                    refused.add(model.get_submodule(node.target))
    return {
        layer
        for layer in runs.layers
        if (layer.input_quantizer not in refused and layer.input_quantizer.enabled)
        or (
            isinstance(layer, QuantizedLayer)
            and layer.input_quantizer is None
            and _holder(layer).num_bits <= _MOST_BITS_FOR_WEIGHTS
        )
    }


def _gather(runs: Runs, layers: set[Any]) -> list[_Input]:
    """Layers that read one tensor, or share a quantizer, get the same factors."""
    inputs: dict[FakeQuantize, _Input] = {}
    first_reader = WeakTensorKeyDictionary()

    def merge(quantizer: FakeQuantize, other: _Input) -> None:
        ours = inputs.setdefault(quantizer, other)
        if ours is not other:
            ours.take_in(other)
            inputs.update({key: ours for key, each in inputs.items() if each is other})

    def see(product: Product, samples: Tensor) -> None:
        x = samples[0]
        found = _Input(x.amin(0), x.amax(0), x.square().sum(0), len(x), {product.layer: product})
        merge(_holder(product.layer), found)

    def on_call(call: Call) -> None:
        if call.product is not None and call.product.is_linear and call.product.layer in layers:
            runs.sample_call(layers, see, call)
            quantizer = _holder(call.product.layer)
            if quantizer in inputs:
                merge(first_reader.setdefault(call.input, quantizer), inputs[quantizer])

    runs.watch("SmoothQuant", on_call)
    return list(dict.fromkeys(inputs.values()))


def _best_factors(input: _Input) -> Tensor | None:
    """Those of the strength with the least expected error. The weights are multiplied by them."""
    if all(layer.input_quantizer is None for layer in input.products):
        factors = _powers_of_two(_STRENGTH_FOR_WEIGHTS * input.squares.sqrt().log2())
        return factors if factors.max() > 1 else None
    reach = input.high.maximum(-input.low)
    columns = torch.stack([each.weight.abs().amax(0) for each in input.products.values()])
    columns = columns.amax(0).float()
    best, least = None, _WORTHWHILE * _expected_error(input, torch.ones_like(reach))
    for strength in _STRENGTHS:
        factors = _powers_of_two(strength * reach.log2() - (1 - strength) * columns.log2())
        if (error := _expected_error(input, factors)) < least:
            best, least = factors, error
    return best


def _powers_of_two(exponents: Tensor) -> Tensor:
    """With a median of 1, which an unused channel gets too."""
    exponents = exponents.where(exponents.isfinite(), torch.nan)
    exponents = (exponents - exponents.nanmedian()).nan_to_num(0)
    return exponents.round().clamp(-_MOST_EXPONENT, _MOST_EXPONENT).exp2()


def _expected_error(input: _Input, factors: Tensor) -> float:
    """Of the outputs, if rounding is noise whose size is one step."""
    width = (input.high / factors).max().clamp(min=0) - (input.low / factors).min().clamp(max=0)
    power, error = (input.squares / factors**2).sum() / input.count, 0.0
    for layer, product in input.products.items():
        weight, inputs = product.weight.float() * factors, layer.input_quantizer
        steps = weight.abs().amax(1) / product.quantizer.quant_max
        steps = steps.max().expand_as(steps) if product.quantizer.axis is None else steps
        step = 0 if inputs is None else width / (inputs.quant_max - inputs.quant_min)
        error += float((step * weight.norm()) ** 2 + power * steps.square().sum())
    return error
