"""Seeded random float models. Each step is a line of Python, so printing one shows its code.

They avoid what `torch.onnx.export` gets wrong in float: a clamp with one int and one float bound, a
squeeze that does nothing, 3-d adaptive pooling other than to 1, and a `ceil_mode` window that would
start in the padding.
"""

import contextlib
import math
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

SIZES = [1, 3, 3, 4, 5, 5, 7, 8]
VOCABULARY = 11


def evaluate(code, model, values):
    return eval(code, {"torch": torch, "F": F, "nn": nn, "self": model, **values})


class RandomGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.result, self.shapes = {}, "", {}

    def forward(self, x0, x1=None, x2=None):
        values = {"x0": x0, "x1": x1, "x2": x2}
        for name, code in self.steps.items():
            values[name] = evaluate(code, self, values)
        return evaluate(self.result, self, values)

    def describe(self):
        lines = [
            f"{name} = {self.steps.get(name, 'input')}  # {shape}"
            for name, shape in self.shapes.items()
        ]
        return "\n".join([*lines, f"return {self.result}"])

    extra_repr = describe


class Draft:
    """A proposal for the step that reads `x`. It joins the model only if it runs and is tame."""

    def __init__(self, builder, x):
        self.builder, self.x, self.shape = builder, x, builder.values[x].shape
        self.rank, self.spatial = len(self.shape), len(self.shape) - 2
        self.reads, self.members, self.in_place = {x}, {}, False

    def pick(self, *options):
        return self.builder.random.choice(options)

    def axis(self):
        axis = self.pick(*range(1, self.rank))
        return self.pick(axis, axis - self.rank)

    def own(self, stem, member):
        name = f"{stem}{len(self.builder.model.steps)}"
        self.members[name] = member
        return f"self.{name}"

    def parameter(self, *shape, scale=1.0, stem="weight"):
        return self.own(stem, nn.Parameter(torch.randn(shape) * scale))

    def call(self, stem, layer):
        return f"{self.own(stem, layer)}({self.x})"

    def partner(self, fits):
        """Another tensor of this rank, and so with its batch on the same axis, whose shape fits."""
        shapes = {name: self.builder.values[name].shape for name in self.builder.readable}
        names = [name for name, shape in shapes.items() if len(shape) == self.rank and fits(shape)]
        others = [name for name in names if name != self.x]
        unread = [name for name in others if name in self.builder.unread]
        name = self.pick(*(unread or others or self.pick(names, [], [])))
        self.reads.add(name)
        return name

    def spell(self, forms, **fields):
        """One of the forms, which `;` separates. `!` marks those that write to `x`."""
        may_write = self.x in self.builder.writable and self.x in self.builder.unread
        forms = [form.strip() for form in forms.split(";")]
        writing = [form for form in forms if form[0] == "!" and may_write]
        form = self.pick(*(form for form in forms if form[0] != "!"), *writing * 2)
        self.in_place = form[0] == "!"
        code = form.lstrip("!").format(x=self.x, n=self.spatial, **fields)
        return self.call("op", evaluate(code, None, {})) if code.startswith("nn.") else code


def with_unit_gain(layer):
    nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
    return layer


def convolution(d, transposed=False):
    channels = d.shape[1]
    groups = d.pick(1, 1, channels, 2 - channels % 2)
    outputs = d.pick(*SIZES) if groups == 1 else groups * d.pick(1, 1, 2)
    kernel = [d.pick(1, 2, 3, 3) for _ in range(d.spatial)]
    stride, dilation, padding = d.pick(1, 1, 2), d.pick(1, 1, 2), d.pick(0, 1)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = d.pick(0, stride - 1)
    elif stride == 1:
        options["padding"] = d.pick(padding, "same")
    mode = "zeros" if transposed else d.pick("zeros", "zeros", "zeros", "reflect")
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{d.spatial}d")
    bias = d.pick(True, True, False)
    layer = with_unit_gain(kind(channels, outputs, kernel, bias=bias, padding_mode=mode, **options))
    if d.pick(True, True, True, False):
        return d.call("conv", layer)
    arguments = d.x, d.own("weight", layer.weight), d.own("bias", layer.bias) if bias else "None"
    return f"F.conv{'_transpose' * transposed}{d.spatial}d({', '.join(arguments)}, **{options})"


def transposed_convolution(d):
    return convolution(d, transposed=True)


def linear(d):
    layer = with_unit_gain(nn.Linear(d.shape[-1], d.pick(*SIZES), d.pick(True, True, False)))
    if d.pick(True, True, False):
        return d.call("linear", layer)
    bias = None if layer.bias is None else d.own("bias", layer.bias)
    return f"F.linear({d.x}, {d.own('weight', layer.weight)}, {bias})"


def matmul_by_weight(d):
    weight = d.parameter(d.shape[-1], d.pick(*SIZES), scale=d.shape[-1] ** -0.5)
    return d.spell("{x} @ {w}; torch.matmul({x}, {w})", w=weight)


def matmul(d):
    other = d.partner(lambda shape: shape[:-2] == d.shape[:-2] and shape[-1] == d.shape[-1])
    forms = "{x} @ {y}.transpose(-1, -2); torch.matmul({x}, {y}.mT) * 0.4"
    return d.spell(forms + "; torch.bmm({x}, {y}.transpose(1, 2))" * (d.rank == 3), y=other)


def embedding(d):
    table = nn.Embedding(VOCABULARY, d.pick(3, 5, 8), padding_idx=d.pick(None, 0))
    if d.pick(True, True, False):
        return d.call("embedding", table)
    return f"F.embedding({d.x}, {d.own('weight', table.weight)})"


def batch_norm(d):
    norm = getattr(nn, f"BatchNorm{max(d.spatial, 1)}d")(d.shape[1], affine=d.pick(1, 1, 1, 0) > 0)
    channels = d.builder.values[d.x].transpose(0, 1).flatten(1)
    norm.running_mean, norm.running_var = channels.mean(1), channels.var(1) + 0.05
    if norm.affine:
        norm.weight.uniform_(0.5, 1.5)[0] *= d.pick(1, 1, -1)
        norm.bias.normal_(0, 0.3)
    return d.call("norm", norm.eval())


def layer_again(d):
    layers = [name for name, rank in d.builder.layer_ranks.items() if rank == d.rank]
    return f"self.{d.pick(*layers)}({d.x})"


def arithmetic(d, other):
    forms = """{x} + {y}; {y} + {x}; torch.add({x}, {y}); !{x}.add_({y}); {x} - {y}; {y} - {x};
        {x}.sub({y}); !{x}.sub_({y}); {x} * {y}; {y} * {x}; torch.mul({x}, {y}); !{x}.mul_({y})"""
    # Autograd refuses a tensor that is multiplied into itself.
    return d.spell(forms if other != d.x else "{x} + {x}; {x} * {x}", y=other)


def two_tensors(d):
    def broadcasts(shape):
        return all(a == b or 1 in (a, b) for a, b in zip(shape, d.shape, strict=True))

    return arithmetic(d, d.partner(broadcasts))


def with_constant(d):
    if d.pick(True, False):
        return arithmetic(d, d.pick(0.5, 2, -1.5, 1))
    shape = [d.pick(size, size, 1) for size in d.shape[d.pick(*range(1, d.rank + 1)) :]]
    return arithmetic(d, d.parameter(*shape, stem="constant"))


def join(d):
    axis = d.axis()
    others = [each for each in range(d.rank) if each != axis % d.rank]
    stack = d.pick(True, False, False)
    axes = range(d.rank) if stack else others
    parts = [d.partner(lambda shape: all(shape[each] == d.shape[each] for each in axes))]
    parts += d.pick([d.x], [d.x], [d.x, parts[0]])
    return f"torch.{'stack' if stack else 'cat'}([{', '.join(parts)}], {axis})"


def divide(d):
    return f"{d.x} / ({d.partner(lambda shape: shape == d.shape)}.abs() + 1)"


def pool(d):
    kind, kernel = d.pick("Max", "Avg"), d.pick(2, 3)
    stride, padding = d.pick(1, 2, kernel), d.pick(0, 1)
    last_starts = {n: math.ceil((n + 2 * padding - kernel) / stride) * stride for n in d.shape[2:]}
    ceil = d.pick(False, all(start < size + padding for size, start in last_starts.items()))
    options = f"{kernel}, {stride}, {padding}, ceil_mode={ceil}"
    options += f", count_include_pad={d.pick(False, True)}" * (kind == "Avg")
    forms = "nn.{kind}Pool{n}d({options}); F.{name}_pool{n}d({x}, {options})"
    return d.spell(forms, kind=kind, name=kind.lower(), options=options)


def adaptive_pool(d):
    size = d.pick(1, tuple(d.pick(1, 2, each) for each in d.shape[2:])) if d.spatial < 3 else 1
    forms = "nn.AdaptiveAvgPool{n}d({size}); F.adaptive_avg_pool{n}d({x}, {size})"
    return d.spell(forms + "; nn.AdaptiveMaxPool{n}d(1)", size=size)


def mean(d):
    axes = sorted({d.axis() % d.rank, d.axis() % d.rank})
    axes, keep = d.pick(axes, d.axis()), d.pick(False, True)
    return d.spell("{x}.mean({a}, {keep}); torch.mean({x}, {a}, keepdim={keep})", a=axes, keep=keep)


def pad(d):
    forms = """F.pad({x}, {p}); F.pad({x}, {p}, value=-0.7); nn.ConstantPad{n}d({p}, 2.5);
        F.pad({x}, {p}, 'reflect'); nn.ReflectionPad{n}d({p}); nn.ZeroPad{n}d({p});
        F.pad({x}, {p}, 'replicate'); nn.ReplicationPad{n}d({p})"""
    return d.spell(forms, p=tuple(d.pick(0, 1, 2) for _ in range(2 * d.spatial)))


def resize(d):
    size = d.pick("scale_factor=2", f"size={tuple(d.pick(*SIZES) for _ in d.shape[2:])}")
    smooth = f"'{['', 'bi', 'tri'][d.spatial - 1]}linear', align_corners={d.pick(False, True)}"
    forms = "nn.Upsample({size}, mode={mode}); F.interpolate({x}, {size}, mode={mode})"
    return d.spell(forms, size=size, mode=d.pick("'nearest'", smooth))


def permute(d):
    order = [0, *d.builder.random.sample(range(1, d.rank), d.rank - 1)]
    forms = "{x}.permute({order}); {x}.transpose(1, -1); {x}.permute({order}).contiguous()"
    return d.spell(forms, order=order)


def one_of(forms):
    def spell(d):
        axis = d.axis()
        return d.spell(forms, axis=axis, size=d.shape[axis], last=d.shape[-1])

    return spell


clip = one_of("""nn.ReLU(); !nn.ReLU(True); F.relu({x}); {x}.relu(); !{x}.relu_(); nn.ReLU6();
    !F.relu6({x}, True); {x}.clamp(-1., .5); torch.clamp({x}, min=0.1); !{x}.clamp_(max=1);
    nn.Hardtanh(); F.hardtanh({x}, 0, 2); nn.LeakyReLU(0.2); !F.leaky_relu({x}, 0.1, True)""")
curve = one_of("""nn.Sigmoid(); {x}.sigmoid(); !{x}.sigmoid_(); nn.Tanh(); torch.tanh({x});
    nn.SiLU(); !F.silu({x}, True); nn.GELU(); F.gelu({x}, approximate='tanh'); F.hardswish({x});
    !nn.Hardswish(True); F.hardsigmoid({x}); nn.ELU(); !F.elu({x}, 0.5, True); {x}.abs();
    {x} * torch.sigmoid(1.702 * {x}); {x} * F.softplus({x}).tanh(); torch.exp(-{x} * {x});
    {x} * F.relu6({x} + 3) / 6; {x} / (1 + {x}.abs())""")
part = one_of("""{x}.chunk(2, {axis})[1]; torch.split({x}, [1, {size} - 1], {axis})[1];
    {x}.split(2, {axis})[0]; torch.mul(*{x}.chunk(2, {axis})); {x}[:, 1:]; {x}[..., ::2];
    torch.cat({x}.split(2, {axis})[::-1], {axis}); {x}[:, -1]; {x}.narrow({axis}, 0, 2)""")
reshape = one_of("""nn.Flatten(); torch.flatten({x}, 1); {x}.reshape({x}.shape[0], -1, {last});
    {x}.unsqueeze({axis}); {x}.contiguous().view({x}.size(0), {size}, -1);
    {x}.narrow({axis}, 0, 1).squeeze({axis})""")
softmax = one_of("nn.Softmax({axis}); F.softmax({x}, -1); {x}.softmax({axis})")
shuffle = one_of("nn.PixelShuffle(2); F.pixel_shuffle({x}, 2)")
dropout = one_of("nn.Dropout(0.2); F.dropout({x}, 0.2, self.training); !nn.Dropout(0.1, True)")
float_only = one_of("nn.LayerNorm({last}); F.layer_norm({x}, [{last}]); {x}.cumsum({axis})")

ANY, SPATIAL = (2, 3, 4, 5), (3, 4, 5)
# How often each op is drawn, and the ranks that it takes.
OPS = {
    convolution: (6, SPATIAL),
    transposed_convolution: (2, SPATIAL),
    linear: (3, ANY),
    matmul_by_weight: (1, ANY),
    matmul: (2, SPATIAL),
    batch_norm: (1, ANY),
    layer_again: (8, ANY),
    two_tensors: (9, ANY),
    with_constant: (3, ANY),
    join: (4, ANY),
    part: (3, ANY),
    pool: (4, SPATIAL),
    adaptive_pool: (2, SPATIAL),
    mean: (2, ANY),
    pad: (3, SPATIAL),
    resize: (3, SPATIAL),
    shuffle: (4, (4,)),
    softmax: (2, ANY),
    reshape: (2, ANY),
    permute: (2, SPATIAL),
    dropout: (1, ANY),
    clip: (3, ANY),
    curve: (6, ANY),
    float_only: (1, ANY),
    divide: (1, ANY),
}
LAYERS = [convolution, transposed_convolution, linear]
# These make a new tensor that their gradient does not need, so the next step may write to it.
WRITABLE = [*LAYERS, batch_norm, two_tensors, with_constant]
# What real networks put next, and a quantizer fuses.
FOLLOWERS = {
    **{layer: [batch_norm, batch_norm, clip, curve] for layer in LAYERS},
    batch_norm: [clip, clip, curve, two_tensors],
    two_tensors: [clip],
}


def is_tame(y):
    small = y.dim() in ANY and 0 < y[0].numel() <= 2000
    return small and y.abs().max() < 12 and y.std(0).mean() > 0.03


class Builder:
    def __init__(self, generator, inputs):
        self.random, self.model = generator, RandomGraph().eval()
        self.values = {f"x{index}": tensor for index, tensor in enumerate(inputs)}
        self.readable = [name for name, x in self.values.items() if x.is_floating_point()]
        self.unread, self.writable, self.layer_ranks = list(self.values), set(), {}
        self.last_op = None

    def attempt(self, op, x):
        """Adds a step of this op on `x`, unless what is drawn does not suit it."""
        draft, y = Draft(self, x), None
        if op in OPS and draft.rank not in OPS[op][1]:
            return False
        # Torch knows best which shapes fit, and a choice among nothing is an IndexError.
        with contextlib.suppress(RuntimeError, IndexError, TypeError):
            code = op(draft)
            for name, member in draft.members.items():
                setattr(self.model, name, member)
            y = evaluate(code, self.model.eval(), {**self.values, x: self.values[x].clone()})
        if y is None or not is_tame(y):
            for name in filter(partial(hasattr, self.model), draft.members):
                delattr(self.model, name)
            return False
        name = f"v{len(self.model.steps)}"
        self.model.steps[name], self.values[name], self.last_op = code, y, op
        self.unread = [each for each in self.unread if each not in draft.reads] + [name]
        self.readable = [each for each in self.readable if each != x or not draft.in_place] + [name]
        if op in WRITABLE and not draft.in_place:
            self.writable.add(name)
        if op in (*LAYERS, batch_norm):
            layers = [each for each, m in draft.members.items() if isinstance(m, nn.Module)]
            self.layer_ranks.update(dict.fromkeys(layers, draft.rank))
        return True

    def grow(self, ops=None):
        inputs = [name for name in self.unread if name not in self.model.steps]
        if not (ops or inputs) and self.last_op in FOLLOWERS and self.random.random() < 0.6:
            follower = self.random.choice(FOLLOWERS[self.last_op])
            if self.attempt(follower, self.readable[-1]):
                return
        while True:
            (op,) = self.random.choices(ops or list(OPS), [OPS[each][0] for each in ops or OPS])
            for _ in range(6):
                branches = len(self.unread) < 3 and self.random.random() < 0.3
                x = self.random.choice(inputs or (self.readable if branches else self.unread))
                if self.attempt(op, x):
                    return

    def finish(self, count):
        """Returns what no step has read, so that none is dead, as `count` tensors or fewer."""
        outputs = self.unread
        if len(outputs) > count:
            parts = ", ".join(f"{name}.flatten(1)" for name in outputs[count - 1 :])
            self.model.steps["rest"] = f"torch.cat([{parts}], 1)"
            self.values["rest"] = evaluate(self.model.steps["rest"], self.model, self.values)
            outputs = [*outputs[: count - 1], "rest"]
        inner = [name for name in self.readable if name in self.model.steps.keys() - self.unread]
        if inner and len(outputs) < count:
            outputs = [*outputs, self.random.choice(inner)]
        as_tuple = f"({', '.join(outputs)},)"
        as_dict = f"dict({', '.join(f'out{index}={name}' for index, name in enumerate(outputs))})"
        forms = [as_tuple, as_dict] + outputs * 6 * (len(outputs) == 1)
        self.model.result = self.random.choice(forms)
        self.model.shapes = {name: ["n", *x.shape[1:]] for name, x in self.values.items()}
        return self.model.eval()


def make_inputs(seed, kinds, batch):
    generator = torch.Generator().manual_seed(seed)
    return tuple(
        torch.randint(VOCABULARY, (batch, *shape), generator=generator)
        if integer
        else torch.randn(batch, *shape, generator=generator)
        for shape, integer in kinds
    )


def random_graph(seed):
    """A model in eval mode, and a function from a batch size to its inputs, alike at each call."""
    generator = random.Random(seed)

    def draw_shape(ranks):
        shape = generator.choices(SIZES, k=generator.choice(ranks) - 1)
        return shape if math.prod(shape) <= 600 else draw_shape(ranks)

    shared = draw_shape([2, 3, 3, 4, 4, 4, 5])
    kinds = [
        generator.choice(
            [(shared, False)] * 5 + [(draw_shape(ANY), False), (draw_shape([2]), True)]
        )
        for _ in range(generator.choice([1, 1, 2, 3]))
    ]
    inputs = partial(make_inputs, seed, kinds)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        builder = Builder(generator, inputs(16))
        for index, (_, integer) in enumerate(kinds):
            while integer and not builder.attempt(embedding, f"x{index}"):
                pass
        count = generator.randint(4, 13)
        weighted = generator.randrange(len(builder.model.steps), count)
        while (step := len(builder.model.steps)) < count:
            builder.grow(LAYERS if step == weighted else None)
        return builder.finish(generator.randint(1, 3)), inputs
