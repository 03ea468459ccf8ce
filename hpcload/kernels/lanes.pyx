"""The integer divisions of a block order. `loader/orders/blocks.py` defines the terms."""

from libc.stdint cimport int64_t

import numpy as np


def locate(
    const int64_t[:] positions,
    const int64_t[::1] lane_blocks,
    const int64_t[::1] first_slots,
    int64_t block_rows,
    int64_t short_rows,
    int64_t short_lane,
    int64_t short_start,
):
    """Return each position's slot, and how many rows that slot's block has given before it.

    The lanes' full blocks, end to end, fill the slots. The short block has the slot -1.
    `short_start` is how many rows `short_lane` gives before that block.
    """
    cdef int64_t lanes = lane_blocks.shape[0]
    cdef int64_t turns = np.sum(lane_blocks)
    cdef int64_t whole_rounds = short_rows or block_rows
    cdef int64_t whole_positions = whole_rounds * turns
    cdef int64_t late_turns = max(turns - 1, 1)
    cdef int64_t i, position, rounds, turn, lane, taken
    found_slots = np.empty(positions.shape[0], np.int64)
    found_rows = np.empty(positions.shape[0], np.int64)
    cdef int64_t[::1] slots = found_slots
    cdef int64_t[::1] rows = found_rows
    for i in range(positions.shape[0]):
        position = positions[i]
        if position < whole_positions:
            rounds = position // turns
            turn = position % turns
        else:
            rounds = whole_rounds + (position - whole_positions) // late_turns
            turn = (position - whole_positions) % late_turns
        lane = turn % lanes
        taken = rounds * lane_blocks[lane] + turn // lanes
        if lane == short_lane:
            taken -= max(rounds - short_rows, 0)  # the turns that late rounds lack
            if short_start <= taken < short_start + short_rows:
                slots[i] = -1
                rows[i] = taken - short_start
                continue
            if taken >= short_start:
                taken -= short_rows
        slots[i] = first_slots[lane] + taken // block_rows
        rows[i] = taken % block_rows
    return found_slots, found_rows
