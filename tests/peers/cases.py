"""Seeded random cases for the live tests, and what they leave out."""

import os

import numpy as np
import pytest
import torch

from support import assert_same_bits

# Where a peer is wrong or disagrees with itself. docs/numerics.md has what we do there.
LEFT_OUT = {
    "nan_to_integer": "each peer gives NaN another code",
    "observed_non_finite": "in TensorFlow, NaN or inf can ruin the group's observed range",
    "unsigned_nothing_positive": "TensorFlow gives inf, NaN or 3e35 for such an observed group",
    "signed_one_bit": "TensorFlow gives inf and NaN for the narrow grid",
    "top_of_int32": "TensorFlow wraps the top code, and negates the top 64 when dequantizing",
    "per_axis_min_first": "TensorFlow has none",
    "huge_to_integer": "LiteRT's own kernels turn +inf and 1e12 into -128",
    "int32_difference_overflows": "ONNX Runtime wraps",
    "int16_zero_point": "LiteRT refuses it, or ignores it in a table",
    "last_bit_of_fn": "LiteRT's float32 functions can move an entry that is at a tie by 1",
    "optimized_dequantize": "LiteRT's, in NumericVerify, rounds twice with a zero point",
    "one_block_of_a_vector": "ONNX Runtime refuses it",
    "negative_zero_among_zeros": "TensorFlow's signs in such an observed group depend on order",
    "verify_small_tolerance": "LiteRT checks nothing under 0.1",
}

FIRST_SEED = int(os.environ.get("TORCH_QDQ_SEED", "0"))
each_seed = pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 100, 25))


def leaving_out(*names):
    """Says which entries of LEFT_OUT a test avoids."""
    assert set(names) <= set(LEFT_OUT)
    return lambda test: test


class Draw:
    def __init__(self, seed):
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.shape = tuple(self.random.integers(1, 20, self.random.integers(1, 4)).tolist())
        self.size = np.float32(10 ** self.random.uniform(-3, 3))

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def axis(self):
        return self.one_of(None, int(self.random.integers(len(self.shape))))

    def group_shape(self, axis):
        return () if axis is None else (self.shape[axis],)

    def positive(self, shape=()):
        """Half of them are powers of two, which make exact ties."""
        values = self.random.uniform(0.1, 2, shape) * self.size
        return np.array(self.one_of(values, 2 ** np.log2(values).round()), np.float32)

    def floats(self, step=None, specials=()):
        """Many are on or next to a tie of `step`."""
        values = self.random.normal(0, self.size, self.shape).astype(np.float32)
        if step is not None:
            ties = ((self.random.integers(-140, 140, self.shape) + 0.5) * step).astype(np.float32)
            nudged = np.nextafter(ties, ties * self.random.integers(0, 3, self.shape), dtype="f")
            values = np.where(self.random.random(self.shape) < 0.6, nudged, values)
        special = self.random.choice(np.float32([0, -0.0, *specials]), self.shape)
        return np.where(self.random.random(self.shape) < 0.05, special, values)

    def codes(self, dtype, shape=None):
        limits, shape = np.iinfo(dtype), self.shape if shape is None else shape
        return self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def check(self, ours, theirs):
        theirs = theirs if isinstance(theirs, list) else [theirs]
        assert_same_bits(
            ours, [torch.tensor(np.asarray(each)) for each in theirs], f"seed {self.seed}"
        )


def draws(seed):
    return map(Draw, range(seed, seed + 25))


def torch_dtype(name):
    return getattr(torch, np.dtype(name).name)
