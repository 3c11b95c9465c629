"""The one kind of quantized place: a layer, an op of a graph, a module's own weight or a table."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_qdq._compat import is_traced
from torch_qdq.nn import migration, parameters
from torch_qdq.nn.parameters import IntegerParameters
from torch_qdq.nn.quantizer import Quantizer
from torch_qdq.nn.refinement import NEAREST, Refinement, Rounding, times
from torch_qdq.nn.settings import Settings
from torch_qdq.nn.small_floats import AnyFakeQuantize
from torch_qdq.nn.uses import announce, has_listeners

Parameters = tuple[Tensor, Tensor | None]  # A weight and its bias.


class Place(nn.Module):
    """Has the quantizers of what one computation reads and writes, each of which may be None.

    It is given its float weight on each use, as that may be computed, sharded or offloaded.

    Attributes:
        alias: What users call it within its parent, if not by its own name. "" is the parent's.
        activation_axis: That of the channels of its input and its output, if a weight tells.
        is_transposed: Whether its weight is a matrix that has the outputs last.
        is_whole_layer: Whether it is all that touches its input and output, and so can scale them.
        takes_factors: Whether its product is known to be a plain linear or convolution.
        reads_fixed_codes: Whether its input arrives as codes, which no factors can come before.
        read_along: The axes of the weight that a reader's products have summed over so far.
        prepared_with: Its settings. None if it was placed by hand.
        refinement: What `refine` has found, for a quantized weight.
    """

    input_quantizer: AnyFakeQuantize | None
    weight_quantizer: AnyFakeQuantize | None
    output_quantizer: AnyFakeQuantize | None
    refinement: Refinement | None
    roles: tuple[str, ...] = "input", "weight", "output"
    alias: str | None = None
    activation_axis: int | None = None
    is_transposed = is_whole_layer = takes_factors = reads_fixed_codes = False
    read_along: tuple[tuple[int, ...], ...] = ()
    prepared_with: Settings | None = None

    def __init__(self, alias: str | None = None) -> None:
        super().__init__()
        self.alias = alias
        self.input_quantizer = self.weight_quantizer = self.output_quantizer = None
        self.refinement = None

    def add_quantizer(self, role: str, quantizer: Any, *, is_owner: bool = True) -> None:
        """One that places share is a child of only one, so that a state dict has it once."""
        if role not in self.roles:
            self.roles = (*self.roles[:-2], role, *self.roles[-2:])
        if is_owner:
            setattr(self, f"{role}_quantizer", quantizer and quantizer.train(self.training))
        else:
            vars(self)[f"{role}_quantizer"] = quantizer

    def quantizers(self) -> dict[str, Quantizer]:
        """By tensor: "input", "input2" and so on, "weight" and "output"."""
        found = {role: getattr(self, f"{role}_quantizer") for role in self.roles}
        return {role: each for role, each in found.items() if isinstance(each, Quantizer)}

    def refined_parts(self) -> tuple[str, ...]:
        """The names of what `refine` has found for it."""
        return () if self.refinement is None else self.refinement.parts()

    @property
    def input_factors(self) -> Tensor | None:
        """They multiply the input before it is quantized. None for a place that can have none."""
        return None if self.refinement is None else self.refinement.input_factors

    @property
    def output_factors(self) -> Tensor | None:
        """They multiply the output after it is quantized."""
        return None if self.refinement is None else self.refinement.output_factors

    def simulated_input(self, input: Tensor) -> Tensor:
        refinement, quantizer = self.refinement, self.input_quantizer
        if refinement is not None and "input_factors" in refinement.parts():
            input = times(input, refinement.input_factors)
        return input if quantizer is None else quantizer(input)

    def simulated_output(self, output: Tensor) -> Tensor:
        refinement, quantizer = self.refinement, self.output_quantizer
        output = output if quantizer is None else quantizer(output)
        if refinement is not None and "output_factors" in refinement.parts():
            return times(output, refinement.output_factors)
        return output

    def forward(self, *floats: Any) -> Any:
        """A graph calls it for `simulated`."""
        return self.simulated(*floats)

    def simulated(self, weight: Tensor, bias: Tensor | None) -> Parameters:
        """The weight and the bias, on their grids."""
        refinement, quantizers = self.refinement, (self.weight_quantizer, self.input_quantizer)
        rounding = NEAREST
        if refinement is not None and refinement.parts():
            # A listener is shown the weight times its factors, which the kernel never holds whole.
            if (
                not (is_traced() or has_listeners())
                and (factors := refinement.kernel_factors(weight, self.is_transposed))
                and parameters.fits_one_pass(
                    weight, quantizers[0], rounding := refinement.rounding(weight)
                )
            ):
                bias = refinement.shifted_bias(refinement.scaled_bias(bias))
                return parameters.in_one_pass(weight, bias, *quantizers, rounding, factors)
            weight, bias, rounding = self.refined(weight, bias)
        if refinement is not None:
            refinement.check_in_graph()
        result = parameters.simulated(weight, bias, *quantizers, rounding)
        announce(self, weight, bias, result[0])
        return result

    @torch.no_grad()
    def integers(self, weight: Tensor, bias: Tensor | None) -> IntegerParameters:
        """The codes and grids behind `simulated`. None for a tensor that stays in float."""
        weight, bias, rounding = self.refined(weight, bias)
        quantizers = self.weight_quantizer, self.input_quantizer
        return parameters.integers(weight, bias, *quantizers, rounding)

    def refined(
        self, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Rounding]:
        """The floats that are quantized, and how."""
        refinement, quantizer = self.refinement, self.weight_quantizer
        if refinement is None or not refinement.parts():
            return weight, bias, NEAREST
        weight, bias = refinement.applied_to(weight, bias, self.is_transposed)
        if quantizer is None or not quantizer.enabled:
            return weight, bias, NEAREST
        return weight, refinement.shifted_bias(bias), refinement.rounding(weight)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if problem := migration.load_old_refinement(self, state_dict, prefix):
            args[-1].append(prefix + problem)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "refinement"):
            migration.update_place(self)
