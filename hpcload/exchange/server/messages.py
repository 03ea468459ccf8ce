"""The messages between a parameter server's ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.mpi import MAX_COUNT, MPI
from hpcload.comm.requests import held

# The MPI tags. REQUEST is for clients' requests to the first server, and its orders to the others.
REQUEST, PUSHED, PULLED, REPLY = range(4)
# What a server sends instead of arrays, once it has read or written a client's buffers.
DONE = [np.zeros(1, np.uint8)]


def post(
    start: Callable[..., MPI.Request], arrays: Iterable[NDArray[Any]], rank: int, tag: int
) -> list[MPI.Request]:
    """Start to send or receive contiguous arrays. Each request keeps its array alive."""
    requests = []
    for array in arrays:
        flat = array.reshape(-1)
        for at in range(0, len(flat), MAX_COUNT):
            requests.append(held(start(flat[at : at + MAX_COUNT], rank, tag)))
    return requests
