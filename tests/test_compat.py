"""A torch that lacks a private API loses one feature, with one warning."""

import pytest

from support import run_python

pytestmark = pytest.mark.long

PROGRAM = """
import pkgutil, sys, warnings
import torch

missing, find = sys.argv[1].split(), pkgutil.resolve_name
def find_or_not(path):
    if path in missing:
        raise AttributeError(path)
    return find(path)
pkgutil.resolve_name = find_or_not

warnings.simplefilter("always")
warnings.showwarning = lambda text, *_: "torch_qdq does" in str(text) and print("warned:", text)
import torch_qdq as qdq
{setup}

x = torch.linspace(-2, 2, 8).view(2, 4)
def f(x):
    return qdq.fake_quantize_affine(x * 2, 0.5) + 1
def workflow():
    model = qdq.calibrate(qdq.prepare(torch.nn.Linear(4, 4), outputs=True), [x])
    return bool(qdq.report(model, [x]).layers)
def dtensor_imports():
    import torch.distributed.tensor
    return True
leaf, expected = x.clone().requires_grad_(), (x * 4).round() / 2 + 1
features = dict(
    eager=lambda: f(x).equal(expected),
    backward=lambda: torch.autograd.grad(f(leaf).sum(), leaf)[0].eq(2).all(),
    func=lambda: torch.func.grad(lambda x: f(x).sum())(x).eq(2).all(),
    vmap=lambda: torch.vmap(f)(x).equal(expected),
    workflow=workflow,
)
if "compile" in sys.argv:
    features.update(compile=lambda: torch.compile(f, fullgraph=True)(x).equal(expected))
    features.update(dtensor_imports=dtensor_imports)
for name, works in features.items():
    try:
        assert works() or print("wrong:", name)
    except Exception:
        print("lost:", name)
"""


def outcome(missing, *flags, setup=""):
    result = run_python("-c", PROGRAM.format(setup=setup), missing, *flags)
    assert result.returncode == 0, result.stderr[-3000:]
    lines = result.stdout.splitlines()
    warnings = [line for line in lines if line.startswith("warned:")]
    return warnings, [line for line in lines if line not in warnings]


@pytest.mark.parametrize(
    ("missing", "consequence", "lost"),
    [
        ("torch._C:_len_torch_dispatch_stack", "small calls are slower", []),
        ("torch._C:_are_functorch_transforms_active", "torch.func has no", ["lost: func"]),
        ("torch.autograd.function:_SingleLevelFunction", "torch.func has no", ["lost: func"]),
        ("torch._C._functorch:_add_batch_dim", "torch.vmap falls back", []),
        ("torch.utils._pytree:tree_leaves", "whole models cannot", ["lost: workflow"]),
    ],
)
@pytest.mark.slow
def test_only_its_feature_is_lost(missing, consequence, lost):
    (warning,), problems = outcome(missing)
    assert missing.replace(":", ".") in warning
    assert consequence in warning
    assert problems == lost


def test_calls_take_torchs_way_without_the_direct_one():
    without = "import ctypes; ctypes.CDLL.__getitem__ = lambda _, name: getattr(0, name)"
    result = run_python(
        "-c",
        PROGRAM.format(setup="").replace("import torch\n", f"import torch; {without}\n", 1),
        "",
    )
    (warning,) = result.stdout.splitlines()
    assert "small calls are slower" in warning


def test_compile_works_without_inductors_and_dtensors_internals():
    handlers = "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers"
    warnings, problems = outcome(f"torch._inductor.lowering:make_pointwise {handlers}", "compile")
    assert sorted("DTensors" in each for each in warnings) == [False, True]
    assert problems == []


def test_compile_works_if_the_import_hook_fails():
    setup = "qdq._compat.inductor = lambda: 1 / 0"
    (warning,), problems = outcome("", "compile", setup=setup)
    assert "ZeroDivisionError" in warning
    assert problems == []
