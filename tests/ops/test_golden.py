"""Our answers against those of TensorFlow, LiteRT, ONNX Runtime, TOSA, torch and torchao."""

import pytest
import torch

import torch_qdq as qdq
from golden_cases import CASES, decode
from support import MEMORY_LAYOUTS, assert_same_bits, map_tensors, thread_counts, to_device


def cases(keep):
    return pytest.mark.parametrize("case", [*filter(keep, CASES)], ids=lambda case: case["id"])


def check(case, args, context):
    op, kwargs = getattr(qdq, case["op"]), decode(case, "kwargs")
    if "expect_error" in case:
        with pytest.raises(RuntimeError, match=case["expect_error"]):
            op(*args, **kwargs)
        return
    if "expect_grad" in case:
        args[0].requires_grad_()
    output = op(*args, **kwargs)
    assert_same_bits(output, decode(case, "expect"), context)
    if "expect_grad" in case:
        grad = torch.autograd.grad(output, args[0], decode(case, "grad_output").to(output.device))
        assert_same_bits(grad, decode(case, "expect_grad"), context)


def test_all_cases_are_present():
    assert len({case["id"] for case in CASES}) == 977


@cases(lambda case: case["op"] != "make_table")
def test_op(case, device):
    for threads in thread_counts(device)[:2]:
        torch.set_num_threads(threads)
        for name, lay_out in MEMORY_LAYOUTS.items():
            args = map_tensors(lay_out, to_device(decode(case, "args"), device))
            check(case, args, f"{name}, {threads} threads")


@cases(lambda case: case["op"] == "make_table")
def test_make_table(case):
    table = qdq.make_table(*decode(case, "args"), **case["kwargs"])
    (expected,) = decode(case, "expect")
    torch.testing.assert_close(table, expected, rtol=0, atol=case["max_step"])
