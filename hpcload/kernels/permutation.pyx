"""The shuffle: a seeded LCG keys a Feistel network, and cycle-walking keeps it below n.

Stored loader states depend on every constant here.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t

from hpcload.kernels.native cimport absorb, cloned, scramble

import numpy as np

from hpcload.errors import ArgumentTypeError, RangeError, integer

cnp.import_array()

cdef enum:
    ROUNDS = 8
    BLOCK = 2048
    LANES = 16  # of the widest vector
    MIN_BITS = 6  # smaller networks reach the orders of a few items unevenly

ctypedef struct Network:
    uint64_t n
    uint64_t keys[ROUNDS]
    int low_bits
    int high_bits


cdef inline uint32_t _round(uint32_t half, uint64_t key, int bits) noexcept nogil:
    half = (half ^ <uint32_t>key) * 0x9E3779B1U
    half = ((half ^ (half >> 15)) + <uint32_t>(key >> 32)) * 0x85EBCA6BU
    return half >> (32 - bits)


cdef cloned _encipher(const Network *net, uint64_t *values, int count, bint inverse) noexcept nogil:
    cdef uint32_t low[BLOCK]
    cdef uint32_t high[BLOCK]
    cdef int low_bits = net.low_bits, high_bits = net.high_bits, i, r
    cdef uint32_t low_mask = (1ULL << low_bits) - 1, high_mask = (1ULL << high_bits) - 1
    cdef int padded = (count + LANES - 1) & -LANES  # so that no round has a scalar tail
    cdef uint64_t first, second
    if count == 0:
        return
    for i in range(padded - LANES, padded):
        low[i] = 0
        high[i] = 0
    for i in range(count):
        low[i] = values[i] & low_mask
        high[i] = values[i] >> low_bits
    for r in range(0, ROUNDS, 2):
        if inverse:
            first = net.keys[ROUNDS - 2 - r]
            second = net.keys[ROUNDS - 1 - r]
            for i in range(padded):
                low[i] = (low[i] - _round(high[i], second, low_bits)) & low_mask
                high[i] = (high[i] - _round(low[i], first, high_bits)) & high_mask
        else:
            first = net.keys[r]
            second = net.keys[r + 1]
            for i in range(padded):
                high[i] = (high[i] + _round(low[i], first, high_bits)) & high_mask
                low[i] = (low[i] + _round(high[i], second, low_bits)) & low_mask
    for i in range(count):
        values[i] = (<uint64_t>high[i] << low_bits) | low[i]


cdef void _cycle_walk(
    const Network *net, uint64_t *values, int64_t total, bint inverse
) noexcept nogil:
    # Values that land past n are packed together and go round again, so every pass is vectorised.
    cdef uint64_t strays[BLOCK]
    cdef int places[BLOCK]
    cdef uint64_t value, n = net.n
    cdef int64_t count, left, i
    cdef int place
    while total > 0:
        count = min(total, <int64_t>BLOCK)
        _encipher(net, values, count, inverse)
        left = 0
        for i in range(count):
            value = values[i]
            strays[left] = value
            places[left] = i
            left += value >= n
        while left:
            count = left
            left = 0
            _encipher(net, strays, count, inverse)
            for i in range(count):
                value = strays[i]
                place = places[i]
                values[place] = value
                strays[left] = value
                places[left] = place
                left += value >= n
        values += BLOCK
        total -= BLOCK


def as_indices(indices, n):
    """Return a new int64 array of `indices`, with negative ones counted from `n`."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(n), dtype=np.int64)
    given = np.asarray(indices)
    if given.size == 0:
        return np.empty(given.shape, np.int64)
    if given.dtype.kind not in "iu":
        raise ArgumentTypeError(f"Indices must be integers, not {given.dtype}.")
    least = int(given.min())
    most = int(given.max())
    if least < -n or most >= n:
        raise RangeError(f"Index {most if most >= n else least:,} is outside the {n:,} samples.")
    result = given.astype(np.int64, order="C")
    if least < 0:
        result[result < 0] += n
    return result


cdef class Permutation:
    """Permutation(n, seed=0, epoch=0)
--

    A shuffled order of range(n): any position in constant time and memory. Needs no MPI.

    `p[i]` is an int; `p[a:b]` and `p[positions]` are int64 arrays.
    """

    cdef Network net
    cdef readonly uint64_t seed, epoch

    def __init__(self, n, seed=0, epoch=0):
        self.net.n = integer("n", n)
        self.seed = integer("seed", seed, 0, 2**64 - 1)
        self.epoch = integer("epoch", epoch, 0, 2**64 - 1)
        cdef int bits = max(int(n - 1).bit_length(), <int>MIN_BITS)
        self.net.low_bits = bits // 2
        self.net.high_bits = bits - bits // 2
        # Hash the seed, the epoch and n into the LCG's first state.
        cdef uint64_t state = absorb(absorb(self.seed, self.epoch), self.net.n)
        for r in range(ROUNDS):
            state = state * 6364136223846793005ULL + 1442695040888963407ULL
            self.net.keys[r] = scramble(state)

    def __len__(self):
        return self.net.n

    def __getitem__(self, positions):
        return self._map(positions, False)

    def __iter__(self):
        for start in range(0, len(self), 4096):
            yield from self[start:start + 4096].tolist()

    def __reduce__(self):
        return Permutation, (self.net.n, self.seed, self.epoch)

    def __repr__(self):
        return f"Permutation({self.net.n}, seed={self.seed}, epoch={self.epoch})"

    def index(self, values):
        """Return the positions at which `values` come: the inverse of indexing."""
        return self._map(values, True)

    cdef _map(self, given, bint inverse):
        cdef cnp.ndarray values = as_indices(given, self.net.n)
        cdef uint64_t *data = <uint64_t *>cnp.PyArray_DATA(values)
        cdef int64_t count = cnp.PyArray_SIZE(values)
        with nogil:
            _cycle_walk(&self.net, data, count, inverse)
        return values if values.ndim else int(values)
