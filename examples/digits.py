"""Trains a digit classifier with quantization in the loop, then runs it from integers."""

import timeit

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

import torch_qdq as qdq

WEIGHT_BITS = 4
TANH_REACH = 4.0  # Beyond this, tanh is within 0.001 of its limit.


def as_trained(weight: Tensor) -> Tensor:
    """Each output channel on its own symmetric grid."""
    return qdq.quantize_and_dequantize(weight, num_bits=WEIGHT_BITS, narrow_range=True, axis=0)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(64, 64)
        self.output = nn.Linear(64, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = linear(pixels, as_trained(self.hidden.weight), self.hidden.bias)
        hidden = qdq.quantize_and_dequantize(hidden, -TANH_REACH, TANH_REACH)
        return linear(hidden.tanh(), as_trained(self.output.weight), self.output.bias)


def train(pixels: Tensor, labels: Tensor, epochs: int = 40) -> Network:
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            cross_entropy(network(pixels[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def report_error(step: str, difference: Tensor) -> None:
    print(f"  {step:<34}{difference.abs().max():.1e}")


def through_integers(name: str, weight: Tensor) -> Tensor:
    top = 2 ** (WEIGHT_BITS - 1) - 1
    scale = weight.abs().amax(dim=1) / top
    codes = qdq.quantize_affine(weight, scale, axis=0, quant_min=-top, quant_max=top)
    # Raises if a stored weight is a hundredth of a step from the one that training saw.
    difference = qdq.numeric_verify(codes, as_trained(weight), scale, axis=0, tolerance=0.01)
    report_error(f"{name} weights as integers", difference)
    return qdq.dequantize_affine(codes, scale, axis=0)


def tanh_by_table(values: Tensor, dtype: torch.dtype) -> Tensor:
    steps = -torch.iinfo(dtype).min
    input_scale, output_scale = TANH_REACH / steps, 1 / steps
    table = qdq.make_table(torch.tanh, input_scale, 0, output_scale, 0, dtype)
    codes = qdq.table(qdq.quantize_affine(values, input_scale, dtype=dtype), table)
    allowed = qdq.testing.table_tolerance(-TANH_REACH, TANH_REACH, -1, 1, dtype)
    difference = qdq.numeric_verify(
        codes, values.tanh(), output_scale, tolerance=allowed / output_scale
    )
    report_error(f"tanh as a table of {dtype}", difference)
    return qdq.dequantize_affine(codes, output_scale)


def compare_speed() -> None:
    x = torch.randn(1024, 1024)
    bound, zero_points = torch.full((1024,), 3.0), torch.zeros(1024, dtype=torch.int32)
    pairs = {
        "per tensor": (
            lambda: qdq.quantize_and_dequantize(x, -3.0, 3.0),
            lambda: torch.fake_quantize_per_tensor_affine(x, 3 / 127, 0, -128, 127),
        ),
        "per channel": (
            lambda: qdq.quantize_and_dequantize(x, -bound, bound, axis=0),
            lambda: torch.fake_quantize_per_channel_affine(
                x, bound / 127, zero_points, 0, -128, 127
            ),
        ),
    }
    print("Speed on 1024x1024, beside torch's fake quantize")
    for name, calls in pairs.items():
        ours, theirs = (min(timeit.repeat(call, number=1, repeat=50)) * 1e3 for call in calls)
        print(
            f"  {name:<34}{ours:.2f} ms against {theirs:.2f} ms, {theirs / ours:.0f} times as fast"
        )


def main() -> None:
    torch.manual_seed(0)
    images, digits = load_digits(return_X_y=True)
    pixels, labels = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(digits)
    is_test = torch.arange(len(labels)) % 4 == 0
    network = train(pixels[~is_test], labels[~is_test])
    pixels, labels = pixels[is_test], labels[is_test]

    print("Largest error of each step, checked by numeric_verify")
    hidden_weight = through_integers("hidden", network.hidden.weight)
    output_weight = through_integers("output", network.output.weight)
    hidden = linear(pixels, hidden_weight, network.hidden.bias)
    activations = {
        "integer weights, float tanh": hidden.tanh(),
        "integer weights, int8 table": tanh_by_table(hidden, torch.int8),
        "integer weights, int16 table": tanh_by_table(hidden, torch.int16),
    }
    logits = {f"as trained, {WEIGHT_BITS}-bit weights": network(pixels)}
    for name, activation in activations.items():
        logits[name] = linear(activation, output_weight, network.output.bias)

    print(f"Accuracy on {len(labels)} test images")
    for name, scores in logits.items():
        print(f"  {name:<34}{(scores.argmax(dim=1) == labels).float().mean():.1%}")
    compare_speed()


if __name__ == "__main__":
    main()
