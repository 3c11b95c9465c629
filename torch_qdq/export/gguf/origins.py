"""Which of the model's tensors each of the template's is made from, by their names."""

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch_qdq.export.gguf.template import Template

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# Either side may have these as one tensor or as several.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# Checkpoints name these otherwise than the modules in memory, or than the gguf package does.
_EXPERTS = {
    **dict.fromkeys(["gate_proj", "w1"], "ffn_gate_exps"),
    **dict.fromkeys(["up_proj", "w3"], "ffn_up_exps"),
    **dict.fromkeys(["down_proj", "w2"], "ffn_down_exps"),
    "gate_up_proj": "ffn_gate_up_exps",
}
_EXPERT = re.compile(r"\.(\d+)\.\w+\.experts\.(?:(\d+)\.)?(\w+)(?:\.weight)?$")


@dataclass(frozen=True)
class Origin:
    """The rows of `names`, one tensor after another.

    Attributes:
        share: For a part of a fused tensor, its first row, and the rows of all parts together.
    """

    names: tuple[str, ...]
    share: tuple[int, int] | None = None


def role_of(name: str) -> str:
    """Such as "attn_q" for "blk.3.attn_q.weight", and for its bias."""
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)


def origins_of(names: Iterable[str], template: Template) -> dict[str, Origin]:
    """By the names in the template. It may lack the head, which is listed all the same."""
    ours: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
    for name in names:
        theirs, expert = _translated(name, template)
        ours[theirs].append((expert, name))

    def joined(parts: list[str]) -> tuple[str, ...]:
        members = (member for each in parts for member in ours[each])
        return tuple(name for _, name in sorted(members, key=lambda member: member[0]))

    found = {name: Origin(joined([name])) for name in (*template.entries, HEAD) if name in ours}
    for name in template.entries.keys() - found.keys():
        role = role_of(name)
        for fused, roles in _FUSED.items():
            whole, *parts = (name.replace(role, each) for each in (fused, *roles))
            if role == fused and all(each in ours for each in parts):
                found[name] = Origin(joined(parts))
            elif role in roles and whole in ours and template.entries.keys() >= set(parts):
                counts = [template.entries[each].shape[-2:][0] for each in parts]
                share = sum(counts[: roles.index(role)]), sum(counts)
                found[name] = Origin(joined([whole]), share)
    return found


def _translated(name: str, template: Template) -> tuple[str, int]:
    """With the number of its expert, if each has a tensor of its own."""
    if (match := _EXPERT.search(name)) and match[3] in _EXPERTS:
        return f"blk.{match[1]}.{_EXPERTS[match[3]]}.weight", int(match[2] or 0)
    plain = name.replace("language_model.", "")
    if plain == "lm_head.weight":  # The map lacks it where llama.cpp reads no head.
        return HEAD, 0
    return template.names.get_name(plain, (".weight", ".bias")) or name, 0
