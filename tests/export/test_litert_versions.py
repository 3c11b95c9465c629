"""The versions in a .tflite file. tests/peers compares them with TensorFlow's."""

import re
from pathlib import Path

import pytest

from litert_operators import OPERATORS, file_of, versions_in
from litert_support import RESOLVERS, each_target, litert, schema
from torch_qdq.export.litert import versions


@pytest.mark.parametrize(
    ("name", "version", "release"),
    [
        ("ADD float32", 1, "1.14.0"),
        ("ADD int16", 3, "2.4.0"),
        ("ADD int64", 4, "2.6.0"),
        ("CAST float32 to int8", 3, "2.8.0"),
        ("CONV_2D int8", 3, "1.14.0"),
        ("CONV_2D int8 grouped", 6, "2.9.0"),
        ("CONV_2D int16", 8, "2.15.0"),
        ("DEPTHWISE_CONV_2D float32", 1, "1.14.0"),
        ("DEQUANTIZE int8 row", 2, "1.14.0"),
        ("DEQUANTIZE int8 rows", 5, "2.7.0"),
        ("FLOOR_DIV float32", 2, "1.14.0"),
        ("FULLY_CONNECTED int8 int4", 10, "2.11.0"),
        ("FULLY_CONNECTED int16", 11, "2.15.0"),
        ("FULLY_CONNECTED int16 int4", 13, "2.18.0"),
        ("MUL int8 coarse", 3, "1.15.0"),
        ("PAD bool", 5, "2.20.0"),
        ("QUANTIZE uint8 to int8", 1, "1.14.0"),
        ("SUB float32 5d", 1, "1.14.0"),
        ("SUB float32 5d broadcast", 3, "2.3.0"),
        ("TRANSPOSE_CONV int16", 5, "2.15.0"),
    ],
)
def test_one_operator(name, version, release):
    assert versions_in(file_of(OPERATORS[name])) == ([version], release)


def test_a_file_names_the_latest_release_of_its_operators():
    operators = (OPERATORS[name] for name in ("GELU int8", "EXP int8", "EXP float32"))
    assert versions_in(file_of(*operators)) == ([2, 2, 1], "2.12.0")


@each_target
def test_the_interpreter_has_every_version(target):
    distinct = {(each.code, versions.version_of(each)): each for each in OPERATORS.values()}
    file = file_of(*distinct.values())
    litert.Interpreter(model_content=file, experimental_op_resolver_type=RESOLVERS[target])


def test_every_builtin_that_a_writer_names_has_a_case():
    source = "".join(each.read_text() for each in Path(versions.__file__).parent.glob("*.py"))
    named = set(re.findall(r"\b[A-Z][A-Z0-9_]+\b", source)) & set(vars(schema.BuiltinOperator))
    only_mentioned = {"DELEGATE", "LSTM"}
    assert named - only_mentioned <= {each.code for each in OPERATORS.values()}
