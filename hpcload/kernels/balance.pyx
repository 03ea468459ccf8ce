"""Cut a global batch into micro-batches by cost, and assign work so that the ranks' loads agree."""

from libc.stdint cimport int64_t

import numpy as np

cdef int ROUNDS = 8  # of swaps
cdef double EVEN = 0.995  # the ratio of two loads from which no swap is sought

ctypedef struct Load:
    double cost
    int64_t items
    int64_t rank


def cut_under(const double[::1] falling, double budget, int64_t most):
    """Return the bounds of groups whose size times their first cost is within `budget`.

    A group has at least one item, and `most` at most.
    """
    cdef int64_t n = falling.shape[0], groups = 0, at = 0, size
    cdef int64_t[::1] bounds = np.zeros(n + 1, np.int64)
    with nogil:
        while at < n:
            size = 1
            while size < min(most, n - at) and (size + 1) * falling[at] <= budget:
                size += 1
            at, groups = at + size, groups + 1
            bounds[groups] = at
    return bounds.base[:groups + 1]


cdef inline bint _lighter(const Load *one, const Load *other) noexcept nogil:
    if one.cost != other.cost:
        return one.cost < other.cost
    return one.items < other.items if one.items != other.items else one.rank < other.rank


cdef _assign_in_turn(const double[::1] falling, int64_t size):
    # Graham's LPT rule: each cost goes to the least loaded rank.
    cdef int64_t[::1] ranks = np.empty(falling.shape[0], np.int64)
    cdef Load[::1] heap = np.zeros(size, [("cost", "f8"), ("items", "i8"), ("rank", "i8")])
    cdef int64_t i, at, child
    cdef Load load
    with nogil:
        for i in range(size):
            heap[i].rank = i
        for i in range(falling.shape[0]):
            load, at, child = heap[0], 0, 1
            load.cost += falling[i]
            load.items += 1
            ranks[i] = load.rank
            while child < size:
                child += child + 1 < size and _lighter(&heap[child + 1], &heap[child])
                if not _lighter(&heap[child], &load):
                    break
                heap[at] = heap[child]
                at, child = child, 2 * child + 1
            heap[at] = load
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
                least, one, other = left, i, j
    if one >= 0:
        heavy[one], light[other] = light[other], heavy[one]
    return one >= 0


def assign_evenly(const double[::1] falling, int64_t size):
    """Return one of `size` ranks for each cost, so that the largest load is small."""
    ranks = _assign_in_turn(falling, size)
    counts = np.bincount(ranks, minlength=size)
    cdef int64_t[::1] members = ranks.argsort(kind="stable"), count = counts
    cdef int64_t[::1] first = counts.cumsum() - counts, order
    cdef double[::1] loads
    cdef int64_t turn, k, light, heavy, half = size // 2
    cdef bint swapped = False
    holders = np.arange(size).repeat(counts)
    # The rule leaves a few percent where ranks have few items, so heavy and light ones trade.
    for turn in range(ROUNDS if falling.shape[0] > size else 0):
        loads = np.bincount(ranks, falling, size)
        order, swapped = loads.base.argsort(kind="stable"), False
        with nogil:
            for k in range(half):
                light, heavy = order[(k + turn) % half], order[size - 1 - k]
                if loads[light] < EVEN * loads[heavy]:
                    swapped |= _swap(
                        &falling[0], &members[first[heavy]], count[heavy],
                        &members[first[light]], count[light], loads[heavy] - loads[light],
                    )
        if not swapped:
            break
        ranks[members.base] = holders
    return ranks
