"""Compute the source rows of a batch of sliding windows, for `store/views/windows.py`."""

cimport numpy as cnp
from libc.stdint cimport int64_t

import numpy as np

cnp.import_array()


cdef class Anchors:
    """Maps a window's number to its anchor, the row that its offsets count from.

    Contiguous stretch s has the windows `firsts[s]` to `firsts[s + 1]`. Their anchors are `stride`
    apart, from row `starts[s]`.
    """

    cdef const int64_t[::1] starts, firsts
    cdef int64_t stride

    def __init__(self, starts, firsts, stride):
        self.starts = starts
        self.firsts = firsts
        self.stride = stride

    cdef inline int64_t _anchor(self, int64_t window) noexcept nogil:
        cdef int64_t low = 0, count = self.starts.shape[0], half
        while count > 1:
            half = count // 2
            low += half * (self.firsts[low + half] <= window)
            count -= half
        return self.starts[low] + (window - self.firsts[low]) * self.stride

    def rows(self, windows, cnp.ndarray offsets, cnp.ndarray bounds):
        """Return, for each field in turn, the rows of each of the valid `windows`.

        Field f has the offsets `bounds[f]` to `bounds[f + 1]`. Both are contiguous int64.
        """
        cdef cnp.ndarray given = cnp.PyArray_FROM_OTF(
            windows, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY
        )
        cdef int64_t n = given.shape[0], fields = bounds.shape[0] - 1, i, f, k, count, anchor
        cdef cnp.ndarray result = np.empty(n * offsets.shape[0], np.int64)
        cdef const int64_t *window = <int64_t *>cnp.PyArray_DATA(given)
        cdef const int64_t *offset = <int64_t *>cnp.PyArray_DATA(offsets)
        cdef const int64_t *bound = <int64_t *>cnp.PyArray_DATA(bounds)
        cdef int64_t *out = <int64_t *>cnp.PyArray_DATA(result)
        with nogil:
            for i in range(n):
                anchor = self._anchor(window[i])
                for f in range(fields):
                    count = bound[f + 1] - bound[f]
                    for k in range(count):
                        out[n * bound[f] + i * count + k] = anchor + offset[bound[f] + k]
        return result
