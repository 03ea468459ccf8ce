"""Where each row of a store lies, and the choice between replicating, sharding and mapping."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.shared import node_room
from hpcload.comm.topology import Topology
from hpcload.errors import CapacityError, choice, integer, size_text
from hpcload.kernels.shards import KINDS, Shards, bounds_of, locate
from hpcload.store.memory.codec import COMPRESSIONS
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices

PLACEMENTS = ("auto", "replicated", "sharded", "mapped")
_FILL = 0.9  # of the free memory that "auto" may take; training needs some too


class PlacementOptions(NamedTuple):
    """The options that all of `Store`'s constructors take. Its docstring explains them."""

    placement: str = "auto"
    shards: str = "block"
    compression: str | None = None
    cache_bytes: int = 0

    def checked(self) -> "PlacementOptions":
        """Return the options as plain values, or raise ArgumentError."""
        return PlacementOptions(
            choice("placement", self.placement, PLACEMENTS),
            choice("shards", self.shards, KINDS),
            choice("compression", self.compression, COMPRESSIONS),
            integer("cache_bytes", self.cache_bytes),
        )


class Layout:
    """Lays the ranks' shards end to end in node memory. A row's position there is its *slot*.

    If it is `sharded`, a node holds the shards of its own ranks. Else every node holds them all.
    """

    def __init__(self, topology: Topology, shards: Shards, sharded: bool) -> None:
        self.topology = topology
        self.shards = shards
        self.sharded = sharded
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

    `held` gives the bytes of each rank's shard. `unmappable` is the bytes of the fields that cannot
    stay on disk, or None if no field can. Raises CapacityError on every rank if nothing fits.
    """
    topology = channel.topology
    total = int(held.sum())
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
