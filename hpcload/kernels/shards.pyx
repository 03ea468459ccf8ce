"""Which rank holds which samples, and how a global batch is assigned to where its samples are."""

from libc.stdint cimport int32_t, int64_t

from hpcload.kernels.native cimport block_start

import numpy as np

from hpcload.errors import choice, integer
from hpcload.kernels.permutation import Permutation, as_indices

KINDS = ("block", "cyclic", "random")
# No loader reaches this epoch, so random shards are unrelated to every epoch's order.
_SHARD_EPOCH = 2**64 - 1


def block(int64_t n, int64_t parts, int64_t part):
    """Return where the balanced block `part` of range(n) starts and stops."""
    return block_start(n, parts, part), block_start(n, parts, part + 1)


cdef class Shards:
    """Shards(n, size, kind="block", seed=0)
--

    A split of range(n) over `size` ranks: "block", "cyclic" or seeded "random". Needs no MPI.

    Shards differ in length by one at most, and the longer ones come first.
    """

    cdef readonly int64_t n, size
    cdef readonly object kind, seed
    cdef object _bounds
    cdef object order

    def __init__(self, n, size, kind="block", seed=0):
        self.n = integer("n", n)
        self.size = integer("size", size, 1, 2**31 - 1)
        self.kind = str(choice("kind", kind, KINDS))
        self.order = Permutation(n, seed, _SHARD_EPOCH)
        self.seed = self.order.seed
        ranks = np.arange(self.size + 1)
        self._bounds = ranks * (self.n // self.size) + np.minimum(ranks, self.n % self.size)

    def __repr__(self):
        return f"Shards({self.n}, {self.size}, {self.kind!r}, seed={self.seed})"

    def count(self, rank):
        """Return how many samples `rank` holds."""
        rank = integer("rank", rank, 0, self.size - 1)
        return int(self._bounds[rank + 1] - self._bounds[rank])

    def indices(self, rank, positions=slice(None)):
        """Return the samples of `rank`, or those at `positions` within its shard."""
        places = as_indices(positions, self.count(rank))
        if self.kind == "cyclic":
            return places * self.size + rank
        places += self._bounds[rank]
        return self.order[places] if self.kind == "random" else places

    def owner(self, index):
        """Return the rank that holds `index`, or an array of ranks for an array of indices."""
        indices = as_indices(index, self.n)
        ranks = locate(self, indices.reshape(-1))[0].reshape(indices.shape)
        return ranks if ranks.ndim else int(ranks)


def of_counts(counts):
    """Return block shards with these numbers of samples, which need not be balanced."""
    cdef Shards shards = Shards(sum(counts), len(counts))
    shards._bounds = np.cumsum([0, *counts])
    return shards


def bounds_of(Shards shards):
    """Return where each shard starts when they are laid end to end, and where the last stops."""
    return shards._bounds


def locate(Shards shards, indices):
    """Return the owner of each valid index, and its position within that shard."""
    if shards.kind == "cyclic":
        return indices % shards.size, indices // shards.size
    ranks = np.empty(len(indices), np.int64)
    places = np.empty(len(indices), np.int64)
    cdef const int64_t[::1] rows = (
        shards.order.index(indices) if shards.kind == "random" else indices
    )
    cdef const int64_t[::1] bounds = shards._bounds
    cdef int64_t[::1] rank_of = ranks, place_of = places
    cdef double density = shards.size / <double>max(shards.n, 1)
    cdef int64_t i, row, rank, last = shards.size - 1
    with nogil:
        for i in range(rows.shape[0]):
            # The guess is right or next to right unless the ranks brought unequal shares.
            row = rows[i]
            rank = min(<int64_t>(row * density), last)
            while row < bounds[rank]:
                rank -= 1
            while row >= bounds[rank + 1]:
                rank += 1
            rank_of[i] = rank
            place_of[i] = row - bounds[rank]
    return ranks, places


def assign_by_locality(pieces, int64_t total, const int32_t[::1] node_of, int home):
    """Return a batch's shares for the ranks of node `home`. A node takes first what it holds.

    `pieces` yields the `total` samples in order, as arrays of indices and of their owners. Shares
    have the lengths of balanced blocks. What a node holds beyond its ranks' shares fills the nodes
    that hold too few, in node order.
    """
    cdef int64_t size = node_of.shape[0], least = total // size, longer = total % size
    cdef int64_t i, node, spare, kept = 0, skip = 0
    cdef int64_t[::1] room = np.zeros(size, np.int64), batch
    for i in range(size):
        room[node_of[i]] += least + (i < longer)
    node_samples = np.empty(room[home], np.int64)
    surplus = [np.empty(0, np.int64)]
    cdef int64_t[::1] taken = node_samples
    cdef const int64_t[::1] indices, owners
    for indices, owners in pieces:
        batch = np.empty(indices.shape[0], np.int64)
        spare = 0
        with nogil:
            for i in range(indices.shape[0]):
                node = node_of[owners[i]]
                if room[node] == 0:
                    batch[spare] = indices[i]
                    spare += 1
                    continue
                room[node] -= 1
                if node == home:
                    taken[kept] = indices[i]
                    kept += 1
        surplus.append(batch.base[:spare].copy())
    for node in range(home):
        skip += room[node]
    node_samples[kept:] = np.concatenate(surplus)[skip:skip + room[home]]
    shares = {}
    kept = 0
    for i in range(size):
        if node_of[i] == home:
            shares[i] = node_samples[kept:kept + least + (i < longer)]
            kept += least + (i < longer)
    return shares
