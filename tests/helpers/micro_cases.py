"""Models with the ops that need an integer form for LiteRT Micro, written in the usual ways."""

import torch
import torch.nn.functional as F
from torch import nn

from models import Forward

TOKENS, IMAGES = (6, 10, 16), (4, 8, 6, 6)
EARLIER = torch.ones(10, 10).tril(-1).bool()  # The first token has none.
SENSORS = (
    torch.arange(256.0).view(64, 4).sin() * torch.tensor([1, 2, 9, 30]) + torch.eye(4)[3] * 1000
)


def trained(norm):
    for each in norm.parameters():
        each.data.uniform_(0.5, 1.5)
    return norm


def between_linears(module):
    return nn.Sequential(nn.Linear(16, 16), module, nn.Linear(16, 16))


def vector(size):
    return nn.Parameter(torch.rand(size) + 0.5)


def llamas_norm(m, x):
    wide = x.to(torch.float32)
    return m.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def norm_of_channels(m, x):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
    return m.weight[:, None, None] * x + m.bias[:, None, None]


def attention(heads=2, **options):
    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k[:, :heads], v[:, :heads], **options)

    return Forward(forward, qkv=nn.Linear(16, 48))


def filled_scores(m, x):
    q, k, v = m.qkv(x).split(16, 2)
    return ((q @ k.mT).masked_fill(m.allowed[:10, :10] == 0, -1e20) / 32).softmax(-1) @ v


def with_a_mask(m, x):
    return m.attention(x, x, x, attn_mask=torch.ones(10, 10).triu(1).bool())


def camera(m, pixels):
    cropped = pixels[:, 1:].flip(-1).permute(0, 3, 1, 2).float()[..., 1:]
    return m.convolution((cropped / 255 - m.mean) / m.spread)


def streaming(m, x, hidden, cell):
    return m.lstm(x, (hidden.transpose(0, 1), cell.transpose(0, 1)))


def after_a_linear(function):
    return Forward(lambda m, x: function(m.linear(x) * 2), linear=nn.Linear(16, 16))


def two_masks(between, first=-1e9):
    def shares(x):
        scores = between(x[..., :10].masked_fill(EARLIER, first))
        return scores.masked_fill(~EARLIER[-2], -1e9).softmax(-1)

    return after_a_linear(shares)


def encoder(**options):
    return nn.TransformerEncoderLayer(16, 2, 32, **options)


# Each has a function that builds the model, and its inputs or their shapes.
FORMS = {
    "layer_norm": (lambda: trained(nn.LayerNorm(16)), TOKENS),
    "rms_norm": (lambda: between_linears(trained(nn.RMSNorm(16))), TOKENS),
    "llamas_norm": (lambda: between_linears(Forward(llamas_norm, weight=vector(16))), TOKENS),
    "two_axes": (lambda: trained(nn.LayerNorm([10, 16])), TOKENS),
    "group_norm": (lambda: trained(nn.GroupNorm(2, 8)), IMAGES),
    "instance_norm": (lambda: nn.InstanceNorm2d(8), IMAGES),
    "channels": (lambda: Forward(norm_of_channels, weight=vector(8), bias=vector(8)), IMAGES),
    "unit_length": (lambda: after_a_linear(lambda x: F.normalize(x, dim=-1)), TOKENS),
    "attention": (attention, TOKENS),
    "causal": (lambda: attention(1, is_causal=True, enable_gqa=True), TOKENS),
    "filled": (
        lambda: Forward(
            filled_scores, qkv=nn.Linear(16, 48), allowed=nn.Buffer(torch.ones(20, 20).tril())
        ),
        TOKENS,
    ),
    "empty_row": (lambda: attention(attn_mask=EARLIER), TOKENS),
    "filled_row": (
        lambda: Forward(filled_scores, qkv=nn.Linear(16, 48), allowed=nn.Buffer(EARLIER.clone())),
        TOKENS,
    ),
    "two_masks": (lambda: two_masks(lambda x: x), TOKENS),
    "two_depths": (lambda: two_masks(lambda x: x, -torch.inf), TOKENS),
    "masks_apart": (lambda: two_masks(lambda x: x.mul(0.5).unflatten(1, (1, 10)) * 2), TOKENS),
    "multihead": (
        lambda: Forward(with_a_mask, attention=nn.MultiheadAttention(16, 2, batch_first=True)),
        TOKENS,
    ),
    "post_norm": (encoder, TOKENS),
    "pre_norm": (lambda: encoder(batch_first=True, norm_first=True, activation="gelu"), TOKENS),
    "long_softmax": (lambda: nn.Sequential(nn.Linear(16, 600), nn.Softmax(-1)), TOKENS),
    "gru": (lambda: nn.GRU(16, 5, batch_first=True), (4, 11, 16)),
    "lstm": (lambda: nn.LSTM(16, 5, 2, dropout=0.1, bidirectional=True), (2, 4, 16)),
    "projection": (lambda: nn.LSTM(16, 6, proj_size=3, bias=False), (3, 4, 16)),
    "rnn": (lambda: nn.RNN(16, 5, nonlinearity="relu", batch_first=True), (4, 3, 16)),
    "streaming": (
        lambda: Forward(streaming, lstm=nn.LSTM(16, 5, batch_first=True)),
        (8, 1, 16),
        (8, 1, 5),
        (8, 1, 5),
    ),
    "cell": (lambda: nn.GRUCell(16, 5), (8, 16), (8, 5)),
    "camera": (
        lambda: Forward(
            camera,
            convolution=nn.Conv2d(3, 4, 3),
            mean=nn.Buffer(torch.rand(3, 1, 1)),
            spread=nn.Buffer(torch.rand(3, 1, 1) + 0.5),
        ),
        (torch.arange(768) * 37 % 256).to(torch.uint8).view(4, 8, 8, 3),
    ),
    "queries": (
        lambda: Forward(
            lambda m, x: x + m.norm(m.queries), norm=nn.LayerNorm(16), queries=vector(16)
        ),
        TOKENS,
    ),
    "sensors": (
        lambda: Forward(
            lambda m, x: m.linear((x - m.mean) / m.spread),
            linear=nn.Linear(4, 4),
            mean=nn.Buffer(SENSORS.mean(0)),
            spread=nn.Buffer(SENSORS.std(0)),
        ),
        SENSORS,
    ),
    "microphone": (
        lambda: Forward(lambda m, x: m.stem(x[:, None] / 32768), stem=nn.Conv1d(1, 4, 9, 4, 4)),
        (torch.arange(2000.0).sin() * 9000).short().view(4, 500),
    ),
    "long_stride": (lambda: nn.Conv2d(8, 4, 7, 4, 2), (4, 8, 16, 16)),
    "own_state": (
        lambda: Forward(
            lambda m, x: m.gru(x, x.new_zeros(1, x.size(0), 5))[1],
            gru=nn.GRU(16, 5, batch_first=True),
        ),
        (4, 2, 16),
    ),
    "anomaly": (
        lambda: Forward(lambda m, x: (m.linear(x) - x).square().mean(1), linear=nn.Linear(16, 16)),
        TOKENS,
    ),
    "prelu": (lambda: nn.PReLU(8), IMAGES),
    **{
        name: (lambda function=function: after_a_linear(function), TOKENS)
        for name, function in {
            "gelu": F.gelu,
            "silu": F.silu,
            "hardswish": F.hardswish,
            "hardsigmoid": F.hardsigmoid,
            "falling": lambda x: 1 - x.tanh() * 3,
            "shifted": lambda x: x * (x.abs() + 1).rsqrt(),
            "clamp": lambda x: (2 * x - x).clamp(-0.5, 1.0) + x.square(),
            "sum": lambda x: x.sum(1) + x.amax(1),
            "one_of_one": lambda x: x[:, :1].amax(1, True) + x[:, :1],
            "low_scores": lambda x: (x + (torch.arange(16.0) / 8 - 300)).softmax(-1),
            "glu": lambda x: F.glu(x) + x.max(2, True).values + torch.zeros_like(x[..., 8:]),
            "variance": lambda x: (x - x.mean(2, True)) / (x.var(2, keepdim=True) + 1e-5).sqrt(),
            "fill": lambda x: F.pad(x, (1, 2), value=-100.0)[..., 1:-1].relu(),
            "shuffled": lambda x: (
                x.view(-1, 2, 5, 2, 2, 4).permute(0, 3, 1, 5, 2, 4).flip(1)[..., ::2, :]
            ),
        }.items()
    },
}


def form_case(name):
    build, *inputs = FORMS[name]
    return build().eval(), tuple(torch.randn(x) if isinstance(x, tuple) else x for x in inputs)
