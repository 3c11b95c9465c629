"""The public functions, a file for each family of ops. Importing this registers the ops."""

from torch_qdq.ops import autograd, batching, deferred, fakes

__all__ = ["autograd", "batching", "deferred", "fakes"]
