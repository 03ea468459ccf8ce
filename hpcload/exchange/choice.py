"""Which way of summing gradients fits a job."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.comm.world import World
from hpcload.exchange.binned import BinnedSums
from hpcload.exchange.local import LocalSums
from hpcload.exchange.overlap import OverlappedSums, worth_overlapping
from hpcload.exchange.sums import Options, Sums
from hpcload.exchange.weighted import WeightedSums


def make_sums(
    world: World,
    what: str,
    forms: Mapping[Any, tuple[int, np.dtype[Any]]],
    options: Options,
    *,
    overlap: bool = False,
) -> Sums:
    """`overlap` says that the caller can start an exchange early. Collective."""
    kind: type[Sums] = WeightedSums
    if options.reproducible:
        kind = BinnedSums
    elif options.algorithm in ("auto", "hierarchical"):
        if world.num_nodes == 1 and {dtype.itemsize for _, dtype in forms.values()} == {4}:
            kind = LocalSums
        elif world.num_nodes > 1 and overlap:
            nbytes = sum(length * dtype.itemsize for length, dtype in forms.values())
            kind = OverlappedSums if worth_overlapping(nbytes) else kind
    return kind(world, what, forms, options)
