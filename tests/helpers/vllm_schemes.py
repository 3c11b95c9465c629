"""The options of `prepare(target="vllm")` for each scheme of compressed-tensors."""

import torch
import transformers

import torch_qdq as qdq
from language_models import language_model, token_batches
from torch_qdq import ActivationSpec, WeightSpec

SCHEMES = {
    "W4A16": (4, None),
    "W4A16 asymmetric": (WeightSpec(4, block_size=32, symmetric=False), None),
    "W8A16": (8, None),
    "W8A8": (8, 8),
    "W8A8 asymmetric": (8, ActivationSpec(per_token=True)),
    "W8A8 static": (WeightSpec(per_channel=False), ActivationSpec(symmetric=True)),
    "W8A8 static asymmetric": (8, ActivationSpec()),
    "FP8A16": ("e4m3", None),
    "FP8": ("e4m3", "e4m3"),
    "FP8 static": (WeightSpec(format="e4m3", per_channel=False), ActivationSpec(format="e4m3")),
    "NVFP4A16": ("nvfp4", None),
    "NVFP4": ("nvfp4", "nvfp4"),
    "MXFP4A16": ("mxfp4", None),
    "MXFP4": ("mxfp4", "mxfp4"),
}
WITH_TENSOR_SCALES = "W8A8 static", "FP8 static", "NVFP4"


def as_loaded(kind="llama", dtype=torch.bfloat16, blocks=1):
    """A cast would also round the rotary frequencies, which `from_pretrained` does not."""
    source = language_model(kind, num_hidden_layers=blocks)
    model = transformers.AutoModelForCausalLM.from_config(source.config, dtype=dtype)
    model.load_state_dict(source.state_dict())
    return model.eval()


def prepared(scheme, model=None, **options):
    """Calibrated. By default, a Llama of one block in bfloat16."""
    model = as_loaded() if model is None else model
    weights, activations = SCHEMES[scheme]
    result = qdq.prepare(model, target="vllm", weights=weights, activations=activations, **options)
    return qdq.calibrate(result, token_batches(2))


@torch.no_grad()
def logits(model):
    return model(**token_batches(1, seed=1)[0]).logits.float()
