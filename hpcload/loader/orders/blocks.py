"""A shuffle for chunked data, in which a random row would cost a whole chunk.

The rows are cut into blocks, and the blocks are shared out at random among some *lanes*. Each lane
goes through its blocks one at a time, each in a random order, and the lanes take turns. So a batch
draws evenly on all lanes, only one block of each lane is in use, and the rank count plays no part.

The epoch is divided into *rounds*. A round has one *turn* for each block, and turn t belongs to
lane t % lanes. So a lane with more blocks gives rows faster, and all lanes end together. The last
block may be short. Once there have been as many rounds as it has rows, rounds lack their last turn.

Stored loader states depend on every constant and step here.
"""

import numpy as np

from hpcload.kernels.keyed_random import keys
from hpcload.kernels.lanes import locate
from hpcload.kernels.permutation import Permutation
from hpcload.loader.orders.block_sizes import Blocks, FileOrder
from hpcload.store.schema import Indices
from hpcload.streams.purposes import Purpose

_RUN = 8  # neighbouring blocks stay together, so that a chunk that two of them share is read once


class BlockOrder:
    """The `Order` of one epoch of `n` rows."""

    def __init__(
        self, n: int, blocks: Blocks, seed: int, epoch: int, file_order: FileOrder | None = None
    ) -> None:
        self.lanes = blocks.lanes
        self._n = n
        self._block_rows = blocks.rows
        self._file_order = file_order
        self._full_blocks, self._short_rows = divmod(n, blocks.rows)
        self._turns = max(self._full_blocks + bool(self._short_rows), 1)
        self._whole_rounds = self._short_rows or blocks.rows

        seeds = keys(seed, epoch, Purpose.BLOCK_ORDER, np.arange(6)).tolist()
        self._run_order = Permutation(self._full_blocks // _RUN, seeds[0])
        self._first_mix = Permutation(blocks.rows, seeds[1])
        self._second_mix = Permutation(blocks.rows, seeds[2])
        self._short_order = Permutation(self._short_rows, seeds[3])
        self._block_shift = seeds[4] % max(self._full_blocks, 1)
        self._rotation_seed = seeds[5]

        lanes = np.arange(self.lanes)
        self._lane_blocks = (self._turns - 1 - lanes) // self.lanes + 1
        self._short_lane = -1  # the lane with a round's last turn has the short block, if any
        if self._short_rows:
            self._short_lane = (self._turns - 1) % self.lanes
        blocks_before_short = seeds[3] % int(self._lane_blocks[self._short_lane])
        self._short_start = blocks_before_short * blocks.rows  # among that lane's rows
        full_blocks = self._lane_blocks - (lanes == self._short_lane)
        self._first_slots = np.cumsum(full_blocks) - full_blocks

    def __len__(self) -> int:
        return self._n

    def _rounds_and_turns(self, positions: Indices) -> tuple[Indices, Indices]:
        rounds, turns = np.divmod(positions, self._turns)
        whole_positions = self._whole_rounds * self._turns
        is_late = positions >= whole_positions
        if is_late.any():
            late_rounds, late_turns = np.divmod(
                positions - whole_positions, max(self._turns - 1, 1)
            )
            rounds = np.where(is_late, self._whole_rounds + late_rounds, rounds)
            turns = np.where(is_late, late_turns, turns)
        return rounds, turns

    def taken(self, positions: Indices, lanes: Indices) -> Indices:
        """Return how many rows the lanes have given before the positions. The two broadcast."""
        rounds, turns = self._rounds_and_turns(positions)
        missed_turns = (lanes == self._short_lane) * np.maximum(rounds - self._short_rows, 0)
        in_earlier_rounds: Indices = rounds * self._lane_blocks[lanes] - missed_turns
        in_this_round: Indices = (turns - lanes - 1) // self.lanes + 1
        return in_earlier_rounds + in_this_round

    def position(self, lanes: Indices, taken: Indices) -> Indices:
        """Return the position at which each lane gives its next row, having given `taken`."""
        turns_a_round = self._lane_blocks[lanes]
        taken_late = np.maximum(taken - self._whole_rounds * turns_a_round, 0)
        whole_rounds, turn = np.divmod(taken - taken_late, turns_a_round)
        turns_a_late_round = np.maximum(turns_a_round - (lanes == self._short_lane), 1)
        late_rounds, late_turn = np.divmod(taken_late, turns_a_late_round)
        round_start: Indices = whole_rounds * self._turns + late_rounds * (self._turns - 1)
        in_round: Indices = (turn + late_turn) * self.lanes + lanes
        return round_start + in_round

    def __getitem__(self, positions: Indices) -> Indices:
        slots, taken = locate(
            positions.reshape(-1),
            self._lane_blocks,
            self._first_slots,
            self._block_rows,
            self._short_rows,
            self._short_lane,
            self._short_start,
        )
        short = np.flatnonzero(slots < 0)
        slots[short] = 0  # for now, so that all can go through the same arithmetic
        blocks = self._blocks_in(slots)
        samples = blocks * self._block_rows + self._rows_within(blocks, taken)
        samples[short] = self._full_blocks * self._block_rows + self._short_order[taken[short]]
        if self._file_order is not None:
            samples = self._file_order.rows_at(samples)
        return samples.reshape(positions.shape)

    def _blocks_in(self, slots: Indices) -> Indices:
        """Return the block in each slot. Whole runs of slots are permuted, and then all rotated."""
        if len(self._run_order):
            runs = slots // _RUN
            is_in_run = runs < len(self._run_order)
            moves = self._run_order[runs * is_in_run] - runs
            slots = slots + moves * is_in_run * _RUN
        return _wrapped(slots + self._block_shift, max(self._full_blocks, 1))

    def _rows_within(self, blocks: Indices, taken: Indices) -> Indices:
        """Return the row that each block gives after `taken` others.

        A rotation between two permutations gives each block an order of its own.
        """
        block_keys = keys(self._rotation_seed, 0, Purpose.BLOCK_ORDER, blocks)
        rotations = (block_keys % np.uint64(self._block_rows)).astype(np.int64)
        return self._second_mix[_wrapped(self._first_mix[taken] + rotations, self._block_rows)]


def _wrapped(numbers: Indices, modulus: int) -> Indices:
    """Return `numbers % modulus` without a division, for numbers below twice the modulus."""
    return numbers - modulus * (numbers >= modulus)
