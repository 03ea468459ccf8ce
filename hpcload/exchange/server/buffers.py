"""Shared memory through which arrays pass between a client and the servers of its own node.

MPI would copy them in small pieces, each of which waits for both sides to get a core.
"""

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
    """Allocate, for each rank of this node, a copy of the arrays that the node serves. Collective.

    `held` has the names that each server rank holds.
    """
    neighbours = channel.topology.pids
    starts = {}
    total = 0
    for server, names in held.items():
        if server in neighbours:
            for name in names:
                starts[name] = total
                total += aligned(math.prod(forms.shapes[name]) * forms.dtypes[name].itemsize)
    buffers: dict[int, Buffers] = {}
    for rank, row in zip(neighbours, allocate_rows(channel, total, what), strict=True):
        buffers[rank] = {
            name: np.ndarray(forms.shapes[name], forms.dtypes[name], row[start:])
            for name, start in starts.items()
        }
    return buffers
