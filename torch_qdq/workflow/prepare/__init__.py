"""Puts quantizers into a float model."""

from torch_qdq.workflow.prepare.batch_norm import fold_batch_norm
from torch_qdq.workflow.prepare.graph import prepare_graph
from torch_qdq.workflow.prepare.layers import prepare
from torch_qdq.workflow.prepare.settings import ActivationSpec, WeightSpec

__all__ = ["ActivationSpec", "WeightSpec", "fold_batch_norm", "prepare", "prepare_graph"]
