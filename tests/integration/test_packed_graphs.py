"""The packed ops under opcheck, torch.compile, torch.export and torch.func."""

from functools import partial

import pytest
import torch

import torch_qdq as qdq
from packed_cases import FORMATS, INPUTS, random_weights
from support import assert_same_bits, column_major, map_tensors, to_device

ops = torch.ops.torch_qdq
compiles = pytest.mark.usefixtures("fresh_compiler")
PAIRS = [
    ("uint4_zeros", "float"),
    ("mxfp4", "static_uint8"),
    ("int8_rows", "per_tensor"),
    ("int4", "per_token"),
    ("real_levels", "blocks"),
]
# A batch may change the order of a sum of floats.
assert_same_products = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-4)
each_pair = pytest.mark.parametrize(("format", "input"), PAIRS)


def arguments(format, input, device, outputs=7, length=45):
    given = random_weights(outputs, length, **FORMATS[format]).arguments() | INPUTS[input]
    return to_device(given, device)


def tracked(device, *shape, outputs=7):
    return [torch.randn(each, device=device).mul(2).requires_grad_() for each in (shape, outputs)]


class Layers(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layers = [arguments(*pair, device) for pair in PAIRS]

    def forward(self, inputs, biases):
        parts = zip(inputs, biases, self.layers, strict=True)
        return [qdq.packed_linear(x, bias=bias, **layer) for x, bias, layer in parts]


def inputs_for_layers(device, *shape):
    return tuple(map(list, zip(*(tracked(device, *shape, 45) for _ in PAIRS), strict=True)))


def assert_like_eager(traced, model, inputs):
    outputs, expected = traced(*inputs), model(*inputs)
    assert_same_bits(outputs, expected)
    # Whole numbers, as a compiler may add them up for the bias in another order.
    grads = [torch.randn_like(each).mul(9).round() for each in outputs]
    leaves = [*inputs[0], *inputs[1]]
    assert_same_bits(*(torch.autograd.grad(each, leaves, grads) for each in (outputs, expected)))


@compiles
@each_pair
def test_opcheck(format, input, device):
    given = map_tensors(column_major, arguments(format, input, device))
    given |= {k: torch.tensor(given[k]) for k in ("input_scale", "input_zero_point") if k in given}
    x, bias = (column_major(each.detach()).requires_grad_() for each in tracked(device, 2, 3, 45))
    weights = [given.pop(name) for name in ("packed", "scale", "zero_point")]
    torch.library.opcheck(ops.packed_linear.default, (x, *weights, bias), given)


@compiles
@pytest.mark.parametrize("bits", [3, 8])
def test_opcheck_of_the_other_ops(bits, device):
    weights = random_weights(7, 45, bits, 16, zeros=True)
    codes = column_major(weights.codes.to(device))
    given = map_tensors(column_major, to_device(weights.arguments(), device))
    matrix = *(given.pop(name) for name in ("packed", "scale", "zero_point", "codebook")), 45
    for op, args, options in [
        (ops.pack_codes, (codes, bits), {}),
        (ops.unpack_codes, (matrix[0], bits), {}),
        (ops.unpack_codes, (matrix[0], bits, 45), {}),
        (ops._dequantize_packed, matrix, given | {"dtype": torch.bfloat16}),
        (ops._packed_linear_backward, (tracked(device, 2, 3, 7)[0], *matrix), given),
        (ops._packed_sums, (weights.codes[:3], weights.codes, None, 5), {}),
    ]:
        torch.library.opcheck(op.default, args, options)


@each_pair
def test_meta_tensors(format, input):
    x = torch.empty(2, 3, 45, dtype=torch.float16, device="meta")
    output = qdq.packed_linear(x, **arguments(format, input, "meta"))
    assert (output.shape, output.dtype, output.device) == ((2, 3, 7), x.dtype, x.device)


@compiles
def test_compile(device):
    model = Layers(device)
    assert_like_eager(torch.compile(model, fullgraph=True), model, inputs_for_layers(device, 2, 3))


@compiles
def test_compile_once_for_any_rows(device):
    model = Layers(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    assert_like_eager(compiled, model, inputs_for_layers(device, 4, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, model, inputs_for_layers(device, 5, 19))


@compiles
@pytest.mark.parametrize("input", ["float", "per_token", "blocks"])
def test_compile_once_for_any_weights(input, device):
    def function(x, codes, scale):
        packed = qdq.pack_codes(codes, 4)
        output = qdq.packed_linear(x, packed, scale, num_bits=4, block_size=32, **INPUTS[input])
        return output, qdq.unpack_codes(packed, 4, x.size(-1))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, outputs, length in ("default", 7, 75), ("fail_on_recompile", 11, 130):
        weights, x = random_weights(outputs, length, 4, 32), tracked(device, 5, length)[0]
        given = x, *to_device((weights.codes, weights.scale), device)
        with torch.compiler.set_stance(stance):
            results = compiled(*given), function(*given)
        assert_same_bits(*results)
        assert_same_bits(*(torch.autograd.grad(output.sum(), x) for output, _ in results))


@compiles
@pytest.mark.parametrize("strict", [False, True])
def test_export_has_one_node_per_call_and_stays_trainable(strict, device):
    model, rows = Layers(device), [{0: torch.export.Dim("rows")}] * len(PAIRS)
    shapes = rows, [None] * len(PAIRS)
    example = inputs_for_layers(device, 3)
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    targets = [node.target for node in program.graph.nodes if "torch_qdq" in str(node.target)]
    assert targets == [ops.packed_linear.default] * len(PAIRS)
    assert_like_eager(program.module(), model, inputs_for_layers(device, 70))


@compiles
def test_compiled_function_refuses_to_learn_a_scale():
    given = arguments("mxfp4", "float", "cpu")
    for name in "scale", "codebook":
        compiled = torch.compile(qdq.packed_linear, fullgraph=True, backend="aot_eager")
        with pytest.raises(Exception, match=f"{name} requires a gradient"):
            compiled(torch.ones(45), **given | {name: given[name].clone().requires_grad_()})


@each_pair
@pytest.mark.filterwarnings("error")
def test_vmap_gives_each_sample_its_own_call(format, input, device):
    samples = [
        arguments(format, input, device) | {"input": x.detach(), "bias": bias.detach()}
        for x, bias in (tracked(device, 2, 45) for _ in range(3))
    ]
    tensors = [name for name, value in samples[0].items() if torch.is_tensor(value)]
    for names in [*([name] for name in tensors), tensors]:

        def function(*values, names=names):
            return qdq.packed_linear(**samples[0] | dict(zip(names, values, strict=True)))

        batch = [torch.stack([each[name] for each in samples], -1) for name in names]
        expected = [function(*(each[name] for name in names)) for each in samples]
        assert_same_products(torch.vmap(function, -1)(*batch), torch.stack(expected))


def test_vmap_over_inputs_is_one_call(device):
    given, x = arguments("int4", "per_token", device), torch.randn(4, 3, 2, 45, device=device)
    function = torch.vmap(torch.vmap(partial(qdq.packed_linear, **given)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = function(x)
    assert_same_bits(output, qdq.packed_linear(x, **given))
    # The dispatcher sees it once for each level, and once for the kernel.
    assert sum(each.name == "torch_qdq::packed_linear" for each in profile.events()) == 3
    assert function(x[:0]).shape == (0, 3, 2, 7)
    with pytest.raises(ValueError, match="input must have an axis"):
        function(x[0, 0])


@pytest.mark.filterwarnings("error")
def test_vmap_of_packing(device):
    codes = torch.randint(-8, 8, (5, 3, 2), dtype=torch.int8, device=device)
    packed = torch.vmap(qdq.pack_codes, (2, None))(codes, 4)
    assert_same_bits(packed, qdq.pack_codes(codes.movedim(2, 0), 4))
    assert_same_bits(torch.vmap(qdq.unpack_codes, (0, None, None), 2)(packed, 4, 3), codes)


@each_pair
@pytest.mark.filterwarnings("error")
def test_gradients_of_each_sample(format, input, device):
    given, (x, bias) = arguments(format, input, device), tracked(device, 3, 2, 45)

    def loss(x, bias):
        return qdq.packed_linear(x, bias=bias, **given).square().sum()

    found = torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(x, bias)
    expected = [torch.autograd.grad(loss(sample, bias), (sample, bias)) for sample in x]
    assert_same_products(found, [torch.stack(each) for each in zip(*expected, strict=True)])
    assert_same_products(torch.func.jacrev(loss)(x[0], bias), expected[0][0])
