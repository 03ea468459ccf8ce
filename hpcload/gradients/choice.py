"""Which accumulator and transport fit a job whose gradients are summed in host memory."""

import numpy as np

from hpcload.comm.world import World
from hpcload.gradients.accumulators.binned import BinnedAccumulator
from hpcload.gradients.accumulators.weighted import WeightedAccumulator
from hpcload.gradients.layout import Forms, Layout, Slices
from hpcload.gradients.options import Options
from hpcload.gradients.transports.digits import DigitTransport
from hpcload.gradients.transports.lanes import LaneTransport
from hpcload.gradients.transports.node import NodeTransport, own_spans
from hpcload.gradients.transports.overlap import OverlapTransport, worth_overlapping
from hpcload.gradients.transports.sharded import ShardedTransport
from hpcload.gradients.transports.whole import WholeTransport
from hpcload.gradients.window import Sums, Window


def host_window(world: World, what: str, forms: Forms, options: Options) -> Window:
    """Return a window for a fixed set of arrays. Collective."""
    window = Window(world, what, options)
    window.take(lambda: host_sums(world, what, Layout(forms), options))
    return window


def host_sums(
    world: World,
    what: str,
    layout: Layout,
    options: Options,
    *,
    overlap: bool = False,
    slices: Slices | None = None,
) -> Sums:
    """Compose an accumulator with a transport. Collective.

    `overlap` says that the caller can start an exchange early. With `slices`, a rank needs only
    its own of the mean, and clips them itself: `options` must have no `max_norm`.
    """
    by_node = options.algorithm in ("auto", "hierarchical")
    in_node = by_node and world.num_nodes == 1
    only_float32 = list(layout.lengths) == [np.float32]
    if options.reproducible:
        bins = BinnedAccumulator(world, what, layout, defers=in_node and only_float32)
        return Sums(layout, bins, DigitTransport(world, bins, options, in_node))
    if in_node and only_float32 and slices is None:
        sums = WeightedAccumulator(world, what, layout, own_spans(world, layout))
        return Sums(layout, sums, NodeTransport(world, what, sums, options))
    sums = WeightedAccumulator(world, what, layout, {})
    if by_node and slices is not None:
        sharded = ShardedTransport(world, what, sums, options, slices)
        # At once, so that a rank never holds a second gradient of the whole model.
        return Sums(layout, sums, sharded, takes_at_once=True)
    if by_node and world.num_nodes > 1 and overlap and worth_overlapping(layout):
        early = OverlapTransport(world, what, sums, options)
        return Sums(layout, sums, early.lanes, early)
    if by_node or options.compression:  # only lanes leave the values within a node unrounded
        return Sums(layout, sums, LaneTransport(world, what, sums, options, layout.buffers))
    return Sums(layout, sums, WholeTransport(world, sums, options))
