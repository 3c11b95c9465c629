"""What an export does to the file that is there already."""

import os
import stat

import pytest
import torch

import torch_qdq as qdq
from models import perceptron, quantized_graph
from torch_qdq.export.files import replacing

each_export = pytest.mark.parametrize(
    ("export", "package"), [(qdq.export_onnx, "onnxscript"), (qdq.export_litert, "ai_edge_litert")]
)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_with_weights(path):
    with replacing(path) as file:
        file.write_text("new")
        file.with_suffix(".onnx.data").write_text("new")


@pytest.mark.long
@each_export
def test_a_file_keeps_its_mode(export, package, path):
    pytest.importorskip(package)
    x = torch.randn(4, 8)
    path.touch(0o600)
    export(quantized_graph(perceptron(), x, target="litert"), x, path, verify=False)
    assert path.stat().st_size
    assert mode_of(path) == 0o600


def test_weights_keep_their_mode_or_take_that_of_the_model(path):
    weights = path.with_suffix(".onnx.data")
    path.touch(0o600)
    write_with_weights(path)
    assert (mode_of(path), mode_of(weights)) == (0o600, 0o600)
    weights.chmod(0o440)
    write_with_weights(path)
    assert (mode_of(path), mode_of(weights)) == (0o600, 0o440)


@each_export
def test_a_pipe_is_refused_before_the_model_is_read(export, package, path):
    os.mkfifo(path)
    path.with_name("link").symlink_to(path)
    for each in path, path.with_name("link"):
        with pytest.raises(ValueError, match="path must name a regular file"):
            export(None, None, each)
    assert path.is_fifo()


def test_a_pipe_in_place_of_the_weights_leaves_both(path):
    path.write_text("old")
    os.mkfifo(weights := path.with_suffix(".onnx.data"))
    with pytest.raises(ValueError, match=r"would replace .*model\.onnx\.data"):
        write_with_weights(path)
    assert weights.is_fifo()
    assert path.read_text() == "old"
