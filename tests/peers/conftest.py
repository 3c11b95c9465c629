import os

import pytest

# With oneDNN, TensorFlow's uint8 MIN_FIRST is another kernel, which can be one code away.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def runtimes():
    import runtimes

    return runtimes
