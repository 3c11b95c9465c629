"""Holds each tensor of an integer model against ONNX Runtime's."""

from unittest import mock

import torch_qdq as qdq
from torch_qdq.export.onnx import check
from torch_qdq.integer.steps import Clamp, Pad, Quantize


def equal_tensors(quantized, integer, inputs, path, **options):
    """Exports, and judges each step on the runtime's inputs to it. Returns the steps' names.

    The tensors are those of the check's twin file, one for each quantizer. They have no names, so
    a step's is the nearest that has its shape and lies on its grid.
    """
    runs, run_file, seen = [], check._run_file, []

    def recorded(*args):
        runs.append(run_file(*args))
        return runs[-1]

    with mock.patch.object(check, "_run_file", recorded):
        qdq.export_onnx(quantized, inputs, path, **options)
    taps = [each for each in runs[3] if each.is_floating_point()]  # With the default options.

    def go_on(name, step, operands, ours):
        grid, is_input = step.output, any(each is x for each in operands for x in inputs)
        alike = [(each, grid.whole.codes_of(each)) for each in taps if each.shape == ours.shape]
        found = [codes for values, codes in alike if grid.values_of(codes).equal(values)]
        theirs = min(found, key=lambda each: (each != ours).sum(), default=None)
        # These may come before their quantizer, or have none. The next step shows them.
        is_move = isinstance(step, Clamp | Pad) or getattr(step, "op", 0) == ("aten.clone", {})
        is_early = is_input and isinstance(step, Quantize)
        if theirs is None or ((is_move or is_early) and not theirs.equal(ours)):
            return None
        distances = (theirs.int() - ours).abs()
        most = 1 if isinstance(step, Quantize) else 0  # It follows a float op.
        assert distances.max() <= most, f"{distances.count_nonzero()} codes of {name} differ"
        seen.append(name)
        return theirs

    with integer.visiting(go_on):
        integer(*inputs)
    return seen
