"""Which way of summing gradients fits a job."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcload.comm.world import World
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.binned import BinnedReducer
from hpcload.gradients.reducers.local import LocalReducer
from hpcload.gradients.reducers.overlap import OverlappedReducer, worth_overlapping
from hpcload.gradients.reducers.reducer import Reducer, Slice
from hpcload.gradients.reducers.sharded import ShardedReducer
from hpcload.gradients.reducers.weighted import WeightedReducer


def make_reducer(
    world: World,
    what: str,
    forms: Mapping[Any, tuple[int, np.dtype[Any]]],
    options: Options,
    *,
    overlap: bool = False,
    slices: Sequence[Sequence[Slice]] | None = None,
) -> Reducer:
    """`overlap` says that the caller can start an exchange early. Collective.

    With `slices` of each array, a rank needs only its own of the mean.
    """
    kind: type[Reducer] = WeightedReducer
    if options.reproducible:
        kind = BinnedReducer
    elif options.algorithm in ("auto", "hierarchical"):
        if slices is not None:
            return ShardedReducer(world, what, forms, options, slices)
        if world.num_nodes == 1 and {dtype.itemsize for _, dtype in forms.values()} == {4}:
            kind = LocalReducer
        elif world.num_nodes > 1 and overlap:
            nbytes = sum(length * dtype.itemsize for length, dtype in forms.values())
            kind = OverlappedReducer if worth_overlapping(nbytes) else kind
    return kind(world, what, forms, options)
