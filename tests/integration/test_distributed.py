"""Two gloo processes on the loopback interface, against the results of one."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import ROOT, run_python

pytestmark = pytest.mark.skipif(
    not torch.distributed.is_available(), reason="needs torch.distributed"
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"

    def run(rank):
        script = ROOT / "tests" / "integration" / "distributed_checks.py"
        helpers = os.pathsep.join(sys.path)
        environment = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
        return run_python(script, rank, folder, PYTHONPATH=helpers, **environment)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


@pytest.mark.parametrize(
    "check",
    [
        "ops_match_one_process",
        "whole_microscaled_blocks_stay_on_their_rank",
        "partial_sums_and_empty_shards",
        "calibration_combines_ranks",
        "refinement_combines_ranks",
        "training_matches_one_process",
        "graph_trains_as_in_one_process",
        "checkpoint_round_trips",
    ],
)
@pytest.mark.long
def test_on_two_ranks(check, ranks):
    assert all(check in rank.stdout for rank in ranks), "\n".join(
        rank.stderr[-3000:] for rank in ranks
    )
