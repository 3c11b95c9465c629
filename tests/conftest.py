import pytest
import torch

from support import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seeded_and_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # Cached graphs are not keyed on our gradient formulas or fake kernels.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes or gigabytes; pass --slow to run it")
