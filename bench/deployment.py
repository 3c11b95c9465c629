"""Compares our ONNX files with those of ONNX Runtime's own quantizers. Prints Markdown."""

import argparse
import collections
import copy
import logging
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from torch import Tensor, nn

import torch_qdq as qdq
from onnx_peers import Batch, Peers, export_float, feed
from timing import time_in_turns

sys.path.append(str(Path(__file__).parent.parent / "examples"))

RESNET = "microsoft/resnet-50"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = 128
BLOCK_SIZE = 32
JITTER = 0.02  # Of each weight. Enough to round it anew, and to leave the model much as it was.

Writer = Callable[[nn.Module, Path], dict[str, Path]]  # A model's files, by their titles.

FREE = torch.export.Dim.DYNAMIC
IMAGE_SHAPES = {"pixel_values": {0: FREE}}
TEXT_SHAPES = {name: {0: FREE, 1: FREE} for name in ("input_ids", "attention_mask")}

# For each weight type, our bits and the options of export_onnx that choose it.
OUR_WEIGHT_TYPES: dict[str, tuple[int, dict[str, Any]]] = {
    "int8": (8, {"cpu": "vnni"}),
    "uint8": (8, {}),
    "7-bit": (7, {}),
}

DYNAMIC_RANGES = {
    "per tensor": qdq.ActivationSpec(dynamic=True),
    "per token": qdq.ActivationSpec(per_token=True),
}

SUBJECTS = ["The plot", "The acting", "Its music", "The ending", "The dialogue", "Every scene"]
VERBS = ["is", "seems", "turns out", "is at times", "feels", "remains"]
VERDICTS = ["moving", "dull", "clever", "lovely", "fresh and funny", "too long", "fine", "flat"]


def load_resnet(images: list[Path]) -> tuple[nn.Module, list[Batch], list[Batch]]:
    """The model, 32 images to calibrate on, and 64 others."""
    from hugging_face import load

    torch.manual_seed(0)
    model, tensors = load(RESNET, images, 24)
    batches = [{"pixel_values": each} for each in tensors]
    return model, batches[:8], batches[8:]


def load_distilbert() -> tuple[nn.Module, Batch, list[Batch]]:
    """The model, an example to trace, and 48 reviews. Mixed ones keep it from being sure."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    choose = random.Random(0).choice

    def reviews(count: int) -> Batch:
        texts = [
            " ".join(f"{choose(SUBJECTS)} {choose(VERBS)} {choose(VERDICTS)}." for _ in range(32))
            for _ in range(count)
        ]
        tokens = tokenizer(texts, truncation=True, max_length=TOKENS, return_tensors="pt")
        return {name: tokens[name] for name in TEXT_SHAPES}

    # One to a call, as when serving, since a dynamic range spans the whole call.
    return model.float().eval(), reviews(2), [reviews(1) for _ in range(48)]


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    rule = ["---", *["---:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]
    print(f"### {title}", "", *lines, "", sep="\n", flush=True)


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def logits_of(session: onnxruntime.InferenceSession, test: list[Batch]) -> Tensor:
    return torch.cat([torch.from_numpy(session.run(None, feed(batch))[0]) for batch in test])


def distances(logits: Tensor, in_float: Tensor) -> list[float]:
    """The KL divergence, and the root mean square of the difference."""
    actual, expected = (each.double().log_softmax(1) for each in (logits, in_float))
    divergence = nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
    return [float(divergence), float((logits - in_float).square().mean().sqrt())]


def compare(title: str, files: dict[str, Path], test: list[Batch]) -> None:
    """Prints each file's size, its time for one sample, and its distance from the first file."""
    sessions = [open_session(path) for path in files.values()]
    one_sample = feed({name: tensor[:1] for name, tensor in test[0].items()})
    times = time_in_turns([partial(each.run, None, one_sample) for each in sessions], 21, 0.1)
    logits, rows = [logits_of(session, test) for session in sessions], []
    for (name, path), seconds, y in zip(files.items(), times, logits, strict=True):
        costs = f"{path.stat().st_size / 1e6:.1f}", f"{seconds * 1e3:.1f}"
        errors = (f"{each:.3f}" for each in distances(y, logits[0]))
        same = int((y.argmax(1) == logits[0].argmax(1)).sum())
        rows.append([name, *costs, *errors, f"{same} of {len(y)}"])
    print_table(title, ["File", "MB", "ms", "KL from float", "Logit RMS", "Same prediction"], rows)


def compare_draws(
    title: str, model: nn.Module, write: Writer, test: list[Batch], folder: Path, draws: int
) -> None:
    """One file's distance from float is mostly the luck of its roundings, so this draws many."""
    found = collections.defaultdict(list)
    for seed in range(draws):
        torch.manual_seed(seed)
        moved = copy.deepcopy(model)
        for weight in (each for each in moved.parameters() if each.dim() > 1):
            weight.data *= 1 + JITTER * torch.randn_like(weight)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            files = write(moved, Path(temporary))
            in_float = logits_of(open_session(files.pop("Float")), test)
            for name, path in files.items():
                found[name].append(distances(logits_of(open_session(path), test), in_float))
    rows = [
        [name, *(f"{x.mean():.3f} ± {x.std() / draws**0.5:.3f}" for x in torch.tensor(each).T)]
        for name, each in found.items()
    ]
    print_table(f"{title}, mean of {draws} draws", ["File", "KL from float", "Logit RMS"], rows)


def export_ours(quantized: nn.Module, example: Batch, path: Path, **options: Any) -> Path:
    qdq.export_onnx(quantized, example, path, **options)
    return path


def resnet_files(
    model: nn.Module, folder: Path, calibration: list[Batch], types: Iterable[str], **checks: bool
) -> dict[str, Path]:
    example = calibration[0]
    peers = Peers(model, example, IMAGE_SHAPES, folder / "resnet")
    files = {"Float": peers.float_file}
    for weights in types:
        bits, options = OUR_WEIGHT_TYPES[weights]
        files[f"`quantize_static`, {weights}"] = peers.static(weights, calibration)
        quantized = qdq.calibrate(qdq.prepare_graph(model, example, weights=bits), calibration)
        path = peers.folder / f"ours-{weights}.onnx"
        files[f"Ours, {weights}"] = export_ours(quantized, example, path, **options, **checks)
    return files


def resnet(folder: Path, images: list[Path]) -> None:
    model, calibration, test = load_resnet(images)
    compare(
        "ResNet-50, one image", resnet_files(model, folder, calibration, OUR_WEIGHT_TYPES), test
    )


def distilbert_files(
    model: nn.Module,
    folder: Path,
    example: Batch,
    types: Iterable[str],
    ranges: Iterable[str],
    **checks: bool,
) -> dict[str, Path]:
    peers = Peers(model, example, TEXT_SHAPES, folder / "distilbert")
    files = {"Float": peers.float_file}
    for weights in types:
        bits, options = OUR_WEIGHT_TYPES[weights]
        files[f"`quantize_dynamic`, {weights}"] = peers.dynamic(weights)
        for name in ranges:
            spec, path = DYNAMIC_RANGES[name], peers.folder / f"ours-{weights}-{name}.onnx"
            quantized = qdq.prepare(model, weights=bits, activations=spec, embeddings=True)
            files[f"Ours, {weights}, {name}"] = export_ours(
                quantized, example, path, dynamic_shapes=TEXT_SHAPES, **options, **checks
            )
    return files


def distilbert(folder: Path) -> None:
    model, example, test = load_distilbert()
    files = distilbert_files(model, folder, example, OUR_WEIGHT_TYPES, DYNAMIC_RANGES)
    compare(f"DistilBERT, {TOKENS} tokens", files, test)


def spread(folder: Path, images: list[Path], draws: int) -> None:
    options: dict[str, Any] = {"types": ["uint8", "7-bit"], "verify": False}  # int8 may saturate.
    model, calibration, test = load_resnet(images)
    write = partial(resnet_files, calibration=calibration, **options)
    compare_draws("ResNet-50", model, write, test, folder, draws)
    model, example, test = load_distilbert()
    write = partial(distilbert_files, example=example, ranges=["per tensor"], **options)
    compare_draws("DistilBERT", model, write, test, folder, draws)


def four_bit(folder: Path) -> None:
    model, example, test = load_distilbert()
    peers = Peers(model, example, TEXT_SHAPES, folder / "distilbert")
    files = {"Float": peers.float_file, "`MatMulNBitsQuantizer`": peers.four_bit(BLOCK_SIZE)}
    weights = qdq.WeightSpec(4, block_size=BLOCK_SIZE)
    quantized = qdq.prepare(model, weights=weights, activations=None)
    path = peers.folder / "ours-four-bit.onnx"
    files["Ours"] = export_ours(quantized, example, path, dynamic_shapes=TEXT_SHAPES)
    compare(f"DistilBERT with 4-bit weights in blocks of {BLOCK_SIZE}", files, test)


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def workflow_rows(model: nn.Module, batches: list[Batch], folder: Path) -> list[list[str]]:
    example, path = batches[0], folder / "workflow.onnx"

    def trace_and_run() -> None:
        traced = torch.export.export(model, (), example, dynamic_shapes=IMAGE_SHAPES).module()
        with torch.no_grad():
            for batch in batches:
                traced(**batch)

    def row(step: str, in_float: float, ours: float) -> list[str]:
        return [step, f"{in_float:.1f}", f"{ours:.1f}", f"{ours / in_float:.2f}"]

    _, tracing = timed(trace_and_run)
    quantized, preparing = timed(lambda: qdq.calibrate(qdq.prepare_graph(model, example), batches))
    _, float_export = timed(lambda: export_float(model, example, path, IMAGE_SHAPES))
    _, our_export = timed(lambda: qdq.export_onnx(quantized, example, path))
    return [
        row("Trace and run 32 images; ours prepares and calibrates", tracing, preparing),
        row("Export to ONNX; ours checks the file too", float_export, our_export),
    ]


def workflow(folder: Path, images: list[Path]) -> None:
    model, calibration, _ = load_resnet(images)
    # A tiny model goes first, so that neither side pays for imports.
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    workflow_rows(transformers.ResNetForImageClassification(config).eval(), calibration[:1], folder)
    rows = workflow_rows(model, calibration, folder)
    print_table("Quantizing ResNet-50", ["Step", "Float, s", "Ours, s", "Ratio"], rows)


def main() -> None:
    sections: dict[str, Callable[[Path], None]] = {
        "resnet": lambda folder: resnet(folder, arguments.images),
        "distilbert": distilbert,
        "four-bit": four_bit,
        "workflow": lambda folder: workflow(folder, arguments.images),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(sections)}; the default is all")
    parser.add_argument(
        "--draws", type=int, help="instead, averages the distances over this many roundings"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--images", type=Path, nargs="+", default=[], help="the default is crops of two photos"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keeps the files, and reuses the float and peer ones: empty it if --images changes",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in sections]:
        parser.error(f"{unknown[0]} is none of the sections: {', '.join(sections)}")
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    if arguments.draws is not None and (arguments.draws < 2 or arguments.sections):
        parser.error("--draws must be at least 2, and takes no sections")

    torch.set_num_threads(arguments.threads)
    logging.disable(logging.INFO)  # The peers log a line for each node.
    print(f"ONNX Runtime {onnxruntime.__version__}, threads: {arguments.threads}", end="\n\n")
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        if arguments.draws:
            spread(folder, arguments.images, arguments.draws)
        else:
            for name in arguments.sections or sections:
                sections[name](folder)


if __name__ == "__main__":
    main()
