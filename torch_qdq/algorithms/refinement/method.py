"""What a method of `refine` is: it names some places, asks for statistics, and proposes changes."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor

from torch_qdq.integrations import adapters, offloading
from torch_qdq.nn import QuantizedLayer, model_tree
from torch_qdq.nn.host import PlacedWeight
from torch_qdq.nn.small_floats import AnyFakeQuantize
from torch_qdq.readers.parts import as_rows
from torch_qdq.run.products import Geometry, Product
from torch_qdq.run.runner import Batch, Runner

Change = Callable[[], Any]
MOST_COARSE_BITS = 6  # With more, a search for scales or for a damping gains too little.


class Statistic:
    """Of one place. It is made for the first of its products, and then given each."""

    def __init__(self, geometry: Geometry, like: Tensor) -> None:
        raise NotImplementedError

    @staticmethod
    def size(geometry: Geometry) -> int:
        """How many values it holds. Those of size 0 reach a method all together."""
        return 0

    def add(self, product: Product) -> None:
        raise NotImplementedError


class Method:
    """`places` starts as all that can be refined, and a method keeps those that it may suit.

    It is asked for changes twice: from the batches that it is fitted on, to be judged on the
    others, and then from all batches. It changes nothing by itself.
    """

    title: ClassVar[str]
    statistic: ClassVar[type[Statistic]]

    def __init__(self, runner: Runner, example: Batch) -> None:
        self.runner, self.example = runner, example
        self.places: list[Any] = refinable_places(runner)
        self.suits_a_layer = False
        self._placed = model_tree.placed_weights(runner.model)
        self._merges = adapters.merges_of(runner.model)

    def changes(self, statistics: dict[Any, Any]) -> Iterator[Change]:
        raise NotImplementedError

    def proposals(self, statistics: dict[Any, Any]) -> Iterator[tuple[int, Change]]:
        """Each change with the number of its variant. Variant 0 is kept unless another beats it."""
        return ((0, each) for each in self.changes(statistics))

    def kept(self, place: Any, tensor: Tensor) -> Tensor:
        """For a part that grows with the weight, and so is offloaded if that is."""
        is_offloaded = offloading.is_offloaded(self._placed[place].host)
        return offloading.on_disk(tensor) if is_offloaded else tensor

    def floats(self, place: Any, geometry: Geometry | None = None) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias that the place is given. Nobody keeps them, to save memory."""
        placed = self._placed[place]
        with offloading.loaded(placed.host):
            weight, bias = placed.floats()
            if place in self._merges:
                weight, bias = self._merges[place](weight, bias)
        return (as_rows(weight, geometry.axes) if geometry and geometry.axes else weight), bias

    def matrices(self, place: Any, geometry: Geometry) -> Tensor:
        """Of the weight with its factors, in float32."""
        return geometry.as_matrices(place.refined(*self.floats(place, geometry))[0]).float()


def folds_factors(place: Any) -> bool:
    """Whether its target has no place for a factor on a layer's input."""
    settings = place.prepared_with
    return bool(settings and settings.target_name) and settings.target.factors != "multiplied"


def _heads_to_keep_tied(runner: Runner) -> set[Any]:
    """Refining would gain little for these, and make a second copy of an embedding's codes."""

    def codes_of(placed: PlacedWeight) -> Any:
        quantizer = placed.place.weight_quantizer
        # A GGUF file would grow by that copy, whatever the width.
        is_fine = quantizer is not None and (quantizer.num_bits >= 8 or folds_factors(placed.place))
        return is_fine and placed.sources and (id(placed.tensors[0]), repr(quantizer))

    layers: Any = model_tree.modules_of(runner.model, QuantizedLayer).values()
    codes = {layer: codes_of(layer.placed_weights()[0]) for layer in layers}
    looked_up = [codes[layer] for layer in layers if layer.layer_type.is_embedding]
    return {
        layer
        for layer in layers
        if not layer.layer_type.is_embedding and codes[layer] and codes[layer] in looked_up
        if layer.input_quantizer is None or layer.input_quantizer.block_size is not None
    }


def refinable_places(runner: Runner) -> list[Any]:
    tied = _heads_to_keep_tied(runner)
    return [
        place
        for place in runner.places.values()
        if place.refinement is not None
        and place not in tied
        and place.weight_quantizer in runner.as_given
        and all(isinstance(each, AnyFakeQuantize) for each in place.quantizers().values())
    ]
