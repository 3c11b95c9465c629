"""The models of tests/stored, and the code that writes a folder of them for a new format.

Run `python tests/helpers/stored_samples.py FOLDER` with the oldest supported torch.
"""

import dataclasses
import functools
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import torch_qdq as qdq
from torch_qdq.algorithms.refinement.judging import Outcome


class EveryOp(nn.Module):
    def forward(self, x):
        codes, lo, hi = qdq.quantize(x, -1.0, 2.0, torch.int8, mode="SCALED")
        return [
            qdq.quantize_and_dequantize(x, num_bits=4, axis=1, block_size=3),
            qdq.quantize_and_dequantize(x, -1.0, 1.0, num_bits=torch.tensor(3)),
            *qdq.fake_quantize_dynamic(x, 0.75, 0.01, axis=1, block_size=3),
            qdq.dequantize(codes, lo, hi, mode="SCALED"),
            qdq.fake_quantize_affine(x, 0.125, 3, round_mode="HALF_UP"),
            qdq.dequantize_affine(qdq.quantize_affine(x, 0.25, 9, torch.uint8), 0.25, 9),
            qdq.table(codes, torch.arange(127, -129, -1).to(torch.int8), layout="tosa"),
            qdq.numeric_verify(codes, x, 0.0625, tolerance=999.0),
        ]


def every_module():
    model = nn.Sequential(
        qdq.nn.QuantizeAndDequantize(axis=1, range_shape=4, learn_range=True),
        nn.Linear(4, 4),
        nn.Tanh(),
        qdq.nn.NumericVerify(tolerance=999),
        nn.Linear(4, 2),
    )
    blocks = {"1": {"weights": qdq.WeightSpec(4, block_size=2)}}
    return qdq.prepare(model, learn_ranges=True, outputs=True, tables=True, overrides=blocks)


def grouped_transposed():
    return qdq.prepare(nn.ConvTranspose1d(6, 4, 3, groups=2), learn_ranges=True)


def whole_models():
    rounding = functools.partial(qdq.fake_quantize_affine, scale=0.25)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    tokens = {"activations": qdq.ActivationSpec(per_token=True), "overrides": {"self_attn": None}}
    return {
        "modules": every_module(),
        "transposed": grouped_transposed(),
        "encoder": qdq.prepare(encoder, **tokens).eval(),
        "table": qdq.nn.Table(rounding, torch.int16),
    }


def graph():
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.SiLU(), nn.MaxPool1d(2), nn.LayerNorm(3)
    model = nn.Sequential(*layers, nn.Linear(3, 3), nn.Dropout(), nn.Softmax(-1)).eval()
    model[4].weight.data[0] = 30
    return qdq.prepare_graph(model, torch.ones(2, 2, 8), target="litert", weights=4)


def detector():
    from refinable import Detecting

    torch.manual_seed(0)
    return qdq.prepare_graph(Detecting(), torch.ones(2, 4, 4, 4), target="litert")


def micro():
    torch.manual_seed(0)
    layers = nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.RNNCell(4, 4), nn.Softmax(1)
    return qdq.prepare_graph(nn.Sequential(*layers), torch.ones(2, 4), target="litert-micro")


def small_floats():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    formats = {"weights": "e4m3", "activations": "e5m2", "overrides": {"1": "nvfp4", "2": "mxfp4"}}
    return qdq.prepare(model, learn_ranges=True, **formats)


def refinable():
    """Between them they have each part of a refinement, and each kind of place and mixin."""
    import peft
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    layers = (
        nn.Conv1d(4, 8, 3),
        nn.ReLU(),
        nn.Conv1d(8, 8, 3, groups=4),
        nn.ReLU(),
        nn.Conv1d(8, 4, 1),
    )
    chain, sizes = nn.Sequential(*layers), torch.logspace(-1, 1, 8)
    chain[0].weight.data *= sizes[:, None, None]
    chain[2].weight.data /= sizes.view(4, 2).repeat_interleave(2, 0)[..., None]
    linears = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), Conv1D(8, 8))
    linears[1].weight.data[0], linears[2].weight.data[0] = 60, linears[2].weight.data[0] / 30
    encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    adapted = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), config)
    per_tensor = {"weights": qdq.WeightSpec(5, per_channel=False)}
    return {
        "equalized": qdq.prepare(chain, **per_tensor),
        "equalized graph": qdq.prepare_graph(chain, torch.ones(2, 4, 8), **per_tensor),
        "smoothed": qdq.prepare(linears, weights=5),
        "float inputs": qdq.prepare(linears, weights=3, activations=None),
        "own weights": qdq.prepare(encoder, weights=3, all_weights=True),
        "adapted": qdq.prepare(adapted, weights=3),
    }


GRAPHS = {"graphs": graph, "detector": detector, "micro": micro}
SPECS = [qdq.WeightSpec(4, block_size=32), qdq.ActivationSpec(6, symmetric=True)]


def packed_encoder(x):
    encoder = nn.TransformerEncoderLayer(4, 2, 8).eval()
    overrides = {
        "linear1": {"weights": "mxfp4"},
        "linear2": {"weights": qdq.WeightSpec(4, symmetric=False)},
    }
    return qdq.convert(
        qdq.calibrate(qdq.prepare(encoder, all_weights=True, overrides=overrides), [x])
    )


@torch.no_grad()
def store(folder):
    torch.manual_seed(0)
    x = torch.randn(6, 4)
    model = qdq.calibrate(every_module(), [x])
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 9
    program = torch.export.export(EveryOp(), (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of this machine.
    folder.mkdir()
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.export.save(program, folder / "program.pt2")
    torch.save({"input": x, "modules": model(x), "ops": EveryOp()(x)}, folder / "expected.pt")
    store_pickles(folder)
    store_graphs(folder)
    store_refined(folder)
    store_small_floats(folder)
    store_pretrained(folder / "pretrained")
    store_packed(folder / "packed")
    store_grids(folder / "grids")
    store_folder_of_small_floats(folder / "small_floats")


def small_llama():
    from held_models import language_model

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "tie_word_embeddings": True}
    return language_model("llama", **sizes)


@torch.no_grad()
def store_grids(folder):
    from held_models import tokens

    formats = {"*.q_proj": "q4_0", "*.k_proj": "q8_0", "*.gate_proj": "mxfp4"}
    model = qdq.prepare(small_llama(), target="gguf", weights="iq4_nl", overrides=formats)
    with mock.patch.object(Outcome, "beats", return_value=True):
        qdq.refine(model, [tokens(16, 32)]).save_pretrained(folder / "llama")
    ids, x, layer = tokens(1, 4), torch.randn(2, 32), model.model.layers[0].mlp.up_proj
    stored = {"tokens": ids, "logits": model(ids).logits, "input": x, "output": layer(x)}
    torch.save(stored | {"layer": layer}, folder / "expected.pt")


@torch.no_grad()
def store_folder_of_small_floats(folder):
    from held_models import tokens

    model, ids = qdq.prepare(small_llama(), weights="nvfp4", activations="e4m3"), tokens(1, 4)
    qdq.calibrate(model, [ids]).save_pretrained(folder)
    torch.save({"tokens": ids, "logits": model(ids).logits}, folder / "expected.pt")


@torch.no_grad()
def store_packed(folder):
    from held_models import language_model, tokens

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "tie_word_embeddings": True}
    options = {"activations": None, "all_weights": True, "embeddings": True}
    mixtral = language_model("mixtral", num_local_experts=2, **sizes)
    mixtral = qdq.prepare(mixtral, weights=qdq.WeightSpec(4, block_size=8), **options)
    factors = torch.rand(16) + 0.5
    refinement = mixtral.model.layers[0].self_attn.o_proj.refinement
    refinement.scale(input_factors=factors, column_factors=1 / factors)
    mixtral = qdq.convert(mixtral)
    mixtral.save_pretrained(folder / "mixtral")
    x, ids = torch.randn(6, 4), tokens(1, 4)
    model = packed_encoder(x)
    stored = {"input": x, "model": model, "state_dict": model.state_dict(), "output": model(x)}
    torch.save(stored | {"tokens": ids, "logits": mixtral(ids).logits}, folder / "expected.pt")


@torch.no_grad()
def store_pretrained(folder):
    from held_models import language_model, tokens
    from saved_models import trained

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "tie_word_embeddings": True}
    llama = trained(
        language_model("llama", **sizes),
        weights=qdq.WeightSpec(3, block_size=8),
        learn_ranges=True,
        embeddings=True,
        tables=True,
        overrides={"*.o_proj": None, "lm_head": "e4m3"},
    )
    mixtral = language_model("mixtral", num_local_experts=2, **sizes)
    mixtral = trained(mixtral, weights=3, activations=None, all_weights=True)
    qdq.refine(mixtral, [tokens(16, 32)], methods="gptq")
    x, models = tokens(1, 4), {"llama": llama, "mixtral": mixtral}
    for name, model in models.items():
        model.save_pretrained(folder / name)
    logits = {name: model(x).logits for name, model in models.items()}
    torch.save({"input": x, "logits": logits}, folder / "expected.pt")


@torch.no_grad()
def store_refined(folder):
    models = refinable()
    x = (torch.randn(512, 4, 8) / 4 + torch.randn(512, 4, 1) + torch.randn(512, 1, 8)) + 1
    for model in models.values():
        qdq.refine(qdq.calibrate(model, [x]), [x], metric="mse")
    stored = {
        "models": models,
        "state_dicts": {name: model.state_dict() for name, model in models.items()},
        "outputs": {name: model(x[:4]) for name, model in models.items()},
    }
    torch.save({"input": x[:4].clone(), **stored}, folder / "refined.pt")


@torch.no_grad()
def store_small_floats(folder):
    torch.manual_seed(0)
    x, spec = torch.randn(6, 4), qdq.WeightSpec(format="mxfp4", scale_rounding="RCEIL")
    model = qdq.calibrate(small_floats(), [x])
    stored = {"input": x, "model": model, "state_dict": model.state_dict(), "output": model(x)}
    torch.save(stored | {"spec": spec}, folder / "small_floats.pt")


@torch.no_grad()
def store_graphs(folder):
    torch.manual_seed(0)
    x = torch.randn(256, 2, 8) / 4 + torch.randn(256, 1, 8) + torch.randn(256, 1, 1)
    store_graph(folder / "graphs.pt", x)
    store_graph(folder / "detector.pt", torch.randn(32, 4, 4, 4))
    store_graph(folder / "micro.pt", torch.randn(32, 4))


@torch.no_grad()
def store_graph(file, x):
    refined = qdq.refine(qdq.calibrate(GRAPHS[file.stem](), [x]), [x], metric="mse")
    models = {"refined": refined, "integer": qdq.convert(refined)}
    stored = {
        "models": models,
        "state_dicts": {name: model.state_dict() for name, model in models.items()},
        "outputs": {name: model(x[:4]) for name, model in models.items()},
    }
    torch.save({"input": x[:4].clone(), **stored}, file)


@torch.no_grad()
def store_pickles(folder):
    from torch_qdq.export.comparison import Differences
    from torch_qdq.export.onnx.check import Verification

    torch.manual_seed(0)
    x, models = torch.randn(6, 4), whole_models()
    for model in models.values():
        for parameter in qdq.calibrate(model, [x]).parameters():
            parameter += torch.randn_like(parameter) / 9
    outputs = {name: model(x) for name, model in models.items()}
    torch.save({"input": x, "models": models, "outputs": outputs}, folder / "pickles.pt")
    torch.save(models["transposed"].state_dict(), folder / "transposed_state_dict.pt")

    report, run = qdq.report(models["encoder"], [x]), Differences({"y": 0.5}, {"y": 0.0})
    results = {"report": report, "report_fields": dataclasses.asdict(report), "specs": SPECS}
    torch.save(results | {"verification": Verification(run, run)}, folder / "results.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
