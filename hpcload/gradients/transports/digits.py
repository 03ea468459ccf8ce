"""The reproducible mode's exchange, which sums digits exactly and rounds once."""

import math

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.accumulators.binned import BinnedAccumulator, Bins
from hpcload.gradients.options import Options
from hpcload.gradients.transports.norms import clip_in_place, norm_of
from hpcload.kernels.bins import align, withdraw


class DigitTransport:
    """A `Transport` through the node's memory if `in_node`, and else through allreduce."""

    def __init__(
        self, world: World, sums: BinnedAccumulator, options: Options, in_node: bool
    ) -> None:
        self._allreducer = context_of(world).allreducer
        self._mailboxes = channel_of(world).mailboxes
        self._sums = sums
        self._options = options
        self._in_node = in_node
        self._means = [bins.mean for bins in sums.bins.values()]
        self._slices = [
            (bins, span)
            for bins in sums.bins.values()
            for _, span, _ in self._allreducer.hierarchy.slices(len(bins.mean))
        ]

    def exchange(self) -> float:
        if self._in_node:
            self._reduce_in_node()
        else:
            self._allreduce(self._sums.total, 1.0)
            for bins in self._sums.bins.values():
                self._allreduce(bins, 1 / float(self._sums.total.mean[0]))
        # Each rank takes the whole norm: slices would tie its rounding to the rank count.
        norm = math.hypot(*map(norm_of, self._means))
        clip_in_place(self._means, self._options.clip(norm))
        return norm

    def _reduce_in_node(self) -> None:
        """Write this rank's slices of the mean to every rank of the node."""
        total = self._sums.total
        withdraw(total.all_levels, total.all_digits, 1.0, total.mean[None])
        factor = 1 / float(total.mean[0])
        lone = self._sums.all_lone.copy()
        for bins, span in self._slices:
            levels = bins.all_levels[:, span]
            withdraw(levels, bins.all_digits[:, :, span], factor, bins.all_means[:, span], lone)
        self._mailboxes.barrier()

    def _allreduce(self, bins: Bins, factor: float) -> None:
        highest = bins.levels.copy()
        self._allreducer.allreduce(highest, "max", self._options.algorithm)
        align(bins.levels, bins.digits, highest)
        self._allreducer.allreduce(bins.digits, "sum", self._options.algorithm)
        withdraw(highest[None], bins.digits[None], factor, bins.mean[None])
