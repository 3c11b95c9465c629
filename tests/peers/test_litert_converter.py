"""The versions in a .tflite file, against those that TensorFlow's converter writes for it."""

import pytest

from litert_operators import OPERATORS, file_of, versions_in

pytestmark = pytest.mark.peers

# The converter's version is lower than that which brought the feature.
UNDERSTATED = {
    # Its reader drops potScaleInt16 and this op's bias type, and adds an empty bias.
    *("ADD int16", "SUB int16", "FULLY_CONNECTED float32 no bias", "FULLY_CONNECTED int8 no bias"),
    *("TRANSPOSE_CONV int16", "TRANSPOSE_CONV int16 no bias", "TRANSPOSE_CONV int16 relu"),
    # It stops at keepNumDims.
    "FULLY_CONNECTED int8 int4",
    # It has no rule for int16 inputs with these weights.
    *("DEPTHWISE_CONV_2D int16", "DEPTHWISE_CONV_2D int16 dilated"),
    *("DEPTHWISE_CONV_2D int16 int4", "CONV_2D int16 int4"),
}


def numbers(release):
    return [*map(int, release.split("."))]


@pytest.mark.parametrize("name", OPERATORS)
def test_versions(tf, name):
    from tensorflow.lite.python.convert import flatbuffer_to_mlir, mlir_to_flatbuffer

    file = file_of(OPERATORS[name])
    [version], release = versions_in(file)
    [theirs], their_release = versions_in(mlir_to_flatbuffer(flatbuffer_to_mlir(file)))
    if name in UNDERSTATED:
        assert version > theirs
        assert numbers(release) >= numbers(their_release)
    else:
        assert (version, release) == (theirs, max(their_release, "1.14.0", key=numbers))
