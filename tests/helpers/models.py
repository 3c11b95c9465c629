"""Small models for the workflow's tests."""

from dataclasses import dataclass

import torch
from torch import nn

import torch_qdq as qdq
from torch_qdq.nn import QuantizedLayer, Table


@dataclass
class Output:
    other: torch.Tensor
    logits: torch.Tensor


def perceptron(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(8, 16), activation(), nn.Linear(16, 4))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.stem_norm = nn.BatchNorm2d(8)
        self.branch = nn.Conv2d(8, 8, 3, padding=1)
        self.branch_norm = nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 5)

    def forward(self, images):
        x = self.stem_norm(self.stem(images)).relu_()
        x = (x + self.branch_norm(self.branch(x))).relu()
        return self.head(x.mean((2, 3)))


def with_random_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in module.running_mean, module.running_var, module.weight, module.bias:
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()


def calibrate(model, *batches, **options):
    return qdq.calibrate(model, batches, progress=False, **options)


def report(model, *batches, **options):
    return qdq.report(model, batches, progress=False, **options)


def quantized(model, batch, **options):
    return calibrate(qdq.prepare(model, **options), batch)


def quantized_graph(model, batch, **options):
    return calibrate(qdq.prepare_graph(model, batch, **options), batch)


class Forward(nn.Module):
    """Has `members`, and runs `function(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def switched_off(model):
    for module in model.modules():
        if isinstance(module, qdq.nn.Quantizer):
            module.enabled = False
    return model


def quantized_names(model):
    return [
        name for name, each in model.named_modules() if isinstance(each, QuantizedLayer | Table)
    ]


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_state_is(model, state):
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
