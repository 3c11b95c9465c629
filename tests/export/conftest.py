import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def tflite(tmp_path):
    return tmp_path / "model.tflite"
