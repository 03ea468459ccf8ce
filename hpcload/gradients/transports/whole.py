"""The algorithms that know no nodes: each rank's whole buffer goes through one allreduce."""

import math

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.accumulators.weighted import WeightedAccumulator
from hpcload.gradients.options import Options
from hpcload.gradients.transports.norms import clip_in_place, norm_of
from hpcload.kernels.accumulate import blend


class WholeTransport:
    """A `Transport` for the algorithms "mpi" and "ring"."""

    def __init__(self, world: World, sums: WeightedAccumulator, options: Options) -> None:
        self._allreducer = context_of(world).allreducer
        self._mailboxes = channel_of(world).mailboxes
        self._local = world.local_rank
        self._scales = sums.scales
        self._options = options
        self._buffers = [rows[self._local] for rows in sums.rows.values()]

    def exchange(self) -> float:
        share = self._scales.shares()[self._local : self._local + 1]
        for flat in self._buffers:
            blend(flat[None], share, flat[None])
            self._allreducer.allreduce(flat, "sum", self._options.algorithm)
        norm = math.hypot(*map(norm_of, self._buffers))
        self._mailboxes.barrier()
        clip_in_place(self._buffers, self._options.clip(norm))
        return norm
