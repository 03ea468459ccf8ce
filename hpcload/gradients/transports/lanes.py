"""Each rank reduces a slice of its node's buffers, and sums that with the other nodes'."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.lane import Lane
from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.accumulators.weighted import WeightedAccumulator
from hpcload.gradients.layout import Slot
from hpcload.gradients.options import Options
from hpcload.gradients.transports.norms import NodeNorms, norm_of
from hpcload.kernels.accumulate import blend, spread
from hpcload.kernels.combine import Op


class Piece(NamedTuple):
    """This rank's part of a bucket, and its way to the other nodes."""

    mean: NDArray[Any]
    rows: NDArray[Any]  # the same stretch of every rank of the node
    lane: Lane
    place: int  # among the partial norms


class LaneTransport:
    """A `Transport` that takes the `buckets` one after another. Collective to make.

    Unless it works `in_place`, the sums stay as they are until `hand_out`.
    """

    def __init__(
        self,
        world: World,
        what: str,
        sums: WeightedAccumulator,
        options: Options,
        buckets: list[Slot],
        *,
        in_place: bool = True,
    ) -> None:
        self._channel = channel_of(world)
        self._scales = sums.scales
        self._options = options
        hierarchy = context_of(world).allreducer.hierarchy
        lanes = self._channel.topology.lanes
        self.norms = NodeNorms(self._channel, what, len(buckets) * lanes)
        self.pieces: list[list[Piece]] = []  # by bucket
        for bucket, (dtype, start, stop) in enumerate(buckets):
            pieces = []
            for number, span, lane in hierarchy.slices(stop - start):
                rows = sums.rows[dtype][:, start:stop][:, span]
                mean = rows[world.local_rank]
                if not in_place:
                    mean = np.empty(rows.shape[1], dtype)
                pieces.append(Piece(mean, rows, lane, bucket * lanes + number))
            self.pieces.append(pieces)

    def exchange(self) -> float:
        shares = self._scales.shares()
        for pieces in self.pieces:
            self.reduce(pieces, shares)
        norm = self.norms.whole()  # every node holds the whole mean, so this needs no traffic
        self.hand_out(self._options.clip(norm))
        return norm

    def reduce(self, pieces: list[Piece], shares: NDArray[Any]) -> None:
        """Form the means of a bucket's pieces, on the thread that their lanes belong to."""
        for mean, rows, lane, place in pieces:
            squares: float | None = blend(rows, shares, mean[None])
            if not self._channel.one_node:
                if self._options.compression and mean.itemsize == 4:
                    lane.allreduce_narrow(mean)
                else:
                    lane.group.allreduce(mean, Op.SUM, 1, self._options.algorithm)
                squares = None
            self.norms.parts[place] = norm_of(mean, squares)

    def hand_out(self, factor: float) -> None:
        """Write `factor` times the means to all ranks of the node, and wait for theirs."""
        for pieces in self.pieces:
            for piece in pieces:
                spread(piece.mean, factor, piece.rows)
        self._channel.mailboxes.barrier()
