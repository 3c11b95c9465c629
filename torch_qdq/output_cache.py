"""The memory that is kept for reuse after a large output on the CPU has been freed.

Fresh memory costs more than most of the kernels do, so outputs of 4 MiB or more come from a cache.
"""

from torch_qdq._checks import check_integer
from torch_qdq._extension import native

__all__ = ["empty", "limit", "set_limit", "size"]


def limit() -> int:
    """The most bytes that are kept. It starts at 256 MiB."""
    return native.cache_limit()


def set_limit(max_bytes: int) -> None:
    """Frees what is kept beyond `max_bytes`, now and from now on. 0 turns the cache off."""
    native.set_cache_limit(check_integer("max_bytes", max_bytes, 0, 2**63 - 1))


def size() -> int:
    """The bytes that are kept now. Tensors that are in use do not count."""
    return native.cache_size()


def empty() -> None:
    """Gives all that is kept back to the system."""
    native.empty_cache()
