"""Small float GGUF files, laid out as llama.cpp's converter would, and a reader of ours."""

import copy
import re

import gguf
import torch

_ARCHITECTURES = {"gemma3_text": "gemma3", "qwen3_moe": "qwen3moe", "mixtral": "llama"}


def architecture_of(model):
    kind = model.config.model_type
    return _ARCHITECTURES.get(kind, kind.replace("_", ""))


def converted(model):
    """A float model's tensors, by their names in the file."""
    config, architecture = model.config, architecture_of(model)
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names, found = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().float()
        if experts := re.search(r"(\d+)\.mlp\.experts\.(\w+)_proj", name):
            parts = experts[2].split("_")
            for part, each in zip(parts, tensor.chunk(len(parts), 1), strict=True):
                found[f"blk.{experts[1]}.ffn_{part}_exps.weight"] = each
            continue
        if architecture == "llama" and re.search("[qk]_proj", name):
            heads = tensor.split(config.head_dim)
            tensor = torch.cat([torch.stack(each.chunk(2), 1).flatten(0, 1) for each in heads])
        elif architecture == "gptneox" and "query_key_value" in name:
            pieces = tensor.chunk(3 * config.num_attention_heads)
            tensor = torch.cat([*pieces[::3], *pieces[1::3], *pieces[2::3]])
        elif architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            tensor = tensor.T
        elif architecture.startswith("gemma") and "norm" in name:
            tensor = tensor + 1
        found[names.get_name(name, (".weight", ".bias"))] = tensor
    return found


@torch.no_grad()
def fine_tuned(model):
    """A copy in which every row has moved by three tenths of its size."""
    model = copy.deepcopy(model)
    for each in model.parameters():
        each.add_(torch.randn_like(each) * 0.3 * (each.std(-1, keepdim=True) + 0.01))
    return model


def write_template(path, model, tensors=None, kind="F16", edit=lambda writer: None):
    config, writer = model.config, gguf.GGUFWriter(path, architecture_of(model))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_token_list([f"tökën {index}" for index in range(config.vocab_size)])
    writer.add_token_scores([-float(index) for index in range(config.vocab_size)])
    edit(writer)
    for name, tensor in (converted(model) if tensors is None else tensors).items():
        is_plain = tensor.dim() == 1 or "ffn_gate_inp" in name or "position" in name
        own = gguf.GGMLQuantizationType["F32" if is_plain else kind]
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """With the gguf package alone: the tensors, the names of their types, and the metadata."""
    reader = gguf.GGUFReader(path)
    return (
        {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors},
        {t.name: t.tensor_type.name for t in reader.tensors},
        {k: v.contents() for k, v in reader.fields.items() if not k.startswith("GGUF.")},
    )
