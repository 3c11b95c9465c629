"""Tiny language models of transformers, with uneven channels, as trained ones have."""

import torch
import transformers

VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {"sliding_window": 8},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
ARCHITECTURES = list(_OPTIONS)


def language_model(kind="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _OPTIONS.get(kind, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.1)
            elif parameter.dim() == 1:
                sizes = (torch.randn_like(parameter) * 0.8).exp() * 0.6
                parameter.copy_(sizes - 1 if kind.startswith("gemma") else sizes)
            else:
                rows = (torch.randn_like(parameter[..., :1]) * 0.6).exp()
                parameter.normal_(0, 0.06).mul_(rows)
    return model.to(dtype).eval()


def token_batches(count=8, seed=0, shape=(4, 32)):
    generator = torch.Generator().manual_seed(seed)
    return [
        {"input_ids": torch.randint(3, VOCABULARY, shape, generator=generator)}
        for _ in range(count)
    ]
