"""Bias correction (Nagel et al., 2019): has the bias undo a quantized weight's mean error."""

import collections
from typing import Any

from torch import Tensor

from torch_qdq.algorithms.refinement.products import Call, Product
from torch_qdq.algorithms.refinement.runs import Runs


def correct_biases(runs: Runs) -> bool:
    """A layer that has no bias gets none."""
    products: dict[Any, Product] = {}
    sums: dict[Any, Any] = collections.defaultdict(int)
    counts: collections.Counter[Any] = collections.Counter()

    def see(product: Product, samples: Tensor) -> None:
        products[product.layer] = product
        sums[product.layer] += samples.sum(1)
        counts[product.layer] += samples.size(1)

    def on_call(call: Call) -> None:
        if call.product is not None and call.product.bias is not None:
            runs.sample_call([call.product.layer], see, call)

    runs.watch("Bias correction", on_call)
    for layer, product in products.items():
        quantized = product.turned(
            product.quantizer(product.turned(product.weight), product.grid())
        )
        errors = product.rows(product.weight.float() - quantized.float())
        shift = errors @ (sums[layer] / counts[layer])[..., None]
        product.quantizer.change_refinement(bias_shift=shift.flatten())
    return bool(products)
