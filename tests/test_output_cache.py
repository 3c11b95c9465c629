"""Large outputs come from a cache, and are ordinary tensors all the same."""

import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_qdq as qdq
from support import assert_same_bits
from torch_qdq import output_cache

MIB = 2**20

pytestmark = pytest.mark.skipif(
    "libasan" in os.environ.get("LD_PRELOAD", ""), reason="a build with ASan has no cache"
)


@pytest.fixture(autouse=True)
def _empty_and_with_its_limit_restored():
    limit = output_cache.limit()
    gc.collect()  # Or an earlier test's tensor could be freed into the cache meanwhile.
    output_cache.empty()
    yield
    output_cache.set_limit(limit)


@pytest.fixture(scope="module")
def codes():
    return torch.randint(-128, 128, (20 * MIB,), dtype=torch.int8)


def output_of(codes, mebibytes, scale=0.5):
    return qdq.dequantize_affine(codes[: int(mebibytes * MIB / 4)], scale)


def test_freed_buffer_is_reused_and_a_live_one_is_not(codes):
    assert output_cache.limit() == 256 * MIB
    first, second = output_of(codes, 8), output_of(codes, 8)
    address = first.data_ptr()
    assert (second.data_ptr() != address, output_cache.size()) == (True, 0)
    view = first[5:]
    del first
    assert output_cache.size() == 0
    del view
    assert output_cache.size() == 8 * MIB
    assert output_of(codes, 4).data_ptr() != address
    assert output_of(codes, 7.5).data_ptr() == address


def test_limit_can_be_changed_and_the_cache_emptied_or_turned_off(codes):
    for size in 4, 8, 16:
        output_of(codes, size)
    output_cache.set_limit(24 * MIB)
    assert output_cache.size() == 24 * MIB
    output_cache.empty()
    assert output_cache.size() == 0
    output_cache.set_limit(0)
    for size in 8, 40:
        assert_same_bits(output_of(codes, size), codes[: size * MIB // 4] * 0.5)
    assert output_cache.size() == 0


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (2**64, ValueError), (1e9, TypeError)]
)
def test_bad_limit(value, error):
    with pytest.raises(error, match="max_bytes must be"):
        output_cache.set_limit(value)
    assert output_cache.limit() == 256 * MIB


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_mixed_sizes_stay_within_the_limit(codes):
    sizes, before, most = random.Random(0), resident_bytes(), 0
    for _ in range(1000):
        output = output_of(codes, sizes.uniform(4, 80))
        assert output[-1] == codes[len(output) - 1] * 0.5
        del output
        most = max(most, resident_bytes() - before)
    print(f"At most {most / MIB:.1f} MiB more were resident")
    assert most <= output_cache.limit() + 2 * MIB  # For Python's own.


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t.resize_(2 * len(t))[: len(t) // 2],
        lambda t: t.share_memory_(),
        lambda t: torch._lazy_clone(t).add_(0),
        lambda t: torch.from_numpy(t.numpy()),
    ],
    ids=["resize", "share", "copy_on_write", "numpy"],
)
def test_output_is_an_ordinary_tensor(use, codes):
    output = output_of(codes, 5)
    assert output.untyped_storage().nbytes() == 5 * MIB
    used = use(output)
    del output
    output_of(codes, 5, scale=3.0)
    assert used.equal(codes[: len(used)] * 0.5)


def test_profiler_sees_it(codes):
    with torch.profiler.profile(profile_memory=True) as profile:
        output_of(codes, 8)
    usage = [each.cpu_memory_usage for each in profile.events()]
    assert (min(usage), max(usage)) == (-8 * MIB, 8 * MIB)


def test_threads_get_buffers_of_their_own(codes):
    def is_right(scale):
        return output_of(codes, 4, scale).equal(codes[:MIB] * scale)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, map(float, range(1, 200))))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_while_another_thread_allocates(codes):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    kept, stop = output_of(codes, 4), threading.Event()

    def churn():
        while not stop.is_set():
            output_of(codes, 4)
            output_cache.empty()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(churn)
        statuses = []
        for _ in range(10):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                is_right = kept.equal(output_of(codes, 4))
                del kept
                output_of(codes, 4, scale=9.0)
                os._exit(0 if is_right else 1)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
    assert statuses == [0] * 10
    assert kept.equal(codes[:MIB] * 0.5)
