"""A model for either CPU, on this one. test_arm.py holds the bits against the Arm runtimes."""

import pytest
import torch
import torch.nn.functional as F

import torch_qdq as qdq
from models import Forward, quantized_graph
from support import assert_same_bits
from tie_cases import tie_case
from torch_qdq.integer.arithmetic import CPUS, this_cpu

pytest.importorskip("ai_edge_litert", reason="needs the litert extra")


def on_each_cpu(name):
    quantized, inputs = tie_case(name, 3, target="litert")
    x86, arm = (qdq.convert(quantized, cpu=cpu) for cpu in CPUS)
    assert not all(map(torch.equal, x86(*inputs), arm(*inputs)))
    return quantized, inputs, (x86, arm)


@pytest.mark.parametrize("name", ["constants", "silu"])
def test_a_model_for_either_exports_the_same_file(name, tflite):
    quantized, inputs, models = on_each_cpu(name)
    qdq.export_litert(quantized, inputs, tflite)
    file = tflite.read_bytes()
    for cpu, model in zip(CPUS, models, strict=True):
        before, agreement = model(*inputs), qdq.export_litert(model, inputs, tflite)
        assert (agreement.equal, agreement.outside_delegate) == (agreement.total, ())
        assert tflite.read_bytes() == file
        assert model.cpu_name == cpu
        assert_same_bits(model(*inputs), before)


def test_a_state_dict_leaves_a_model_its_cpu():
    quantized, inputs, models = on_each_cpu("silu")
    for model in models:
        default = qdq.convert(quantized)
        default.load_state_dict(model.state_dict())
        assert_same_bits(default(*inputs), models[CPUS.index(this_cpu())](*inputs))


@pytest.mark.parametrize(("function", "ends"), [(F.silu, (-9, -2)), (F.gelu, (-1.5, -1))])
def test_no_float_function_decides_a_tie(function, ends, tflite):
    """Its last bits depend on the CPU. SiLU has no chain for such a grid."""
    x = torch.linspace(*ends, 500)
    quantized = quantized_graph(Forward(lambda m, x: function(x)), x, target="litert")
    (place,) = quantized.children()
    assert "GATHER" not in qdq.export_litert(quantized, x, tflite).operators
    tie = function(place.input_quantizer(x)[-1])
    place.output_quantizer.set_grid(-tie / 200.5, 127)
    assert "GATHER" in qdq.export_litert(quantized, x, tflite).operators
