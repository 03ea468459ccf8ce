"""Where each row of a store lies, and the choice between replicating, sharding and mapping."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.shared import node_room
from hpcload.comm.topology import Topology
from hpcload.errors import CapacityError, size_text
from hpcload.kernels.shards import Shards, bounds_of, locate
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices

PLACEMENTS = ("auto", "replicated", "sharded", "mapped")
_FILL = 0.9  # of the free memory that "auto" may take; training needs some too


class Layout:
    """Lays the ranks' shares end to end: all on every node, or on each node its own ranks'."""

    def __init__(self, topology: Topology, shards: Shards, sharded: bool) -> None:
        self.topology, self.shards, self.sharded = topology, shards, sharded
        self.first_slot, self.node_rows = self.arrange(np.diff(bounds_of(shards)))

    def arrange(self, amounts: Sequence[int] | Indices) -> tuple[Indices, Indices]:
        """Return where each rank's amount begins on its node, and the total of each node."""
        topology = self.topology
        if not self.sharded:
            offsets = offsets_of(amounts)
            return offsets[:-1], np.full(topology.num_nodes, offsets[-1])
        offsets = offsets_of(np.asarray(amounts)[topology.by_node])
        starts = np.empty(topology.size, np.int64)
        starts[topology.by_node] = offsets[:-1] - offsets[topology.firsts].repeat(topology.counts)
        return starts, offsets[topology.firsts + topology.counts] - offsets[topology.firsts]

    def locate(self, indices: Indices) -> tuple[NDArray[np.int32], Indices]:
        """Return the node that serves each row, and its slot there."""
        if not self.sharded:
            return np.full(len(indices), self.topology.node, np.int32), indices
        owners, places = locate(self.shards, indices)
        return self.topology.node_of[owners], self.first_slot[owners] + places


def choose(channel: Channel, what: str, held: Indices, unmappable: int | None) -> str:
    """Return the fastest placement that fits. Collective.

    `held` gives the bytes of each rank's shard, and `unmappable` those that cannot stay on disk,
    or None if none can.
    """
    topology, total = channel.topology, int(held.sum())
    rooms = channel.gather(what, node_room(topology) if topology.local_rank == 0 else None)
    nodes = [room for room in rooms if room is not None]
    free = np.array([room.free for room in nodes])
    shares = np.bincount(topology.node_of, held).astype(np.int64)
    # The other parts of a split world may be filling the same nodes at this moment.
    ours = free * np.array(channel.gather(what, topology.node_fraction))[topology.leaders]
    if total <= _FILL * ours.min():
        return "replicated"
    if (shares <= _FILL * ours).all():
        return "sharded"
    if unmappable is not None and unmappable <= _FILL * free.min():
        return "mapped"
    if (shares <= _FILL * free).all():
        return "sharded"
    node = int((shares - free).argmax())
    raise shared_by_all(
        CapacityError(
            f"The data needs {size_text(total)}. Sharded, {size_text(shares[node])} would go to "
            f"{topology.host(topology.leaders[node])}, where {nodes[node].source} leaves "
            f"{size_text(free[node])} free, of which a store takes at most {_FILL:.0%}. Use more "
            "nodes or memory, or files that can stay on disk: any but .npz, gzip and Zstandard. "
            "store.map(function, to=folder) makes such files of compressed text."
        )
    )
