"""Random calls, against LiteRT's reference kernels and XNNPACK."""

import numpy as np
import pytest
import torch
from cases import draws, each_seed, leaving_out, torch_dtype
from torch.nn import functional

import torch_qdq as qdq
from support import INF

pytestmark = pytest.mark.peers


@pytest.fixture
def run(runtimes):
    from ai_edge_litert.interpreter import OpResolverType

    def run(name, inputs, output, kernels="reference", custom_options=b""):
        """Each input is (array, *grid), and the output is (dtype, *grid)."""
        shape = inputs[0][0].shape
        described = [*((array.dtype.name, *grid) for array, *grid in inputs), output]
        interpreter = runtimes.litert_interpreter(
            [runtimes.litert_tensor(kind, shape, *grid) for kind, *grid in described],
            [(name, list(range(len(inputs))))],
            custom_options,
            experimental_op_resolver_type={
                "reference": OpResolverType.BUILTIN_REF,
                "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
                "xnnpack": OpResolverType.AUTO,
            }[kernels],
        )
        for index, (array, *_) in enumerate(inputs):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return interpreter.get_tensor(len(inputs))

    return run


def grid_of(draw, dtype, axis=None):
    shape = draw.group_shape(axis)
    return draw.positive(shape), 0 if dtype == "int16" else np.array(draw.codes(dtype, shape))


@leaving_out("nan_to_integer", "huge_to_integer", "int16_zero_point")
@each_seed
@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        *(("reference", each) for each in ("uint8", "int8", "int16")),
        ("xnnpack", "uint8"),
        ("xnnpack", "int8"),
    ],
)
def test_quantize_and_dequantize(run, seed, kernels, dtype):
    for draw in draws(seed):
        is_reference = kernels == "reference"
        axis = draw.one_of(None, 0) if is_reference and dtype != "int16" else None
        grid = grid_of(draw, dtype, axis)
        x = draw.floats(grid[0].max(), [] if is_reference else [INF, -INF])
        rounding = {"round_mode": "HALF_AWAY_FROM_ZERO"} if is_reference else {"reciprocal": True}
        ours = qdq.quantize_affine(
            torch.tensor(x), *grid, torch_dtype(dtype), axis=axis, **rounding
        )
        draw.check(ours, run("QUANTIZE", [(x,)], (dtype, *grid), kernels))
        codes = draw.codes(dtype)
        theirs = run("DEQUANTIZE", [(codes, *grid)], ("float32",), kernels)
        draw.check(qdq.dequantize_affine(codes, *grid, axis=axis), theirs)


@leaving_out("last_bit_of_fn", "int16_zero_point")
@each_seed
@pytest.mark.parametrize(
    ("name", "fn", "dtype", "output_grid"),
    [
        ("EXP", torch.exp, "int8", None),
        ("ELU", functional.elu, "int8", None),
        ("GELU", functional.gelu, "int8", None),
        ("TANH", torch.tanh, "int8", (1 / 128, 0)),
        ("LOGISTIC", torch.sigmoid, "int8", (1 / 256, -128)),
        ("LOGISTIC", torch.sigmoid, "uint8", (1 / 256, 0)),
        ("EXP", torch.exp, "int16", None),
    ],
)
def test_table(run, seed, name, fn, dtype, output_grid):
    for draw in draws(seed):
        draw.size = np.float32(4 / np.iinfo(dtype).max)
        scale, zero_point = grid_of(draw, dtype)
        # With a power of two, sigmoid is within its last bit of a tie.
        grids = (scale * np.float32(1.1), zero_point), output_grid or grid_of(draw, dtype)
        codes = draw.codes(dtype, (2000,))
        table = qdq.make_table(fn, *grids[0], *grids[1], torch_dtype(dtype))
        ours = qdq.table(torch.tensor(codes), table)
        theirs = run(name, [(codes, *grids[0])], (dtype, *map(np.array, grids[1])), "builtin")
        if name == "GELU":
            torch.testing.assert_close(ours, torch.tensor(theirs), atol=1, rtol=0)
        else:
            draw.check(ours, theirs)


@leaving_out("verify_small_tolerance", "optimized_dequantize", "int16_zero_point")
@each_seed
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_numeric_verify(run, seed, dtype):
    from flatbuffers import flexbuffers

    for draw in draws(seed):
        grid, codes, tolerance = (
            grid_of(draw, dtype),
            draw.codes(dtype),
            draw.one_of(0.5, 5.0, 20.0),
        )
        grid = grid[0], 0
        reference = qdq.dequantize_affine(codes, *grid).numpy() + draw.floats()

        def theirs(checks):
            options = flexbuffers.Dumps({"tolerance": tolerance, "log_if_failed": checks})  # noqa: B023
            inputs = [(codes, *grid), (reference,)]  # noqa: B023
            return run("NumericVerify", inputs, ("float32",), "builtin", bytes(options))

        draw.check(qdq.numeric_verify(codes, reference, *grid, debug_mode=True), theirs(False))
        try:
            theirs(True)
        except RuntimeError:
            with pytest.raises(RuntimeError, match="Mismatch"):
                qdq.numeric_verify(codes, reference, *grid, tolerance=tolerance)
        else:
            qdq.numeric_verify(codes, reference, *grid, tolerance=tolerance)


def test_example_holds_a_converted_file_against_the_simulation(tmp_path):
    import litert_check

    model, batch = torch.nn.Linear(32, 8), torch.randn(64, 32)
    litert_check.convert(model, batch, tmp_path / "model.tflite")
    steps = litert_check.compare(model, batch, tmp_path / "model.tflite")
    assert steps["weight"] < 0.01
    assert steps["output"] < 1.01

    model.weight.data[0, 0] += 0.05
    with pytest.raises(RuntimeError, match="Mismatch"):
        litert_check.compare(model, batch, tmp_path / "model.tflite")
