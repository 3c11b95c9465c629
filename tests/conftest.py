import contextlib
from unittest import mock

import pytest
import torch

import stand_in
from arm_host import as_arm_host
from support import DEVICES, ROOT
from torch_qdq.targets import TARGETS


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [torch.device(each) for each in DEVICES], ids=DEVICES)


@pytest.fixture(autouse=True)
def _seeded_and_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _targets_restored():
    with mock.patch.dict(TARGETS):
        yield


@pytest.fixture(autouse=True, scope="session")
def _host(pytestconfig):
    with as_arm_host() if pytestconfig.getoption("as_arm_host") else contextlib.nullcontext():
        yield


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    # Cached graphs are not keyed on our gradient formulas or fake kernels.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


OPT_IN_MARKS = {
    "slow": "takes minutes or gigabytes",
    "exhaustive": "takes too long for CI",
    "emulated": "needs qemu and a cross compiler",
    "arm": "needs qemu and `make arm-root`, or an Arm machine",
    "peers": "needs TensorFlow, LiteRT and ONNX Runtime",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that take seconds")
    parser.addoption("--as-arm-host", action="store_true", help="use the runtimes' Arm builds")
    parser.addoption("--stand-in", action="store_true", help="test a device that has no kernels")
    for mark in OPT_IN_MARKS:
        parser.addoption(f"--{mark}", action="store_true", help=f"also run the tests marked {mark}")


def pytest_configure(config):
    if config.getoption("stand_in"):
        stand_in.load(ROOT / "build" / f"stand-in-{torch.__version__}")
        DEVICES[:] = [stand_in.NAME]
    config.addinivalue_line("markers", "long: takes seconds, so `make test-quick` leaves it out")
    for mark, reason in OPT_IN_MARKS.items():
        config.addinivalue_line("markers", f"{mark}: {reason}, so it runs only with --{mark}")


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(config, items):
    def is_long(item):
        return item.get_closest_marker("long")

    for item in items:
        if "fresh_compiler" in item.fixturenames:
            item.add_marker("long")
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_long(item)])
        items[:] = [item for item in items if not is_long(item)]


def pytest_runtest_setup(item):
    for mark, reason in OPT_IN_MARKS.items():
        if item.get_closest_marker(mark) and not item.config.getoption(mark):
            pytest.skip(f"{reason}; pass --{mark} to run it")
