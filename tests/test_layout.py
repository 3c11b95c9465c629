"""The package's shape: which way imports run, and where ops and private torch APIs are named."""

import ast
import graphlib
import re

import pytest

from op_table import OPS
from support import ROOT

PACKAGE = ROOT / "torch_qdq"
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text(encoding="utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}

# Each part may import those of later rows, and none of its own row or above.
LAYERS = [
    ["__main__"],
    ["__init__"],
    ["_stored", "testing"],
    ["export"],
    ["integer", "algorithms"],
    ["preparation"],
    ["run"],
    ["integrations"],
    ["packed"],
    ["graph", "readers"],
    ["nn"],
    ["ops", "targets"],
    ["_integration", "output_cache"],
    ["_float64"],
    ["_checks", "_compat", "_extension", "_groups", "_temporary"],
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imports_of(source):
    """Also those within functions, and those that only a type checker follows."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{each.name}" for each in node.names)


def module_of(name):
    """The file that defines a module of ours, or a member of one."""
    path = name.split(".")[1:]
    names = (
        ".".join([*path[:end], *last])
        for end in range(len(path), -1, -1)
        for last in ([], ["__init__"])
    )
    return next(each for each in names if each in SOURCES)


IMPORTS = {
    module: {module_of(name) for name in imports_of(source) if name.split(".")[0] == "torch_qdq"}
    for module, source in SOURCES.items()
}


def test_no_files_import_each_other_in_a_cycle():
    assert "nn.refinement" in IMPORTS["nn.place"]
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) == len(SOURCES)


def test_imports_run_one_way():
    pairs = {(a.split(".")[0], b.split(".")[0]) for a, each in IMPORTS.items() for b in each}
    assert ("nn", "ops") in pairs
    assert [(a, b) for a, b in pairs if a != b and DEPTHS[a] >= DEPTHS[b]] == []


def test_no_import_hides_in_a_string():
    """`_stored` names what pickles ask for, and `_extension` the compiled library."""
    importing = re.compile(r'(import_module|resolve_name|__import__)\(\s*f?"torch_qdq')
    assert {name for name, source in SOURCES.items() if importing.search(source)} == {
        "_stored",
        "_extension",
    }


def test_architecture_page_has_the_parts_in_that_order():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"^\| `(?!csrc)(\w+)/[\w/]*` \|", page, re.M)
    depths = [DEPTHS[name] for name in named]
    assert depths == sorted(depths)
    assert {part for part in DEPTHS if (PACKAGE / part).is_dir()} == set(named)


def test_only_the_integrations_know_other_libraries():
    internals = re.compile(
        r"^(transformers|peft|accelerate)\.|^(_hf_hook|_old_forward|base_layer|lora_\w+)$"
    )
    for module, source in SOURCES.items():
        if not module.startswith("integrations."):
            assert list(filter(internals.search, identifiers_and_strings(source))) == [], module


def test_no_two_classes_of_the_workflow_share_a_name():
    trees = [
        ast.parse(source) for module, source in SOURCES.items() if not module.startswith("export.")
    ]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name in set(names) if names.count(name) > 1 and name[0] != "_"] == []


def identifiers_and_strings(source):
    """All but the docstrings."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in set(ast.walk(tree)) - docstrings:
        yield from (each for _, each in ast.iter_fields(node) if isinstance(each, str))


@pytest.mark.parametrize("module", [each for each in SOURCES if each.startswith("_integration.")])
def test_integration_names_no_op_and_no_parameter_of_one(module):
    names = "|".join([*(op.name for op in OPS), "scale", "zero_point", "input_min", "min_range"])
    pattern = re.compile(f"(?<![a-z])({names})(?![a-z])")
    assert list(filter(pattern.search, identifiers_and_strings(SOURCES[module]))) == []


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_torch_apis_are_in_one_file():
    native = "".join(path.read_text() for path in (PACKAGE / "csrc" / "ops").iterdir())
    ours = {"_asdict", *re.findall(r'"(_\w+)\(', native)}  # A namedtuple's, and our private ops.
    trees = {module: ast.parse(source) for module, source in SOURCES.items() if module != "_compat"}
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.attr)

    found = []
    for module, tree in trees.items():
        outside = (name for name in imports_of(SOURCES[module]) if not name.startswith("torch_qdq"))
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        names = [*(part for name in outside for part in name.split(".")), *(attributes - ours)]
        found += [(module, name) for name in names if is_private(name)]
    assert found == []
