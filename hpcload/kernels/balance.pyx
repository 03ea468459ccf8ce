"""Cut a global batch into micro-batches by cost, and assign work so that the ranks' loads agree."""

from libc.stdint cimport int64_t, uint32_t, uint64_t

import numpy as np

cdef int ROUNDS = 8  # of swaps
cdef double EVEN = 0.995  # the ratio of two loads from which no swap is sought

cdef extern from *:
    # From the top bits down: a rank's total cost, its count of items and its number. Doubles of 0
    # or more sort as their bits do, so one comparison without a branch finds the lighter rank.
    ctypedef unsigned long long Load "unsigned __int128"

ctypedef union Cost:
    double value
    uint64_t bits


def rising_order(keys):
    """Return what a stable argsort would, for up to 2**32 keys of uint64.

    NumPy's plain sort is vectorised, so each half of the keys is sorted with the positions in its
    low bits.
    """
    order = None
    varying = int(np.bitwise_or.reduce(keys ^ keys[:1]))
    for shift in 0, 32:
        if not varying >> shift & 0xFFFFFFFF:
            continue
        if order is None:
            packed = keys >> shift
        else:
            packed = keys[order] >> shift
        packed <<= 32
        packed |= np.arange(len(keys), dtype=np.uint64)
        packed.sort()
        packed &= 0xFFFFFFFF
        if order is None:
            order = packed.view(np.int64)
        else:
            order = order[packed.view(np.int64)]
    if order is None:
        return np.arange(len(keys))
    return order


def falling_order(costs):
    """Return the stable descending argsort of costs of 0 or more."""
    return rising_order(~np.abs(costs).view(np.uint64))


def cut_under(const double[::1] falling, double budget, int64_t most):
    """Return the bounds of groups whose size times their first cost is within `budget`.

    `falling` has the costs in descending order. A group has from one to `most` items.
    """
    cdef int64_t n = falling.shape[0], groups = 0, at = 0, size
    cdef int64_t[::1] bounds = np.zeros(n + 1, np.int64)
    with nogil:
        while at < n:
            size = 1
            while size < min(most, n - at) and (size + 1) * falling[at] <= budget:
                size += 1
            at += size
            groups += 1
            bounds[groups] = at
    return bounds.base[:groups + 1]


cdef _assign_in_turn(const double[::1] falling, int64_t size):
    # Graham's LPT rule: each cost goes to the least loaded rank, which a tournament finds. Rank r
    # is leaf size + r, and each inner node keeps the loser of its match (Knuth, TAOCP 5.4.1).
    cdef int64_t[::1] ranks = np.empty(falling.shape[0], np.int64)
    cdef uint64_t[::1] memory = np.empty(4 * size, np.uint64)
    cdef Load *tree = <Load *>&memory[0]
    cdef Load load, other
    cdef Cost cost
    cdef int64_t i, at
    with nogil:
        for i in range(size):
            tree[size + i] = i
        for at in range(size - 1, 0, -1):
            tree[at] = min(tree[2 * at], tree[2 * at + 1])
        load = tree[1]
        for at in range(1, size):
            tree[at] = max(tree[2 * at], tree[2 * at + 1])
        for i in range(falling.shape[0]):
            ranks[i] = <uint32_t>load
            cost.bits = load >> 64
            cost.value += falling[i]
            load = <Load>cost.bits << 64 | (<uint64_t>load + (1ULL << 32))
            at = (size + ranks[i]) >> 1
            while at:
                other = tree[at]
                tree[at] = max(load, other)
                load = min(load, other)
                at >>= 1
    return ranks.base


cdef bint _swap(
    const double *costs, int64_t *heavy, int64_t heavies, int64_t *light, int64_t lights, double gap
) noexcept nogil:
    # Exchange the two items that bring two ranks' loads nearest to each other.
    cdef int64_t i, j, one = -1, other = -1
    cdef double left, least = gap
    for i in range(heavies):
        for j in range(lights):
            left = abs(gap - 2 * (costs[heavy[i]] - costs[light[j]]))
            if left < least:
                least = left
                one = i
                other = j
    if one >= 0:
        heavy[one], light[other] = light[other], heavy[one]
    return one >= 0


def assign_evenly(const double[::1] falling, int64_t size):
    """Return one of `size` ranks for each of some descending costs, keeping the top load small."""
    ranks = _assign_in_turn(falling, size)
    totals = np.bincount(ranks, falling, size)
    if falling.shape[0] <= size or totals.min() >= EVEN * totals.max():
        return ranks
    counts = np.bincount(ranks, minlength=size)
    cdef int64_t[::1] members = rising_order(ranks.view(np.uint64)), count = counts
    cdef int64_t[::1] first = counts.cumsum() - counts, order
    cdef double[::1] loads
    cdef int64_t turn, k, light, heavy, half = size // 2
    cdef bint swapped = False
    holders = np.arange(size).repeat(counts)
    # The rule leaves a few percent where ranks have few items, so heavy and light ones trade.
    for turn in range(ROUNDS):
        loads = np.bincount(ranks, falling, size)
        order = loads.base.argsort(kind="stable")
        swapped = False
        with nogil:
            for k in range(half):
                light = order[(k + turn) % half]
                heavy = order[size - 1 - k]
                if loads[light] < EVEN * loads[heavy]:
                    swapped |= _swap(
                        &falling[0], &members[first[heavy]], count[heavy],
                        &members[first[light]], count[light], loads[heavy] - loads[light],
                    )
        if not swapped:
            break
        ranks[members.base] = holders
    return ranks
