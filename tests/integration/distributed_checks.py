"""What test_distributed.py runs in each of two processes. Both draw the same random numbers."""

import copy
import itertools
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_qdq as qdq
from models import (
    Residual,
    assert_state_is,
    calibrate,
    perceptron,
    quantized,
    quantized_graph,
    state_of,
    with_random_statistics,
)
from op_table import DIFFERENTIABLE_OPS, OPS
from support import as_tuple, assert_same_bits, gradients

# After torch_qdq, as users' imports may be.
import torch.distributed.checkpoint as checkpoint  # isort: skip
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict  # isort: skip
from torch.distributed.fsdp import fully_shard  # isort: skip
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)  # isort: skip

from torch.distributed.tensor.debug import CommDebugMode  # isort: skip

OPTIONS = {"learn_ranges": True, "tables": True, "outputs": True}


def whole(result):
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in as_tuple(result)]


def sharded(tensor, mesh, placement):
    # No scatter: gloo has none for 16-bit integers.
    result = distribute_tensor(tensor.detach(), mesh, [placement], src_data_rank=None)
    return result.requires_grad_(tensor.requires_grad)


def gathered(result):
    return [whole(each.double())[0].to(each.dtype) for each in as_tuple(result)]


def ops_match_one_process(rank, mesh, folder):
    groupings = [{}, {"axis": 0}, {"axis": -1}, *({"axis": 1, "block_size": n} for n in (2, 3))]
    for op, grouping, dim in itertools.product([*OPS, DIFFERENTIABLE_OPS[-1]], groupings, [0, 1]):
        for number, sample in enumerate(
            op.samples(op.usual_dtype, (3, 7), **grouping) if op.takes(grouping) else []
        ):
            sample = op.requiring_grad(sample)

            def place(t, is_plain=number % 2, shape=sample.args[0].shape, dim=dim):
                if t.shape == shape:
                    return sharded(t, mesh, Shard(dim))
                return t if is_plain else sharded(t, mesh, Replicate())

            distributed = sample.map(place)
            with CommDebugMode() as communication:
                actual = distributed(op.function)
            expected = sample(op.function)
            assert_same_bits(gathered(actual), expected, sample)

            observes = op.name == "fake_quantize_dynamic" or (
                op.name in ("quantize_and_dequantize", "fake_quantize_float")
                and (len(sample.args) == 1 or "range_given" in sample.kwargs)
            )
            spans_shards = "block_size" not in grouping and grouping.get("axis", 9) not in (
                dim,
                dim - 2,
            )
            cuts_block = dim == 1 and grouping.get("block_size") == 3
            if op.name == "fake_quantize_microscaled":
                cuts_block = dim == grouping.get("axis", -1) % 2
            assert communication.get_total_counts() == (
                (observes and spans_shards) or cuts_block
            ), sample
            if op.differentiable:
                grad = torch.randn_like(expected)
                found = gradients(actual, distributed.args, place(grad))
                for position, wanted in gradients(expected, sample.args, grad).items():
                    precision = {} if wanted.dtype.itemsize > 2 else {"rtol": 0.02, "atol": 2}
                    torch.testing.assert_close(
                        gathered(found[position])[0],
                        wanted,
                        equal_nan=True,
                        **{"rtol": 1e-4, "atol": 1e-4} | precision,
                    )


def whole_microscaled_blocks_stay_on_their_rank(rank, mesh, folder):
    x = torch.randn(3, 32)
    for format, gathers in ("nvfp4", 0), ("mxfp4", 1):
        distributed = sharded(x, mesh, Shard(1))
        with CommDebugMode() as communication:
            actual = qdq.fake_quantize_microscaled(distributed, format=format)
        assert communication.get_total_counts() == gathers
        assert_same_bits(whole(actual), qdq.fake_quantize_microscaled(x, format=format))


def partial_sums_and_empty_shards(rank, mesh, folder):
    x = torch.randn(1, 6)
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    for distributed, axis in itertools.product([halves, sharded(x, mesh, Shard(0))], [None, 0, 1]):
        actual = qdq.quantize_and_dequantize(distributed, num_bits=3, axis=axis)
        assert_same_bits(whole(actual), qdq.quantize_and_dequantize(x, num_bits=3, axis=axis))
    with pytest.raises(ValueError, match="scale must have shape"):
        qdq.quantize_affine(halves, [1.0, 2.0], axis=1)


def calibration_combines_ranks(rank, mesh, folder):
    data = [torch.linspace(0, 1, 999), torch.linspace(0, 10, 999)]
    for method in "minmax", "percentile", "mse":
        ours = calibrate(
            qdq.nn.QuantizeAndDequantize(), *data[rank].split(500 // (rank + 1)), method=method
        )
        alone = calibrate(qdq.nn.QuantizeAndDequantize(), *data, method=method, across_ranks=False)
        assert_state_is(ours, state_of(alone))
    assert calibrate(ours, data[rank]).input_max == 10
    assert calibrate(ours, *data[:rank]).input_max == 1  # Rank 0 has no batch.

    with pytest.raises(
        TypeError if rank else RuntimeError, match=r"batches has a str|another rank"
    ):
        calibrate(ours, "text" if rank else data[1])
    assert ours.input_max == 1


def refinement_combines_ranks(rank, mesh, folder):
    model, mixing = (
        nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)),
        torch.randn(32, 32),
    )
    data = (torch.randn(6, 64, 32) @ mixing).unbind()

    def prepared():
        return calibrate(qdq.prepare(model, weights="iq4_nl"), *data)

    alone = qdq.refine(prepared(), data, across_ranks=False)
    assert "0.refinement.offsets" in alone.state_dict()
    for shares in (data[:2], data[2:]), ((), data):
        assert_state_is(qdq.refine(prepared(), iter(shares[rank])), state_of(alone))

    # As when another kind of machine sums in another order.
    methods = ["scale_search", "smoothquant"][rank]
    expected = qdq.refine(prepared(), data, methods="scale_search", across_ranks=False)
    ours = qdq.refine(prepared(), (data[:3], data[3:])[rank], methods=methods)
    assert_state_is(ours, state_of(expected))

    def forward(model, batch):
        return model(batch) if rank else 1 / 0

    with pytest.raises((RuntimeError, ZeroDivisionError), match=r"by zero|another rank"):
        qdq.refine(ours, data, forward=forward)
    assert_state_is(ours, state_of(expected))


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


def with_fsdp(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def training_matches_one_process(rank, mesh, folder):
    x = torch.randn(16, 8)
    model, ours = quantized(perceptron(nn.Tanh), x, **OPTIONS), x.chunk(2)[rank]
    expected = list(trained(copy.deepcopy(model), x).parameters())
    for wrapped in (
        nn.parallel.DistributedDataParallel(copy.deepcopy(model)),
        with_fsdp(model, mesh),
    ):
        calibrate(wrapped, ours)
        torch.testing.assert_close(whole([*trained(wrapped, ours).parameters()]), expected)
    with pytest.raises(ValueError, match="sharded by FSDP"):
        qdq.refine(wrapped, [ours])


def graph_trains_as_in_one_process(rank, mesh, folder):
    x, model = torch.randn(8, 3, 8, 8), with_random_statistics(Residual())
    model, ours = quantized_graph(model, x, learn_ranges=True).train(), x.chunk(2)[rank]
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    calibrate(wrapped, ours)
    torch.testing.assert_close(
        [*trained(wrapped, ours).parameters()], [*trained(model, x).parameters()]
    )


def checkpoint_round_trips(rank, mesh, folder):
    x = torch.randn(16, 8)
    model = trained(with_fsdp(quantized(perceptron(nn.Tanh), x, **OPTIONS), mesh), x)
    checkpoint.save(get_model_state_dict(model), checkpoint_id=folder / "checkpoint")
    for wrap in with_fsdp, lambda model, mesh: model:
        fresh = wrap(qdq.prepare(perceptron(nn.Tanh), **OPTIONS), mesh)
        state = get_model_state_dict(fresh)
        checkpoint.load(state, checkpoint_id=folder / "checkpoint")
        set_model_state_dict(fresh, state)
        assert_same_bits(fresh(x), model(x))


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(minutes=2), rank=rank, world_size=2
    )
    mesh = init_device_mesh("cpu", (2,))
    for check in [
        ops_match_one_process,
        whole_microscaled_blocks_stay_on_their_rank,
        partial_sums_and_empty_shards,
        calibration_combines_ranks,
        refinement_combines_ranks,
        training_matches_one_process,
        graph_trains_as_in_one_process,
        checkpoint_round_trips,
    ]:
        torch.manual_seed(0)
        check(rank, mesh, folder)
        print(check.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
