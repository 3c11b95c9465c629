"""The caller's settings do not change the workflow, and the workflow does not change them."""

import contextlib
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from models import (
    Residual,
    assert_state_is,
    calibrate,
    perceptron,
    quantized,
    report,
    state_of,
    with_random_statistics,
)
from support import assert_same_bits
from torch_qdq.nn import FakeQuantize, QuantizeAndDequantize


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "device": lambda: torch.device("meta"),
    "dtype": lambda: default_dtype(torch.float64),
    "inference": torch.inference_mode,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_workflow_gives_the_same_model_and_report(setting, method):
    x = torch.randn(4, 3, 6, 6)
    model = nn.Sequential(nn.Tanh(), with_random_statistics(Residual()))
    lone = QuantizeAndDequantize()

    def work():
        folded = qdq.fold_batch_norm(model, x).append(lone)
        prepared = qdq.prepare(folded, learn_ranges=True, outputs=True, tables=True)
        calibrate(prepared, x, method=method)
        return prepared, report(prepared, x).rows()

    expected, expected_rows = work()
    with SETTINGS[setting]():
        found, rows = work()
    assert_state_is(found, state_of(expected))
    assert rows == expected_rows
    found(x).sum().backward()
    assert found[1].stem.bias.grad.any()


@pytest.mark.long
@pytest.mark.parametrize("setting", [*SETTINGS, "autocast"])
def test_export_writes_the_same_file(setting, tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    x = torch.randn(4, 8)
    model = quantized(perceptron(nn.Tanh), x, tables=True, outputs=True, activations=12)
    qdq.export_onnx(model, x, tmp_path / "plain.onnx")
    with SETTINGS.get(setting, lambda: torch.autocast("cpu"))():
        qdq.export_onnx(model, x, tmp_path / "other.onnx")
    assert (tmp_path / "other.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()


@pytest.mark.usefixtures("fresh_compiler")
def test_calls_that_overlap_leave_the_compiler_on():
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def run(began, go_on):
        def batches():
            began.set()
            assert go_on.wait(60)
            yield torch.ones(1)

        qdq.calibrate(FakeQuantize(), batches(), progress=False)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, first_began, second_began)
        assert first_began.wait(60)
        second = pool.submit(run, second_began, first_ended)
        first.result()
        first_ended.set()
        second.result()
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(1)
    )
    torch.compiler.set_stance("default")
    assert len(graphs) == 1


@pytest.mark.long
def test_export_leaves_other_threads_their_results():
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    x, results = torch.randn(4, 8), []
    model = quantized(perceptron(), x)

    class Meanwhile(nn.Module):
        def forward(self, input):
            with ThreadPoolExecutor(1) as pool:
                results.append(
                    pool.submit(lambda: (qdq.quantize_affine(x, 0.1), model(x))).result()
                )
            return input + 1

    torch.onnx.export(Meanwhile().eval(), (x.clone(),), verbose=False)
    assert_same_bits(results[0], (qdq.quantize_affine(x, 0.1), model(x)))


def test_users_own_reshard_is_not_called():
    model = qdq.prepare(perceptron())
    model.reshard = lambda: pytest.fail("reshard was called")
    assert calibrate(model, torch.randn(4, 8))[0].input_quantizer.is_ready


class Terminal(io.StringIO):
    def isatty(self):
        return True


Notebook = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})


@pytest.mark.parametrize(
    ("stream", "options", "is_drawn"),
    [
        (io.StringIO, {}, False),
        (Terminal, {}, True),
        (Notebook, {}, True),
        (io.StringIO, {"progress": True}, True),
        (Terminal, {"progress": False}, False),
    ],
)
@pytest.mark.parametrize("function", [qdq.calibrate, qdq.report])
def test_progress_is_drawn_only_where_it_is_seen(function, stream, options, is_drawn, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    function(FakeQuantize().set_range(0, 1), [torch.ones(2)], **options)
    assert bool(sys.stderr.getvalue()) == is_drawn


def precisions():
    b = torch.backends
    ops = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn
    return [each.fp32_precision for each in ops]


@pytest.mark.parametrize(
    ("setting", "reset"),
    [
        (lambda: None, lambda: None),
        (
            lambda: torch.set_float32_matmul_precision("medium"),
            lambda: torch.set_float32_matmul_precision("highest"),
        ),
        (
            lambda: setattr(torch.backends, "fp32_precision", "tf32"),
            lambda: setattr(torch.backends, "fp32_precision", "none"),
        ),
    ],
    ids=["default", "older_flags", "newer_flags"],
)
def test_the_workflow_computes_in_full_precision(setting, reset):
    x, seen = torch.randn(16, 8), set()
    model = qdq.prepare(perceptron())
    model[0].register_forward_hook(
        lambda *_: seen.add((*set(precisions()), torch.backends.cudnn.allow_tf32))
    )
    setting()
    try:
        before = precisions()
        report(qdq.refine(calibrate(model, x), [x], progress=False), x)
        assert (seen, precisions()) == ({("ieee", False)}, before)
    finally:
        reset()
    assert torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
