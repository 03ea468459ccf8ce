"""Shared memory through which arrays pass between a client and the servers of its own node.

MPI would copy them in small pieces, each of which waits for both sides to get a core.
"""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.shared import aligned, allocate_rows
from hpcload.gradients.shapes import Shapes

Buffers = dict[Any, NDArray[Any]]


def allocate_buffers(
    channel: Channel, what: str, held: dict[int, list[Any]], forms: Shapes
) -> dict[int, Buffers]:
    """Return for each rank of this node room for the arrays that the node serves. Collective."""
    neighbours = channel.topology.pids
    names = [name for rank in held if rank in neighbours for name in held[rank]]
    sizes = [aligned(math.prod(forms.shapes[k]) * forms.dtypes[k].itemsize) for k in names]
    starts = dict(zip(names, itertools.accumulate(sizes, initial=0), strict=False))
    return {
        rank: {
            k: np.ndarray(forms.shapes[k], forms.dtypes[k], row[at:]) for k, at in starts.items()
        }
        for rank, row in zip(neighbours, allocate_rows(channel, sum(sizes), what), strict=True)
    }
