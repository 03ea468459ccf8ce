"""Find ragged rows by the offsets in their files. For one batch, NumPy's calls cost too much."""

from libc.stdint cimport int64_t

import numpy as np


def find_pairs(
    const int64_t[:] indices,
    const int64_t[::1] bounds,
    const int64_t[:, ::1] part_files,
    int64_t offsets_at,
):
    """Look up valid rows in the parts that `bounds` divides them into.

    Each part has two `part_files`: that of its values, and that of its offsets. Return four rows:
    those files for each index, and the first byte and the size of its pair of offsets.
    """
    cdef int64_t k, part, left, half
    result = np.empty((4, indices.shape[0]), np.int64)
    cdef int64_t[:, ::1] found = result
    for k in range(indices.shape[0]):
        part = 0
        left = bounds.shape[0] - 1
        while left > 1:
            half = left // 2
            part += half * (bounds[part + half] <= indices[k])
            left -= half
        found[0, k] = part_files[part, 0]
        found[1, k] = part_files[part, 1]
        found[2, k] = offsets_at + 8 * (indices[k] - bounds[part])
        found[3, k] = 16
    return result


def first_damaged(const int64_t[::1] pairs, const int64_t[::1] files, const int64_t[::1] room):
    """Return the first pair of offsets that is out of order or past `room[file]`, or None."""
    cdef int64_t k
    for k in range(files.shape[0]):
        if not 0 <= pairs[2 * k] <= pairs[2 * k + 1] <= room[files[k]]:
            return k
    return None
