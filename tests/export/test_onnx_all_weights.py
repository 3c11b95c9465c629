import pytest
import torch
from torch import nn

import torch_qdq as qdq
from held_models import held
from models import Forward, quantized
from onnx_support import onnx, optimized_op_types


def largest_floats(path):
    floats = (
        each
        for each in onnx.load(path).graph.initializer
        if each.data_type == onnx.TensorProto.FLOAT
    )
    return max(torch.Size(each.dims).numel() for each in floats)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("transformer", {}),
        ("transformer", {"weights": "e4m3", "activations": "e4m3"}),
        ("lstm", {"weights": 4}),
        ("mixtral", {"activations": qdq.ActivationSpec(per_token=True), "embeddings": True}),
        (
            "mamba",
            {"weights": qdq.WeightSpec(4, block_size=16), "activations": None, "embeddings": True},
        ),
    ],
)
def test_the_file_holds_no_float_weight(kind, options, tmp_path):
    (model, batch), path = held(kind), tmp_path / "model.onnx"
    if kind == "mixtral":
        model.set_experts_implementation("batched_mm")  # The float model exports only so.
    prepared = quantized(model, batch, all_weights=True, **options)
    if options.get("weights") != "e4m3":
        qdq.refine(prepared, [batch])
    check = qdq.export_onnx(prepared, tuple(each[:1, :4] for each in batch), path)
    assert max(check.optimized.tensors.values()) < 1e-4
    # Scales and biases. Nearly every weight is larger.
    assert largest_floats(path) <= {"mixtral": 384, "lstm": 256}.get(kind, 192)


def test_a_plain_matrix_gets_the_integer_kernel(tmp_path):
    model, x = Forward(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(8, 5))), torch.randn(4, 8)
    qdq.export_onnx(quantized(model, x, all_weights=True), x, tmp_path / "model.onnx")
    assert "QGemm" in optimized_op_types(tmp_path / "model.onnx")


def test_a_weight_on_two_grids_is_refused(tmp_path):
    model = Forward(lambda m, x: x @ m.w @ m.w.T, w=nn.Parameter(torch.randn(8, 5)))
    prepared = quantized(model, x := torch.randn(64, 8), all_weights=True)
    with pytest.warns(UserWarning, match="suit no layer"):
        qdq.refine(prepared, [x], methods="gptq")
    with pytest.raises(NotImplementedError, match="'w' is multiplied along two different axes"):
        qdq.export_onnx(prepared, x, tmp_path / "model.onnx")
