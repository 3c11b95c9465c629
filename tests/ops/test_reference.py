"""The plain reference gives the runtimes' answers, so other tests may rely on it."""

import pytest

import reference
from golden_cases import CASES, decode
from support import assert_same_bits


@pytest.mark.parametrize("op", sorted({case["op"] for case in CASES} - {"make_table"}))
def test_reference_matches_golden_cases(op):
    for case in CASES:
        if case["op"] != op or "expect_error" in case:
            continue
        args, kwargs = decode(case, "args"), decode(case, "kwargs")
        assert_same_bits(
            getattr(reference, op)(*args, **kwargs), decode(case, "expect"), case["id"]
        )
        if "expect_grad" in case:
            gradients = getattr(reference, f"{op}_gradients")
            grad_input = gradients(decode(case, "grad_output"), *args, **kwargs)[0]
            assert_same_bits(grad_input, decode(case, "expect_grad"), case["id"])
