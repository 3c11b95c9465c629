"""Shapes and groupings that between them take every way of cutting up the work."""

import pytest

from support import with_memory_order

CHANNELS_LAST = (0, 2, 3, 1)

# name: (shape, grouping, memory order)
SMALL = {
    "zero_dim": ((), {}, None),
    "one_element": ((1,), {"axis": 0}, None),
    "tail_only": ((3,), {}, None),
    "tensor": ((5, 31), {}, None),
    "rows": ((5, 31), {"axis": 0}, None),
    "columns": ((5, 31), {"axis": -1}, None),
    "middle_axis": ((3, 4, 19), {"axis": 1}, None),
    "axis_of_one": ((4, 1, 9), {"axis": 1}, None),
    "channels_last": ((2, 5, 3, 4), {"axis": 1}, CHANNELS_LAST),
    "short_last_block": ((4, 70), {"axis": 1, "block_size": 32}, None),
    "blocks_down_columns": ((7, 11), {"axis": 0, "block_size": 3}, None),
    "blocks_channels_last": ((2, 10, 3, 2), {"axis": 1, "block_size": 4}, CHANNELS_LAST),
    "blocks_transposed": ((6, 5, 4), {"axis": 2, "block_size": 3}, (1, 2, 0)),
    "blocks_of_one": ((3, 9), {"axis": 1, "block_size": 1}, (1, 0)),
    "blocks_on_axis_of_one": ((3, 1, 5), {"axis": 1, "block_size": 4}, (2, 1, 0)),
    "block_longer_than_axis": ((3, 9), {"axis": 1, "block_size": 2**62}, None),
    "empty": ((0, 3), {}, None),
    "empty_groups": ((0, 3), {"axis": 1}, None),
    "no_groups": ((0, 3), {"axis": 0}, None),
    "no_blocks": ((2, 0), {"axis": 1, "block_size": 4}, None),
}

# Large enough for threads.
LARGE = {
    "long_tensor": ((100_003,), {}, None),
    "few_long_rows": ((3, 70_001), {"axis": 0}, None),
    "rows_of_one_large_team": ((9, 8001), {"axis": 0}, None),
    "rows_that_a_team_revisits": ((3, 40_001), {"axis": 0}, None),
    "many_rows": ((301, 257), {"axis": 0}, None),
    "rows_of_nine": ((8001, 9), {"axis": 0}, None),
    "many_columns": ((301, 257), {"axis": 1}, None),
    "very_wide": ((30, 9001), {"axis": 1}, None),
    "one_per_element": ((70_001,), {"axis": 0}, None),
    "three_columns": ((25_001, 3), {"axis": 1}, None),
    "repeated_planes": ((9, 3, 2601), {"axis": 1}, None),
    "twice_repeated_long_rows": ((2, 3, 70_001), {"axis": 1}, None),
    "tiny_planes": ((6001, 3, 4), {"axis": 1}, None),
    "many_tiny_planes": ((17, 701, 7), {"axis": 1}, None),
    "many_blocks": ((301, 250), {"axis": 1, "block_size": 32}, None),
    "long_blocks": ((170_001,), {"axis": 0, "block_size": 70_000}, None),
    "wide_blocks": ((67, 4101), {"axis": 0, "block_size": 32}, None),
    "narrow_blocks": ((5, 5001, 3), {"axis": 1, "block_size": 301}, None),
    "convolution_blocks": ((120, 70, 3, 3), {"axis": 1, "block_size": 32}, None),
}
LAYOUTS = SMALL | LARGE


def samples_in(layout, op, dtype):
    shape, grouping, order = LAYOUTS[layout]
    for sample in op.samples(dtype, shape, **(grouping if op.takes(grouping) else {})):
        if order:
            sample.args = (with_memory_order(sample.args[0], order), *sample.args[1:])
        yield sample


def each_layout(layouts):
    return pytest.mark.parametrize("layout", layouts)
