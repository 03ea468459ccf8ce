"""Find which source of a mixture has each position, by descending a binary tree of weights.

Stored loader states depend on every step here.
"""

from libc.stdint cimport int64_t

import numpy as np


def descend(
    const int64_t[::1] positions, const int64_t[:, ::1] children, const double[::1] fractions,
    int64_t root, int64_t leaves
):
    """Return the leaf that has each position, and how many earlier positions that leaf has.

    Nodes below `leaves` are leaves. An inner node gives `fractions[node]` of its positions, evenly
    spaced, to `children[node, 0]`, and the rest to `children[node, 1]`.
    """
    cdef int64_t[::1] nodes = np.full(positions.shape[0], root), counts = np.array(positions)
    cdef int64_t[::1] unfinished = np.arange(positions.shape[0] if root >= leaves else 0)
    cdef int64_t i, k, n, node, light, heavy, count, left = unfinished.shape[0]
    with nogil:
        while left:  # a level at a time, so that no branch depends on the way taken
            count = left
            left = 0
            for k in range(count):
                i = unfinished[k]
                node = nodes[i]
                n = counts[i]
                light = _floor(n * fractions[node] + 0.5)
                heavy = _floor((n + 1) * fractions[node] + 0.5) == light
                node = children[node, heavy]
                nodes[i] = node
                counts[i] = light + heavy * (n - 2 * light)
                unfinished[left] = i
                left += node >= leaves
    return nodes.base, counts.base


cdef inline int64_t _floor(double x) noexcept nogil:
    return <int64_t>x - (x < <int64_t>x)
