"""What detectors have: a camera's bytes, writes into slices, unlike parts in a row, and ranks."""

import pytest
import torch
from torch import nn

import torch_qdq as qdq
from litert_support import assert_exact, interpreter_for, op_names, undelegated
from litert_support import run as run_litert
from models import Forward, calibrate, quantized_graph
from networks import settle_norms
from onnx_support import onnx
from onnx_support import run as run_onnx
from support import assert_same_bits
from torch_qdq.export.onnx import check as onnx_check
from yolo import Detector

each_target = pytest.mark.parametrize("target", ["litert", "onnxruntime"])


def deployed(quantized, path, x, **options):
    """Exports with the check on, and runs the file."""
    if quantized.target_name == "litert":
        qdq.export_litert(quantized, x, path, **options)
        return run_litert(path, "litert", x)
    qdq.export_onnx(quantized, x, path, **options)
    return run_onnx(path, x)


def pixels(count, size=8):
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8)


@pytest.mark.long
@each_target
def test_from_bytes_to_the_best_boxes(target, path):
    x = pixels(8, 32)
    model = settle_norms(Detector(4), x)
    quantized = quantized_graph(model, x, target=target)
    (best,) = deployed(quantized, path, x)
    assert_same_bits([best], [qdq.convert(quantized)(x)])
    assert (best[..., 4:].amax(2) - model(x)[..., 4:].amax(2)).abs().mean() < 0.02


def unlike_parts(then):
    def forward(m, x):
        return then(m, torch.cat([m.boxes(x).sigmoid() * 640, m.scores(x).sigmoid()], 1))

    layers = {name: nn.Conv1d(4, 4, 1) for name in ("boxes", "scores")}
    model = Forward(forward, mix=nn.Conv1d(8, 2, 1, groups=2), **layers)
    model.mix.weight.data[0] /= 640
    return model.requires_grad_(False)


AFTER_THE_PARTS = {
    "output": lambda m, y: y,
    "slices": lambda m, y: y[:, 4:] * y.flip(1)[:, :4],
    "layer": lambda m, y: m.mix(y),
}


@pytest.mark.long
@each_target
@pytest.mark.parametrize("then", AFTER_THE_PARTS)
def test_unlike_parts_share_no_grid(then, target, path):
    model, x = unlike_parts(AFTER_THE_PARTS[then]), torch.randn(16, 4, 8)
    quantized = quantized_graph(model, x, target=target)
    integer = qdq.convert(quantized)
    assert "too unlike" in dict(integer.float_ops)["cat"]
    for actual in quantized(x), integer(x), *deployed(quantized, path, x):
        assert (actual - model(x))[:, -1].abs().max() < 0.02


def _in_place(y):
    y = y.clone()
    y[:, :4] = y[:, :4] * 640
    return y


@each_target
@pytest.mark.parametrize(
    "decode",
    [
        lambda y: torch.cat([y[:, :4] * 640, y[:, 4:]], 1),
        lambda y: y * torch.tensor([640.0] * 4 + [1] * 2)[:, None],
        _in_place,
    ],
)
def test_scores_keep_their_precision_wherever_they_meet_boxes(decode, target):
    def forward(m, x):
        return torch.cat([decode(each(x).sigmoid()) for each in m.levels], 2).clamp(min=0)

    levels = nn.ModuleList(nn.Conv1d(3, 6, size) for size in (1, 2))
    model, x = Forward(forward, levels=levels), torch.randn(16, 3, 8)
    quantized = quantized_graph(model, x, target=target)
    for each in quantized, qdq.convert(quantized):
        assert (each(x) - model(x))[:, 4:].abs().max() < 0.02


def test_scores_alone_stay_on_a_grid_if_a_class_never_comes_up():
    model = Forward(lambda m, x: torch.cat([m.head(x).sigmoid()] * 2, 1), head=nn.Linear(4, 3))
    model.head.bias.data[0] = -9
    assert qdq.convert(quantized_graph(model, torch.randn(8, 4))).float_ops == []


@each_target
def test_the_state_says_whether_parts_are_apart(target):
    model, x = unlike_parts(AFTER_THE_PARTS["output"]), torch.randn(16, 4, 8)
    quantized, fresh = (qdq.prepare_graph(model, x, target=target) for _ in range(2))
    state = calibrate(quantized, x).state_dict()
    old = {k: v.clone() for k, v in state.items() if not k.endswith(".apart")}
    fresh.to("meta").load_state_dict(old, assign=True)
    assert not fresh(x)[:, 4:].any()  # As format 0.2 computed.
    fresh.load_state_dict(state)
    qdq.report(qdq.refine(quantized, [x], methods="bias_correction"), [x])
    assert (fresh(x) - quantized(x))[:, 4:].abs().max() < 0.02
    quantized.boxes.bias.data -= 7  # Its values are now as small as the scores.
    assert "cat" not in dict(qdq.convert(calibrate(quantized, x)).float_ops)


def _strided(y):
    y[:, 1::2] = y[:, ::2].sigmoid()
    return y


def _through_views(y):
    rows, first = y.transpose(1, 2), y[:, 0]
    rows[:, 1:3, 1:3] += 2
    y[:, 0].mul_(3)
    y[..., -1] = 0.5
    return y, rows * 2, first + 1


def _into_a_new_tensor(y):
    corners = torch.empty_like(y)
    corners[:, :2], corners[:, 2:] = y[:, :2] - y[:, 2:] / 2, y[:, :2] + y[:, 2:] / 2
    return corners


def _of_a_permutation(y):
    y = y.transpose(1, 2).contiguous().sigmoid()
    y[..., :2] *= 8
    return y.view(y.size(0), -1)


def _into_halves(y):
    left, right = y[:, :2], y.narrow(1, 2, 2)
    left.relu_()
    right -= left
    return y, right


@pytest.mark.parametrize(
    "write", [_strided, _through_views, _into_a_new_tensor, _into_halves, _of_a_permutation]
)
def test_writes_in_place_for_litert(write, tflite):
    model, x = (
        nn.Sequential(nn.Conv1d(4, 4, 1), Forward(lambda m, y: write(y))),
        torch.randn(3, 4, 5),
    )
    quantized = quantized_graph(model, x, target="litert")
    qdq.export_litert(quantized, x, tflite, verify=False)
    expected = qdq.convert(quantized)(x)
    expected = [expected] if isinstance(expected, torch.Tensor) else list(expected)
    torch.testing.assert_close(run_litert(tflite, "litert", x), expected)


def ranking(rank, target):
    """With so few codes, most values are equal."""
    model = nn.Sequential(nn.Conv1d(2, 40, 1), Forward(lambda m, y: rank(y)))
    x = torch.randn(8, 2, 6)
    return quantized_graph(model, x, target=target, activations=3), x


@pytest.mark.long
@each_target
@pytest.mark.parametrize(
    "rank",
    [
        lambda y: (*y.topk(7, 1), y.argmax(1)),
        lambda y: (*y.topk(3, largest=False), *y.softmax(0).log().max(1)),
    ],
)
def test_equal_values_are_ranked_as_the_runtime_does(rank, target, path):
    quantized, x = ranking(rank, target)
    assert_same_bits(deployed(quantized, path, x)[:2], qdq.convert(quantized)(x)[:2])


@pytest.mark.long
def test_a_file_that_picks_other_values_is_refused(path, monkeypatch):
    quantized, x = ranking(lambda y: y.topk(7, 1).indices, "onnxruntime")
    run_file = onnx_check._run_file

    def shifted(*call):
        return [(t + 1) % 40 if t.dtype == torch.int64 else t for t in run_file(*call)]

    monkeypatch.setattr(onnx_check, "_run_file", shifted)
    with pytest.raises(RuntimeError, match="diverges from the simulation at 'topk'"):
        qdq.export_onnx(quantized, x, path)


@pytest.mark.long
@each_target
def test_the_check_tells_choices_from_other_extremes(target, path):
    def rank(y):
        best = y.flatten(1).topk(3).indices
        return (
            (y > 0).int().max(),
            (y > 0).int().max(1)[0],
            y.argmax(),
            best // 6,
            y.exp().cumsum(1),
        )

    quantized, x = ranking(rank, target)
    assert deployed(quantized, path, x)[3].equal(qdq.convert(quantized)(x)[3])


def test_bytes_that_are_averaged_get_a_finer_grid():
    model = nn.Sequential(Forward(lambda m, x: x.float()), nn.AvgPool2d(4), nn.Conv2d(1, 2, 1))
    masks = torch.randint(2, (8, 1, 8, 8), dtype=torch.uint8)
    torch.testing.assert_close(
        quantized_graph(model, masks, target="litert")(masks), model(masks), atol=0.02, rtol=0
    )


def camera(normalize):
    def forward(m, x):
        return m.conv(normalize(m, x.permute(0, 3, 1, 2).float()))

    model = Forward(forward, conv=nn.Conv2d(3, 4, 3, 2, 1))
    model.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
    model.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
    return model.requires_grad_(False)


def test_bytes_over_255_are_a_grid_whatever_calibration_saw(tflite):
    x = pixels(4)
    quantized = quantized_graph(camera(lambda m, x: x / 255), x // 2, target="litert")
    codes = assert_exact(quantized, tflite, x).tensors(x)["div"].codes
    assert (codes.int() + 128).equal(x.permute(0, 3, 1, 2).int())
    assert undelegated(tflite) == []
    assert "TRANSPOSE" not in op_names(tflite)[:-2]


@pytest.mark.long
@each_target
@pytest.mark.parametrize(
    "normalize", [lambda m, x: (x / 255 - m.mean) / m.std, lambda m, x: x / 127.5 - 1]
)
def test_normalized_bytes(normalize, target, path):
    model, x = camera(normalize), pixels(8)
    (actual,) = deployed(quantized_graph(model, x, target=target), path, x)
    assert (actual - model(x)).abs().max() < 0.05
    assert target != "litert" or undelegated(path) == []


@pytest.mark.long
@each_target
@pytest.mark.parametrize("normalize", [lambda m, x: (x - m.mean) / m.std, lambda m, x: x[:, :, 1:]])
def test_integer_io_of_an_input_that_is_changed_first(normalize, target, path):
    model, x = camera(normalize), pixels(8) / 255
    quantized = quantized_graph(model, x, target=target)
    if target == "litert":
        qdq.export_litert(quantized, x, path, integer_io=True)
        ends = interpreter_for(path).get_input_details(), interpreter_for(path).get_output_details()
        (into, out), dtype = (each[0]["quantization"] for each in ends), torch.int8
    else:
        qdq.export_onnx(quantized, x, path, integer_io=True)
        onnx.checker.check_model(path, full_check=True)
        grids = onnx_check.grids_in({p.key: p.value for p in onnx.load(path).metadata_props})
        (into, out), dtype = ((each.scale, each.zero_point) for each in grids.values()), torch.uint8
    codes = qdq.quantize_affine(x, *into, dtype)
    (found,) = run_litert(path, target, codes) if target == "litert" else run_onnx(path, codes)
    assert found.dtype == dtype
    assert (qdq.dequantize_affine(found, *out) - model(x)).abs().max() < 0.05


@pytest.mark.long
def test_integer_io_refuses_unlike_channels(path):
    model, x = (
        camera(lambda m, x: x / m.std ** torch.arange(0, 6, 2).view(3, 1, 1)),
        pixels(8) / 255,
    )
    with pytest.raises(ValueError, match="integer_io=True needs one grid for each float input"):
        qdq.export_onnx(quantized_graph(model, x), x, path, integer_io=True)
    assert not path.exists()
