"""Saves prepared models of transformers, and compares them with what loading gives."""

import json

import torch

import torch_qdq as qdq
from held_models import language_model, tokens, transformers
from support import assert_same_bits

BLOCKS = {"weights": qdq.WeightSpec(4, block_size=16), "activations": None}


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def trained(model, **options):
    """Prepared and calibrated, with the gains that training might have left."""
    quantized = qdq.calibrate(qdq.prepare(model, **options), [tokens()])
    for name, parameter in quantized.named_parameters():
        if name.endswith("log_gain"):
            parameter.normal_(std=0.05)
    return quantized


def saved(folder, kind="llama", **options):
    quantized = trained(language_model(kind), **options)
    quantized.save_pretrained(folder)
    return quantized


@torch.no_grad()
def assert_same_outputs(actual, expected):
    batch = tokens()
    assert_same_bits([actual.eval()(batch)[0]], [expected.eval()(batch)[0]])


def assert_same_model(actual, expected):
    assert repr(actual) == repr(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_same_outputs(actual, expected)


def description_in(folder):
    return json.loads((folder / "config.json").read_bytes()).get("quantization_config")


def edit_description(folder, edit):
    config = json.loads((folder / "config.json").read_bytes())
    edit(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))
