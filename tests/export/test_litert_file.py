"""What a .tflite file looks like from outside, and how its export fails."""

import contextlib
import importlib.util
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import torch_qdq as qdq
from litert_support import each_target, interpreter_for, op_names, run, schema
from models import Forward, Output, Residual, quantized_graph, with_random_statistics
from support import assert_same_bits
from torch_qdq.export.litert.check import Check
from torch_qdq.export.litert.flatbuffer import serialized
from torch_qdq.export.litert.signature import graph_of
from torch_qdq.integer.arithmetic.xnnpack import Xnnpack
from torch_qdq.targets import TARGETS


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, images, *, extras, factor=2):
        y = self.conv(images) + extras["shift"] * factor
        return {"main": Output(y, y), "given": images, "fixed": self.conv.bias * 2, "none": None}


@pytest.fixture(scope="module")
def residual():
    torch.manual_seed(0)
    x = torch.randn(8, 3, 8, 8)
    return quantized_graph(with_random_statistics(Residual()), x, target="litert"), x


def test_signature_has_the_names_of_arguments_and_outputs(tflite):
    batch = {"images": torch.randn(2, 3, 5, 5), "extras": {"shift": torch.randn(2, 4, 1, 1)}}
    quantized = quantized_graph(TwoWays(), batch, target="litert")
    qdq.export_litert(quantized, batch, str(tflite))
    runner = interpreter_for(tflite).get_signature_runner("serving_default")
    found = runner(images=batch["images"].numpy(), extras_shift=batch["extras"]["shift"].numpy())
    expected = qdq.convert(quantized)(**batch)
    assert_same_bits(
        [torch.tensor(found.pop(name)) for name in ("main_other", "main_logits", "given", "fixed")],
        [expected["main"].other, expected["main"].logits, batch["images"], expected["fixed"]],
    )
    assert found == {}


def test_batch_is_free(residual, tflite):
    quantized, x = residual
    assert "All 5 output values are equal" in str(qdq.export_litert(quantized, x[:1], tflite))
    (input,) = interpreter_for(tflite).get_input_details()
    assert (input["name"], input["dtype"]) == ("images", np.float32)
    assert [[*input[key]] for key in ("shape", "shape_signature")] == [[1, 3, 8, 8], [-1, 3, 8, 8]]
    assert_same_bits(run(tflite, "litert", x), [qdq.convert(quantized)(x)])


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x.flip(0), lambda m, x: x[::100], lambda m, x: x.sin() + x.size(0) // 8],
)
def test_batch_is_fixed_if_a_constant_depends_on_it(function, tflite):
    model, x = nn.Sequential(nn.Linear(4, 4), Forward(function)), torch.randn(5, 4)
    qdq.export_litert(quantized_graph(model, x, target="litert"), x, tflite)
    assert [*interpreter_for(tflite).get_input_details()[0]["shape_signature"]] == [5, 4]


@each_target
@pytest.mark.parametrize("activations", [4, 8, 16])
def test_integer_io(activations, target, tflite):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2))
    x = torch.randn(2, 3, 6, 6)
    quantized = quantized_graph(model, x, target=target, activations=activations)
    agreement = qdq.export_litert(quantized, x * 2, tflite, integer_io=True)
    assert agreement.equal == agreement.total == 72
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(op_names(tflite))
    interpreter, dtype = interpreter_for(tflite), torch.int16 if activations > 8 else torch.int8
    (input,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    # Narrow codes come in a whole byte, so the file has to clamp them.
    (codes,) = run(tflite, target, qdq.quantize_affine(x * 2, *input["quantization"], dtype))
    assert codes.dtype == dtype
    values = qdq.dequantize_affine(codes, *output["quantization"])
    torch.testing.assert_close(values, qdq.convert(quantized)(x * 2), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.LayerNorm(4), nn.Linear(4, 4)], "but input is unused, or is read in float"),
        ([nn.Linear(4, 4), nn.LayerNorm(4)], "but output comes of a float op"),
    ],
)
def test_integer_io_needs_grids(layers, message, tflite):
    x = torch.randn(5, 4)
    quantized = quantized_graph(nn.Sequential(*layers), x, target="litert")
    with pytest.raises(ValueError, match=f"integer_io=True .*{message}"):
        qdq.export_litert(quantized, x, tflite, integer_io=True)


@pytest.mark.parametrize("before", [[], [nn.Flatten()]])
def test_integer_io_says_that_the_input_is_smoothed(before, tflite):
    model, x = nn.Sequential(*before, nn.Linear(16, 4)), torch.randn(256, *[1] * len(before), 16)
    x[..., 3] *= 100
    model[-1].weight.data[:, 3] /= 100
    quantized = quantized_graph(model, x, target="litert")
    qdq.refine(quantized, [x], methods="smoothquant", metric="mse", progress=False)
    for each in quantized, qdq.convert(quantized):
        with pytest.raises(ValueError, match=r"SmoothQuant has given each channel .* Leave out"):
            qdq.export_litert(each, x, tflite, integer_io=True)
    assert qdq.export_litert(quantized, x, tflite).max_difference == 0


def test_weights_are_aligned_and_stored_once(tflite):
    shared, x = nn.Linear(101, 101), torch.randn(4, 101)
    quantized = quantized_graph(nn.Sequential(shared, nn.ReLU(), shared), x, target="litert")
    qdq.export_litert(quantized, x, tflite)
    file = np.fromfile(tflite, np.uint8)
    model = schema.Model.GetRootAs(file)
    buffers = [model.Buffers(index).DataAsNumpy() for index in range(1, model.BuffersLength())]
    assert {(each.ctypes.data - file.ctypes.data) % 16 for each in buffers} == {0}
    assert [len(each) for each in buffers].count(101**2) == 1


def test_wide_weights_from_a_state_dict_are_not_packed(tflite):
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    narrow, wide = (
        qdq.convert(quantized_graph(model, x, target="litert", weights=bits)) for bits in (4, 8)
    )
    narrow.load_state_dict(wide.state_dict())
    qdq.export_litert(narrow, x, tflite, verify=False)
    assert_same_bits(run(tflite, "litert", x), [wide(x)])


def test_a_mismatch_names_the_first_tensor(residual, tflite, monkeypatch):
    add = Xnnpack.add
    monkeypatch.setattr(Xnnpack, "add", lambda *args: add(*args).clamp(max=100) + 3)
    tflite.write_text("before")
    with pytest.raises(RuntimeError, match=r"first differs .* at 'add': Mismatch in"):
        qdq.export_litert(*residual, tflite)
    assert tflite.read_text() == "before"
    assert list(tflite.parent.iterdir()) == [tflite]


def test_the_callers_settings_play_no_part(residual, tflite):
    quantized, x = residual
    qdq.export_litert(quantized, x, tflite)
    expected = tflite.read_bytes()
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        qdq.export_litert(quantized.train(), x.to(memory_format=torch.channels_last), tflite)
    assert tflite.read_bytes() == expected
    assert quantized.training


def test_bad_arguments(residual, tflite, monkeypatch):
    quantized, x = residual
    for_onnx = quantized_graph(nn.Linear(8, 2), x)
    hooked = qdq.convert(quantized)
    hooked.register_forward_hook(lambda module, args, output: -output)
    monkeypatch.setitem(TARGETS, "npu", replace(TARGETS["litert"], asymmetric_weights=True))
    spec = qdq.WeightSpec(symmetric=False)
    asymmetric = quantized_graph(nn.Linear(8, 2), x, target="npu", weights=spec)
    for error, message, arguments in [
        (ValueError, "model has asymmetric weights", {"model": asymmetric}),
        (ValueError, "model has forward hooks", {"model": hooked}),
        (TypeError, "model must be an nn.Module", {"model": None}),
        (TypeError, "model must be the result of prepare_graph", {"model": Residual()}),
        (ValueError, "model must be prepared with target='litert'", {"model": for_onnx}),
        (TypeError, "example_args must be a tensor", {"example_args": x.numpy()}),
        (TypeError, "cannot take example_args", {"example_args": (x, x)}),
        (ValueError, "images must have the shape", {"example_args": x[0]}),
        (TypeError, "images is torch.float64", {"example_args": x.double()}),
        (ValueError, "images is empty", {"example_args": x[:0]}),
        (ValueError, "images is not finite", {"example_args": x / 0}),
        (ValueError, "path must name a file", {"path": tflite.parent}),
        (TypeError, "verify must be", {"verify": 1}),
        (TypeError, "integer_io must be", {"integer_io": "yes"}),
    ]:
        with pytest.raises(error, match=message):
            qdq.export_litert(**{"model": quantized, "example_args": x, "path": tflite} | arguments)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="needs the litert extra"):
        qdq.export_litert(quantized, x, tflite)
    assert list(tflite.parent.iterdir()) == []


@pytest.mark.parametrize(("gain", "is_right"), [(1 + 1e-6, True), (1.1, False)])
def test_a_file_may_differ_from_its_twin_only_as_ties_do(gain, is_right):
    """The delegate may fuse their float ops differently, which a gain stands for here."""
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 8))
    nn.init.uniform_(model[0].weight, 1, 2)
    x = torch.randn(4000, 64)
    integer = qdq.convert(quantized_graph(model, x, target="litert"))
    graph = graph_of(integer, [x], integer_io=False)
    (weight,) = (v for v in graph.values() if v.shape == (1, 64) and v.data.min() >= 1)
    weight.data = weight.data * gain
    with contextlib.nullcontext() if is_right else pytest.raises(RuntimeError, match="'output'"):
        agreement = Check(integer, ((x,), {})).verify(graph, serialized(graph))
        assert agreement.equal < agreement.total
