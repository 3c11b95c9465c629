"""What only a GPU can show. The other files cover values, through the `device` fixture."""

import pytest
import torch

import torch_qdq as qdq
from device_checks import BAD_DEVICE_PARAMETERS
from layout_table import LARGE, each_layout, samples_in
from op_table import Sample, each_op, random_data
from support import DEVICES, ROOT, as_tuple, assert_same_bits, gradients, run_python, to_device

needs_gpu = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU and the CUDA build")
each_place = pytest.mark.parametrize("parameters_on", ["cuda", "cpu"])

# A whole run, a sliced reduction over runs, and one over columns.
LAYOUTS = ["short_last_block", "long_tensor", "three_columns"]


def waitless_samples(op, dtype, parameters_on):
    data_count = 2 if op.name == "numeric_verify" else 1
    for layout in LAYOUTS:
        for sample in samples_in(layout, op, dtype):
            if op.name != "numeric_verify" or sample.kwargs.get("debug_mode"):
                data, parameters = sample.args[:data_count], sample.args[data_count:]
                args = to_device(data, "cuda") + to_device(parameters, parameters_on)
                yield Sample(args, to_device(sample.kwargs, parameters_on))


def on_cpu(op, sample):
    return Sample(*to_device((sample.args, sample.kwargs), "cpu"))(op.function)


@needs_gpu
@each_op()
@each_layout(LARGE)
def test_same_bits_as_the_cpu(op, dtype, layout):
    for sample in samples_in(layout, op, dtype):
        assert_same_bits(sample.to("cuda")(op.function), sample(op.function), sample)


@needs_gpu
@each_op()
@each_place
def test_runs_on_the_current_stream(op, dtype, parameters_on):
    stream = torch.cuda.Stream()
    for sample in waitless_samples(op, dtype, parameters_on):
        late_input = torch.zeros_like(sample.args[0])
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)  # A kernel on another stream would see the zeros.
            late_input.copy_(sample.args[0])
            output = op.function(late_input, *sample.args[1:], **sample.kwargs)
        stream.synchronize()
        assert_same_bits(output, on_cpu(op, sample), sample)


@needs_gpu
@each_op()
@each_place
def test_graph_capture_and_replay(op, dtype, parameters_on):
    for sample in waitless_samples(op, dtype, parameters_on):
        sample(op.function)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = sample(op.function)
        sample.args[0].copy_(random_data(sample.args[0].shape, dtype))
        graph.replay()
        assert_same_bits(output, on_cpu(op, sample), sample)


@needs_gpu
@each_op()
@each_place
def test_nothing_waits_for_the_gpu(op, dtype, parameters_on):
    samples = list(waitless_samples(op, dtype, parameters_on))
    # The gradient of a CPU parameter has to come back, so it is left out.
    has_backward = op.differentiable and parameters_on == "cuda"
    torch.cuda.set_sync_debug_mode("error")
    try:
        for sample in map(op.requiring_grad, samples) if has_backward else samples:
            output = as_tuple(sample(op.function))[0]
            assert output.is_cuda
            if has_backward:
                assert gradients(output, sample.args, torch.ones_like(output))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("words", BAD_DEVICE_PARAMETERS)
def test_device_side_assertion(words):
    # In another process, as it leaves CUDA unusable.
    call = f"BAD_DEVICE_PARAMETERS[{words!r}]('cuda').cpu()"
    helpers = str(ROOT / "tests" / "helpers")
    program = f"import sys; sys.path.append({helpers!r}); from device_checks import *; "
    result = run_python("-c", program + call)
    assert "device-side assert" in result.stderr
    assert words in result.stdout + result.stderr


@needs_gpu
def test_inductors_cuda_graphs_follow_host_parameters(fresh_compiler):
    compiled = torch.compile(qdq.fake_quantize_affine, mode="reduce-overhead")
    x = torch.randn(1000, device="cuda")
    for step in range(1, 9):
        parameters = torch.tensor(step / 10), step
        assert_same_bits(compiled(x, *parameters), qdq.fake_quantize_affine(x, *parameters))


@needs_gpu
def test_host_parameters_are_checked_on_the_host():
    x = torch.ones(2, device="cuda")
    with pytest.raises(ValueError, match="scale must be positive"):
        qdq.fake_quantize_affine(x, [1, 0], axis=0)
    with pytest.raises(ValueError, match="input_max must be finite"):
        qdq.quantize_and_dequantize(x, x[0], float("nan"))


@needs_gpu
def test_devices_that_do_not_go_together():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="scale must be on the CPU or on the input's device"):
        qdq.fake_quantize_affine(x, x[0].cuda())
    with pytest.raises(ValueError, match="reference must be on the input's device"):
        qdq.numeric_verify(x.half().cuda(), x)


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_on_another_gpu():
    x = torch.randn(300, 300)
    result = qdq.quantize_and_dequantize(x.to("cuda:1"))
    assert result.device == torch.device("cuda:1")
    assert_same_bits(result, qdq.quantize_and_dequantize(x))
