"""`prepare_graph`: traces a model, matches its ops with a target's kernels, and adds quantizers."""

from torch_qdq.preparation.graph.steps import prepare_graph

__all__ = ["prepare_graph"]
