"""Which ranks share a node."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable

import numpy as np

from hpcload.comm.mpi import MPI


class Topology:
    """Where each rank of a communicator runs. Collective to make.

    `leaders` has each node's first rank, and `counts` its number of ranks. `lanes` is the largest
    count: the hierarchical allreduce cuts a buffer into that many slices.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank = comm.rank
        self.size = comm.size
        self.node_comm = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank))
        self.local_rank = self.node_comm.rank
        self.local_size = self.node_comm.size
        neighbours = self.node_comm.allgather((self.rank, os.getpid()))
        self.pids: dict[int, int] = dict(neighbours)  # of this node's ranks
        mine = np.array(
            [(neighbours[0][0], socket.gethostname().encode())], [("leader", "i4"), ("host", "S64")]
        )
        everyone = np.empty(self.size, mine.dtype)
        comm.Allgather(mine.view(np.uint8), everyone.view(np.uint8))
        self.leaders, node_of, self.counts = np.unique(
            everyone["leader"], return_inverse=True, return_counts=True
        )
        self.node_of = node_of.astype(np.int32)
        self.node = int(node_of[self.rank])
        self.num_nodes = len(self.leaders)
        self.lanes = int(self.counts.max())
        self._hosts = everyone["host"][self.leaders]
        self.by_node = np.argsort(node_of, kind="stable")
        self.firsts = np.cumsum(self.counts) - self.counts  # of each node, in `by_node`
        self.is_part = False
        self.node_fraction = 1.0  # after a split: this part's share of the ranks on this node
        self._numbers = np.arange(self.size)  # in the whole world

    def place_within(self, outer: Topology, colors: list[int]) -> None:
        """Note that these are the ranks of `outer` that have this rank's color."""
        self.is_part = True
        self.node_fraction = outer.node_fraction * self.local_size / outer.local_size
        self._numbers = outer._numbers[np.equal(colors, colors[outer.rank])]

    def lane(self, lane: int) -> list[int]:
        """Return the rank of each node that serves `lane`. On a smaller node, each has several."""
        return list(self.by_node[self.firsts + lane % self.counts].tolist())

    def host(self, rank: int) -> str:
        """Return the name of the host of `rank`."""
        return str(self._hosts[self.node_of[rank]].decode())

    def name(self, rank: int) -> str:
        """Return how messages refer to `rank`: by its number in the whole world."""
        return f"rank {self._numbers[rank]} on {self.host(rank)}"

    def names(self, ranks: Iterable[int], most: int = 8) -> str:
        """Return how messages refer to several ranks."""
        ranks = list(ranks)
        text = ", ".join(map(self.name, ranks[:most]))
        if len(ranks) > most:
            text += f" and {len(ranks) - most:,} more"
        return text
