"""Writes the ops that read a weight, each as the fastest kernel that computes what we simulate."""

from dataclasses import replace
from typing import Any

import torch
from onnxscript import ir

from torch_qdq.export.onnx.activations import Activations, Codes
from torch_qdq.export.onnx.builder import RUNTIME_DOMAIN, Builder, only_reader, rank_of
from torch_qdq.export.onnx.dynamic import BlockCodes, RowCodes, TensorCodes
from torch_qdq.export.onnx.placeholders import Bias
from torch_qdq.export.onnx.weights import Blocks, Weights, as_rows, in_blocks_of, shared_zero_point
from torch_qdq.nn import QuantizedTensor

UNROUNDED = "unrounded"  # In a node's `meta`: its first input in the file, if not in the twin.
_INT8_ACCURACY = 4  # The level at which MatMulNBits rounds each block of its input to 8 bits.


class Products:
    """`dynamic` has the codes behind each float that is quantized as the model runs."""

    def __init__(self, builder: Builder, weights: Weights, activations: Activations) -> None:
        self.dynamic: dict[Any, TensorCodes | RowCodes | BlockCodes] = {}
        self._add, self._weights, self._activations = builder, weights, activations

    def convolution(self, node: Any) -> None:
        weight = self._add.item_of(node.inputs[1])
        if (
            not isinstance(weight, QuantizedTensor)
            or weight.codes.is_floating_point()
            or weight.block_size
        ):
            return
        if shared_zero_point(weight.zero_point) is None:
            return  # Older runtimes would fuse it into a QLinearConv, which then refuses to run.
        source = node.inputs[0].producer()
        if node.inputs[0] in self.dynamic or source is None or source.op_type != "DequantizeLinear":
            return  # It runs in float, and a DequantizeLinear would be repeated on each call.
        groups, (outputs, inputs, *_) = node.attributes.get_int("group", 1), weight.codes.shape
        is_depthwise = groups == outputs > inputs == 1
        has_kernel = node.op_type == "Conv" and node.inputs[0] in self._activations.codes
        values = self._weights.dequantized(
            weight, is_summed_in_pairs=has_kernel and not is_depthwise
        )
        node.replace_input_with(1, values)

    def linear(self, node: Any) -> None:
        """A MatMul or a Gemm, with the sum of its bias if that follows."""
        options = {name: each.value for name, each in node.attributes.items()}
        weight, axis = self._weight(node.inputs[1], 0 if options.pop("transB", 0) else 1)
        rows = (
            weight if weight is None or weight.codes.is_floating_point() else as_rows(weight, axis)
        )
        if rows is None or options.pop("transA", 0) or set(options.values()) - {1}:
            return
        input, output, bias = node.inputs[0], node.outputs[0], [*node.inputs, None][2]
        reader = only_reader(output)
        if bias is None and reader is not None and reader.op_type == "Add":
            item = self._add.item_of(reader.inputs[1])
            if isinstance(item, Bias):
                output, bias = reader.outputs[0], self._weights.bias(item)

        if rows.codes.is_floating_point():
            self._add.replace(output, self._float8(input, rows, axis, bias))
            return
        has_kernel, dynamic = rows.block_size is None, self.dynamic.get(input)
        if has_kernel and input in self._activations.codes:
            result, bias = self._static(input, self._activations.codes[input], rows, bias), None
        elif has_kernel and isinstance(dynamic, TensorCodes):
            result = self._per_tensor(dynamic, rows)
        elif has_kernel and isinstance(dynamic, RowCodes):
            result = self._per_token(dynamic, rows)
        elif isinstance(dynamic, BlockCodes):
            result = self._per_block(input, dynamic, rows)
        else:
            result = self._weight_only(input, rows)
        self._add.replace(output, result if bias is None else self._add.op("Add", result, bias))

    def embedding(self, node: Any) -> None:
        """Only the rows that are looked up become floats."""
        weight, axis = self._weight(node.inputs[0], 0)
        rows = None if weight is None else as_rows(weight, axis)
        if rows is None or node.attributes.get_int("axis", 0):
            return
        add, weights, indices, width = self._add, self._weights, node.inputs[1], rows.codes.size(1)
        # In the layout that a tied Linear has, so that the file holds the weight once.
        blocks = weights.blocks(rows) or (rows.num_bits <= 4 and weights.packed(rows, 2, 4))
        if blocks:
            codes, zero_point = add.op("Gather", blocks.data, indices), blocks.zero_point
            if blocks.bits == 4:
                pairs, shifts = add.op("Unsqueeze", codes, [-1]), torch.tensor([0, 4]).byte()
                codes = add.op("BitShift", pairs, shifts, direction="RIGHT")
                codes = add.op("BitwiseAnd", codes, torch.tensor(15).byte())
            codes = add.op(
                "Reshape", codes, [0] * rank_of(indices) + [width + -width % blocks.size]
            )
            codes = add.op("Slice", codes, [0], [width], [-1]) if width % blocks.size else codes
        else:
            table, zero_point = weights.codes(rows)
            codes = add.op("Gather", table, indices)

        def looked_up(matrix: ir.Value) -> ir.Value:
            found = add.op("Gather", matrix, indices)
            return weights.at_inputs(found, rows, 1) if rows.block_size else found

        steps = add.cast(codes, torch.float32)
        if (shared := shared_zero_point(zero_point)) is None:
            zero_points = looked_up(weights.zero_point_matrix(rows, zero_point))
            steps = add.op("Sub", steps, add.cast(zero_points, torch.float32))
        elif shared:
            steps = add.op("Sub", steps, shared.float())
        add.replace(node.outputs[0], add.op("Mul", steps, looked_up(weights.scale_matrix(rows))))

    def _weight(self, value: Any, output_axis: int) -> tuple[QuantizedTensor | None, int]:
        """The matrix behind any transposes, and its own axis of outputs."""
        while value.producer() is not None and value.producer().op_type == "Transpose":
            is_swap = value.producer().attributes.get_ints("perm", (1, 0))[0] == 1
            value, output_axis = value.producer().inputs[0], output_axis ^ is_swap
        weight = self._add.item_of(value)
        is_matrix = isinstance(weight, QuantizedTensor) and weight.codes.dim() == 2
        return weight if is_matrix else None, output_axis  # type: ignore[return-value]

    def _float8(self, input: ir.Value, weight: QuantizedTensor, axis: int, bias: Any) -> ir.Value:
        """Without a float bias, older runtimes would fuse this into an integer kernel, and fail."""
        add, rank, outputs = self._add, rank_of(input), weight.codes.size(axis)
        matrix = input if rank == 2 else add.op("Flatten", input, axis=rank - 1)
        bias = torch.zeros(outputs, dtype=torch.float32) if bias is None else bias
        product = add.op("Gemm", matrix, self._weights.dequantized(weight), bias, transB=1 - axis)
        return product if rank == 2 else self._unflattened(product, input, outputs)

    def _static(self, input: ir.Value, codes: Codes, rows: QuantizedTensor, bias: Any) -> ir.Value:
        """Only Gemm's integer kernel takes a bias, and only of a matrix."""
        add, rank, matrix = self._add, rank_of(input), input
        if rank != 2:
            flat = add.op("Flatten", codes.value, axis=rank - 1)
            matrix = self._activations.dequantized(replace(codes, value=flat))
        inputs = matrix, self._weights.dequantized(rows), *([] if bias is None else [bias])
        product = add.op("Gemm", *inputs, transB=1)
        return product if rank == 2 else self._unflattened(product, codes.value, len(rows.codes))

    def _unflattened(self, product: ir.Value, input: ir.Value, outputs: int) -> ir.Value:
        add = self._add
        sizes = add.op("Concat", add.op("Shape", input, end=-1), [outputs], axis=0)
        return add.op("Reshape", product, sizes, allowzero=1)

    def _columns(self, rows: QuantizedTensor) -> tuple[ir.Value, ir.Value]:
        """The codes, with a column for each output, and their zero points."""
        add, (codes, zero_point) = self._add, self._weights.codes(rows)
        shared = shared_zero_point(zero_point)
        stored = add.stored(f"{rows.name}_zero_point", zero_point if shared is None else shared)
        return add.op("Transpose", codes, perm=[1, 0]), stored

    def _per_tensor(self, input: TensorCodes, rows: QuantizedTensor) -> ir.Value:
        """The runtime fuses these standard ops into DynamicQuantizeMatMul."""
        add, (columns, zero_point) = self._add, self._columns(rows)
        sums = add.op("MatMulInteger", input.codes, columns, input.zero_point, zero_point)
        scale = add.op("Mul", input.scale, self._weights.scale(rows))
        return add.op("Mul", add.cast(sums, torch.float32), scale)

    def _per_token(self, tokens: RowCodes, rows: QuantizedTensor) -> ir.Value:
        """The kernel takes one zero point for all tokens, so the rest is added after it."""
        add, (columns, zero_point) = self._add, self._columns(rows)
        common = tokens.zero_points if isinstance(tokens.zero_points, int) else 128
        product = add.op(
            f"{RUNTIME_DOMAIN}::MatMulIntegerToFloat",
            *(tokens.codes, columns, tokens.scales, self._weights.scale(rows)),
            *(torch.tensor(common).byte(), zero_point),
        )
        if not isinstance(tokens.zero_points, int):
            totals = rows.codes.sum(1) - rows.codes.size(1) * rows.zero_point.long()
            sums = add.stored(f"{rows.name}_sums", (totals * rows.scale)[None])
            steps = add.op("Sub", torch.tensor(common).float(), tokens.zero_points)
            product = add.op("Gemm", add.op("Mul", steps, tokens.scales), sums, product)
        return self._unflattened(product, tokens.source, len(rows.codes))

    def _per_block(self, rounded: ir.Value, input: BlockCodes, rows: QuantizedTensor) -> ir.Value:
        weights, alike = self._weights, in_blocks_of(rows, input.size)
        if alike is None or (blocks := weights.blocks(alike)) is None:
            return self._weight_only(rounded, rows)
        # At this level, the kernel gives wrong results with a grid that is no initializer.
        grid = [weights.scale_matrix(alike)]
        if alike.zero_point.any():
            grid.append(weights.stored_zero_points(alike, blocks))
        # It does not show its codes, which near a tie may not be those of a tap. So in the twin it
        # reads the tapped values, which it rounds to themselves.
        product: Any = self._n_bits(rounded, rows, blocks, grid, accuracy_level=_INT8_ACCURACY)
        product.producer().meta[UNROUNDED] = input.source
        return product

    def _weight_only(self, input: ir.Value, rows: QuantizedTensor) -> ir.Value:
        add, weights, blocks = self._add, self._weights, self._weights.blocks(rows)
        if blocks is None:
            return add.op("MatMul", input, add.op("Transpose", weights.widened(rows), perm=[1, 0]))
        # Written out, as the runtime's own fusion would also round the input to 8 bits.
        grid = [weights.at_inputs(weights.scale_matrix(rows), rows, blocks.size)]
        if rows.zero_point.any():
            grid.append(weights.packed_zero_points(rows, blocks))
        return self._n_bits(input, rows, blocks, grid)

    def _n_bits(
        self, input: ir.Value, rows: QuantizedTensor, blocks: Blocks, grid: Any, **options: int
    ) -> ir.Value:
        options |= {"N": rows.codes.size(0), "K": rows.codes.size(1), "bits": blocks.bits}
        op_type = f"{RUNTIME_DOMAIN}::MatMulNBits"
        return self._add.op(op_type, input, blocks.data, *grid, block_size=blocks.size, **options)
