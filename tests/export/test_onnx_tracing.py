"""What torch's exporter sees of a model, and what it may print."""

import logging
import warnings
from unittest import mock

import pytest
import torch

import torch_qdq as qdq
from models import perceptron, quantized, quantized_graph
from onnx_support import run
from support import assert_same_bits, run_python
from torch_qdq._compat import quiet_onnx_exporter
from torch_qdq.export.onnx import placeholders

pytestmark = pytest.mark.long

SCRIPT = """
import sys, torch, torch_qdq as qdq
sys.modules["torchvision"] = None
x = torch.randn(4, 8)
model = qdq.calibrate(qdq.prepare(torch.nn.Linear(8, 2)), [x], progress=False)
qdq.export_onnx(model, x, sys.argv[1])
"""


def traced_nodes(model, x, path):
    counts, export = [], torch.onnx.export

    def counting(*args, **kwargs):
        program = export(*args, **kwargs)
        counts.append(len(program.exported_program.graph.nodes))
        return program

    with mock.patch.object(torch.onnx, "export", counting):
        qdq.export_onnx(model, x, path, tolerance=1e-5)
    return sum(counts)


@pytest.mark.parametrize(
    ("prepared", "options"),
    [
        (quantized_graph, {"target": "litert"}),
        (quantized, {"target": "litert-reference"}),
        (quantized, {"activations": 16}),
        (quantized, {"target": "litert", "activations": qdq.ActivationSpec(dynamic=True)}),
        (quantized, {"target": "litert", "activations": qdq.ActivationSpec(per_token=True)}),
    ],
)
@pytest.mark.slow
def test_a_quantizer_is_one_node_however_it_rounds(prepared, options, path):
    x = torch.randn(3, 4, 8)
    model, usual = (prepared(perceptron(), x, **each) for each in (options, {}))
    one_more_quantizer = 7  # LiteRT's last layer has one for its output.
    assert traced_nodes(model, x, path.with_name("new")) <= one_more_quantizer + traced_nodes(
        usual, x, path
    )
    with mock.patch.object(placeholders, "_has_placeholder", return_value=False):
        qdq.export_onnx(model, x, path, verify=False)
    x = x * 3
    x[0, 0, 0], x[1, 1, 1] = torch.inf, -0.0
    for optimized in False, True:
        files = path.with_name("new"), path
        assert_same_bits(*(run(each, x, optimized=optimized) for each in files))


@pytest.mark.slow
def test_a_script_prints_nothing(path):
    result = run_python("-c", SCRIPT, str(path))
    assert (result.stdout, result.stderr) == ("", "")
    assert path.exists()


def test_only_the_noise_is_silenced_and_only_meanwhile():
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    filters, other = list(warnings.filters), logging.makeLogRecord({"msg": "Of use"})
    with warnings.catch_warnings(record=True) as shown, quiet_onnx_exporter():
        for message in "`isinstance(treespec, LeafSpec)` is deprecated, use", "Of use":
            warnings.warn(message, FutureWarning, stacklevel=1)
    assert [str(each.message) for each in shown] == ["Of use"]
    with quiet_onnx_exporter():
        assert logger.filter(other)
    assert (warnings.filters, logger.filters) == (filters, [])
