"""Cut a global batch into micro-batches by cost, and assign work so that the ranks' loads agree."""

from libc.stdint cimport int64_t

import numpy as np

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


def assign_evenly(const double[::1] falling, int64_t size):
    """Return a rank for each cost: in turn, the least loaded of `size` (Graham's LPT rule)."""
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
