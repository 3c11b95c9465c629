"""Puts quantizers into a float model."""

from torch_qdq.preparation.batch_norm import fold_batch_norm
from torch_qdq.preparation.graph import prepare_graph
from torch_qdq.preparation.layers import prepare

__all__ = ["fold_batch_norm", "prepare", "prepare_graph"]
