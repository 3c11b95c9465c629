"""Times `packed_linear` beside other tools' kernels, as shares of float32's time. Prints Markdown.

Ten layers in a row have more weights than a cache holds, as a language model has.
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torchao import quantization as ao

import torch_qdq as qdq
from timing import time_in_turns

WIDTH, LAYERS, BLOCK = 2560, 10, 32
ROWS = 1, 16, 256
BLOCKS = qdq.WeightSpec(4, block_size=BLOCK)

Layers = Callable[[Tensor], Any]


def ours(model: nn.Module, weights: Any, activations: Any) -> Layers:
    return qdq.convert(qdq.prepare(model, weights=weights, activations=activations))


def in_bfloat16(layers: Layers) -> Layers:
    return lambda input: layers(input.bfloat16())


def chained(steps: list[Layers]) -> Layers:
    def run(values: Tensor) -> Tensor:
        for step in steps:
            values = step(values)
        return values

    return run


def codes_of(layer: Any, weights: Any) -> qdq.nn.QuantizedTensor:
    return qdq.prepare(layer, weights=weights, activations=None).integer_parameters()[0]


def torch_int4(layer: nn.Module) -> Layers:
    weight = codes_of(layer, BLOCKS)
    packed = torch._convert_weight_to_int4pack_for_cpu(weight.codes.int() + 8, 1)
    grid = torch.stack([weight.scale.T, torch.zeros_like(weight.scale.T)], -1).bfloat16()
    return lambda input: torch._weight_int4pack_mm_for_cpu(input, packed, BLOCK, grid)


def torch_int8(layer: nn.Module) -> Layers:
    weight = codes_of(layer, 8)
    return partial(torch._weight_int8pack_mm, mat2=weight.codes, scales=weight.scale.bfloat16())


def torchao(model: nn.Module, config: Any) -> Layers:
    model = copy.deepcopy(model)
    ao.quantize_(model, config)
    return model


def session_of(nodes: list[Any], tensors: dict[str, Tensor]) -> Layers:
    """The nodes lead from "x0" to the last layer's output."""
    ends = [
        [helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, [None, WIDTH])]
        for index in (0, LAYERS)
    ]
    constants = [numpy_helper.from_array(each.numpy(), name) for name, each in tensors.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "layers", *ends, constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda input: session.run(None, {"x0": input.numpy()})


def matmul_n_bits(model: Any, bits: int, accuracy_level: int) -> Layers:
    """Level 4 quantizes the input in blocks. 8-bit weights have the longest block there is."""
    nodes, tensors, block = [], {}, BLOCK if bits == 4 else 256
    for index, layer in enumerate(model):
        weight = codes_of(layer, qdq.WeightSpec(bits, block_size=block))
        codes = qdq.pack_codes((weight.codes.int() + 2 ** (bits - 1)).byte(), bits)
        own = {f"w{index}": codes.view(WIDTH, WIDTH // block, -1), f"s{index}": weight.scale}
        options = {"K": WIDTH, "N": WIDTH, "bits": bits, "block_size": block}
        options |= {"accuracy_level": accuracy_level, "domain": "com.microsoft"}
        tensors |= own
        nodes.append(
            helper.make_node("MatMulNBits", [f"x{index}", *own], [f"x{index + 1}"], **options)
        )
    return session_of(nodes, tensors)


def dynamic_matmul(model: Any) -> Layers:
    """With uint8 weights, as int8 ones saturate on a CPU without VNNI."""
    nodes, tensors = [], {}
    for index, layer in enumerate(model):
        weight = codes_of(layer, 8)
        own = {f"w{index}": (weight.codes.T.int() + 128).byte(), f"s{index}": weight.scale}
        own[f"z{index}"] = torch.full([WIDTH], 128, dtype=torch.uint8)
        tensors |= own
        ends = [f"x{index}", *own], [f"x{index + 1}"]
        nodes.append(helper.make_node("DynamicQuantizeMatMul", *ends, domain="com.microsoft"))
    return session_of(nodes, tensors)


def contenders(model: nn.Module) -> dict[str, dict[str, Callable[[], Layers]]]:
    """By kind, with ours first."""
    half = copy.deepcopy(model).bfloat16()
    int4 = {"weight_dtype": torch.int4}
    return {
        "W4": {
            "torch_qdq": lambda: ours(model, BLOCKS, None),
            "torch_qdq, bfloat16": lambda: in_bfloat16(ours(half, BLOCKS, None)),
            "torch_qdq, simulated": lambda: qdq.prepare(model, weights=BLOCKS, activations=None),
            "torch's `_weight_int4pack_mm_for_cpu`, bfloat16": lambda: in_bfloat16(
                chained([*map(torch_int4, model.children())])
            ),
            "ONNX Runtime's MatMulNBits": lambda: matmul_n_bits(model, 4, 0),
            "torchao": lambda: torchao(
                model, ao.IntxWeightOnlyConfig(**int4, granularity=ao.PerGroup(BLOCK))
            ),
        },
        "W4A8": {
            "torch_qdq": lambda: ours(model, BLOCKS, qdq.ActivationSpec(8, block_size=BLOCK)),
            "ONNX Runtime's MatMulNBits": lambda: matmul_n_bits(model, 4, 4),
            "torchao": lambda: torchao(
                model,
                ao.Int8DynamicActivationIntxWeightConfig(
                    **int4, weight_granularity=ao.PerGroup(BLOCK)
                ),
            ),
        },
        "W8": {
            "torch_qdq": lambda: ours(model, 8, None),
            "torch_qdq, bfloat16": lambda: in_bfloat16(ours(half, 8, None)),
            "torch's `_weight_int8pack_mm`, bfloat16": lambda: in_bfloat16(
                chained([*map(torch_int8, model.children())])
            ),
            "torchao": lambda: torchao(model, ao.Int8WeightOnlyConfig()),
        },
        "W8A8": {
            "torch_qdq": lambda: ours(model, 8, qdq.ActivationSpec(8, per_token=True)),
            "ONNX Runtime's DynamicQuantizeMatMul": lambda: dynamic_matmul(model),
            "ONNX Runtime's MatMulNBits": lambda: matmul_n_bits(model, 8, 4),
            "torchao": lambda: torchao(model, ao.Int8DynamicActivationInt8WeightConfig()),
        },
        "W8A7": {
            "torch_qdq": lambda: ours(model, 8, qdq.ActivationSpec(7, dynamic=True)),
            "torch's `quantize_dynamic`": lambda: torch.ao.quantization.quantize_dynamic(model),
        },
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    torch.set_num_threads(parser.parse_args().threads)
    warnings.simplefilter("ignore")  # Of the peers' deprecations.
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).eval()
    inputs = [torch.randn(rows, WIDTH) for rows in ROWS]

    print("| Kind | Tool |", " | ".join(f"{rows} row{'s' * (rows > 1)}" for rows in ROWS), "|")
    print("| --- | --- |" + " ---: |" * len(ROWS))
    for kind, makers in contenders(model).items():
        tools = [model, *(make() for make in makers.values())]
        times = [time_in_turns([partial(tool, input) for tool in tools]) for input in inputs]
        for index, name in enumerate(makers, 1):
            shares = " | ".join(f"{each[index] / each[0]:.2f}" for each in times)
            print(f"| {kind} | {name} | {shares} |", flush=True)
    print("\nfloat32 takes", ", ".join(f"{1000 * each[0]:.1f}" for each in times), "ms.")


if __name__ == "__main__":
    main()
