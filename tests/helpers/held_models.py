"""Tiny models of the kinds that people hold: experts, attention, recurrence and state spaces."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from models import Forward

transformers = pytest.importorskip("transformers", reason="needs the examples extra")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_cache": False,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
OPTIONS = {
    "llama": {"num_hidden_layers": 2},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},
    "mamba": {"state_size": 4},
}


def language_model(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS[kind] | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(count=4, length=16):
    return torch.randint(3, 64, (count, length))


def _pooled(self, x):
    return self.head(self.rnn(x)[0].mean(1))


def recurrent(cls=nn.LSTM, **options):
    rnn = cls(8, 16, 2, batch_first=True, bidirectional=True, **options)
    return Forward(_pooled, rnn=rnn, head=nn.Linear(2 * options.get("proj_size", 16), 3)).eval()


def held(kind):
    """A model and a batch for it."""
    if kind == "transformer":
        model = nn.Transformer(16, 2, 1, 1, 32, dropout=0, batch_first=True)
        return model.eval(), (torch.randn(3, 7, 16), torch.randn(3, 5, 16))
    if kind in ("lstm", "gru"):
        return recurrent(getattr(nn, kind.upper())), (torch.randn(3, 7, 8),)
    return language_model(kind), (tokens(),)


def first_output(output):
    return tree_leaves(output)[0]
