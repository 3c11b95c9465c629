"""The package's shape: which way imports run, and where ops and private torch APIs are named."""

import ast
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
    ["_moved", "testing", "export.onnx", "export.litert"],
    ["export"],
    ["integer", "workflow.refinement"],
    ["pretrained.quantizer"],
    ["pretrained.loading"],
    ["pretrained.parsing"],  # These three run `prepare`, or read its specs.
    ["workflow.sensitivity.choose"],
    ["workflow.sensitivity.overrides"],  # It writes the specs that `prepare` takes.
    ["workflow.prepare", "workflow.calibration", "workflow.sensitivity"],
    ["pretrained"],
    ["workflow"],
    ["readers"],
    ["graph"],
    ["nn", "targets"],
    ["ops"],
    ["_integration", "output_cache"],
    ["_checks", "_compat", "_extension", "_groups"],
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def part_of(module):
    """The longest name in LAYERS that holds the module. A new folder has to be given a row."""
    return max((part for part in DEPTHS if f"{module}.".startswith(f"{part}.")), key=len)


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_imports_run_one_way():
    pairs = {
        (part_of(module), part_of(name.partition(".")[2] or "__init__"))
        for module, source in SOURCES.items()
        for name in imports_of(source)
        if name.partition(".")[0] == "torch_qdq"
    }
    assert ("nn", "ops") in pairs
    assert [(a, b) for a, b in pairs if a != b and DEPTHS[a] >= DEPTHS[b]] == []


def test_architecture_page_has_the_parts_in_that_order():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = [name.replace("/", ".") for name in re.findall(r"^\| `([\w/]+)/` \|", page, re.M)]
    depths = [DEPTHS[name] for name in named if not name.startswith("csrc")]
    assert depths == sorted(depths)
    assert {part for part in DEPTHS if PACKAGE.joinpath(*part.split(".")).is_dir()} <= set(named)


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
