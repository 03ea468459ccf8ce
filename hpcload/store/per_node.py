"""Arrays that every rank needs, held once a node."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.shared import aligned, allocate
from hpcload.store.ragged import offsets_of


def once_a_node(
    channel: Channel, what: str, make: Callable[[], Sequence[NDArray[Any]]]
) -> list[NDArray[Any]]:
    """Return the flat arrays that each node's first rank makes, in shared memory. Collective."""
    made: Sequence[NDArray[Any]] = ()
    with channel.together(what):
        if channel.topology.local_rank == 0:
            made = make()
    forms = channel.topology.node_comm.bcast([(len(each), each.dtype) for each in made])
    places = offsets_of([aligned(count * dtype.itemsize) for count, dtype in forms])
    memory = allocate(channel, int(places[-1]), what)
    arrays = [np.ndarray(n, dtype, memory[places[k] :]) for k, (n, dtype) in enumerate(forms)]
    for array, values in zip(arrays, made, strict=False):
        array[:] = values
    channel.agree(what)
    return arrays
