"""The model that `prepare_graph` returns, and its parts. Pickles name these modules."""

from torch_qdq.graph.model import QuantizedGraph
from torch_qdq.graph.ops import ElementwiseOp

__all__ = ["ElementwiseOp", "QuantizedGraph"]
