"""Joins the parts of torch that take seconds to import, once someone else has imported them."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLLOWERS = {
    "torch._inductor.lowering": "torch_qdq.ops.fusion",
    "torch.distributed.tensor": "torch_qdq.ops.sharding",
}


class _FollowImports:
    """An import finder that finds nothing itself, and adds a step to the real loader."""

    def __init__(self, followers: dict[str, str]) -> None:
        self.followers = followers
        self.is_finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.followers or name in self.is_finding:
            return None
        self.is_finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_finding.remove(name)
        execute = spec.loader.exec_module

        def execute_and_follow(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(self.followers[name])

        spec.loader.exec_module = execute_and_follow
        return spec


sys.meta_path.insert(0, _FollowImports(_FOLLOWERS))
for _name, _follower in _FOLLOWERS.items():
    if _name in sys.modules:
        importlib.import_module(_follower)
