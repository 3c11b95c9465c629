"""Quantizes the weights that a module puts into products by itself, and not by calling a layer."""

from torch_qdq.readers.modules import QuantizedWeight, WeightReader
from torch_qdq.readers.reads import Read, listening

__all__ = ["QuantizedWeight", "Read", "WeightReader", "listening"]
