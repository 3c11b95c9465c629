"""The folding of factors leaves an fx graph that runs, also where it knows no shapes."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import torch_qdq as qdq
from models import quantized_graph
from refinable import refinements
from support import assert_same_bits
from torch_qdq.graph.program import fetch
from torch_qdq.integer.factors import fold_factors

SMOOTHING = torch.tensor([0.5, 4, 1, 2])


def folded(function, x):
    """With the count of multiplications of data that are left."""
    module = make_fx(function, pre_dispatch=True)(x)
    for node in module.graph.nodes:
        node.meta.clear()
    state = {node: fetch(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
    fold_factors(module.graph, state, set(state))
    module.graph.lint()
    module.recompile()
    data = set(module.graph.find_nodes(op="placeholder"))
    for node in module.graph.nodes:
        data |= set() if data.isdisjoint(node.all_input_nodes) else {node}
    return module(x), sum(node.target is torch.ops.aten.mul.Tensor for node in data)


def test_powers_of_two_go_into_a_norm():
    x, weight = torch.randn(3, 4), torch.randn(4)

    def function(x):
        return (torch.rms_norm(x, [4], weight).clone() * SMOOTHING).abs()

    result, left = folded(function, x)
    assert left == 0
    assert_same_bits([result], [function(x)])


@pytest.mark.parametrize(("smoothing", "count"), [(1, 0), (SMOOTHING, 1)])
def test_a_pair_cancels(smoothing, count):
    x, factors = torch.randn(3, 4), torch.rand(4) + 0.1
    back = smoothing / factors
    result, left = folded(lambda x: (back * (x * factors).relu()).abs(), x)
    assert left == count
    assert_same_bits([result], [(x.relu() * smoothing).abs()])


def test_convert_folds_them_through_a_dropout_module():
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Dropout(), nn.Linear(16, 4)), torch.randn(64, 16)
    model[0].weight.data[3], model[2].weight.data[:, 3] = 100, 0.001
    quantized = quantized_graph(model.eval(), x)
    qdq.refine(quantized, [x], methods="smoothquant", progress=False)
    assert refinements(quantized)
    nodes = qdq.convert(quantized).trace.program.graph().nodes
    products = [node for node in nodes if node.target is torch.ops.aten.mul.Tensor]
    assert {each.op for node in products for each in node.all_input_nodes} == {"get_attr"}
