"""A short way for an allreduce like a recent one.

On cold caches the Python that plans a call takes half as long as reducing 256 KiB.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

import weakref

cnp.import_array()

cdef enum:
    RECENT = 16
    MOST_DIMENSIONS = 64  # NumPy's limit


cdef class _Buffer:
    cdef int64_t start, width, place, pitch
    cdef object alive


cdef class _Route:
    cdef int ndim
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef object dtype, op, algorithm, reduce, call, fold, divisor


cdef class Shortcut:
    """Knows a channel's shared buffers, and the plans of its latest calls."""

    cdef list buffers, routes
    cdef int64_t handed  # bytes so far, so that a number tells both a buffer and a place in it

    def __init__(self):
        self.buffers, self.routes, self.handed = [], [], 1

    def add(self, cnp.ndarray row, int64_t pitch, owner):
        """Note this rank's `row` of a shared buffer, for as long as `owner` lives.

        A row is as long on every node, though the `pitch` between rows may differ.
        """
        cdef _Buffer each, buffer = _Buffer()
        buffer.start, buffer.width = <int64_t>cnp.PyArray_DATA(row), cnp.PyArray_NBYTES(row)
        buffer.place, buffer.pitch, buffer.alive = self.handed, pitch, weakref.ref(owner)
        self.buffers = [each for each in self.buffers if each.alive() is not None] + [buffer]
        self.handed += buffer.width

    cpdef (int64_t, int64_t) find(self, cnp.ndarray array):
        """Return the place of `array` in the buffers and the bytes to its next twin, or zeros."""
        cdef int64_t at = <int64_t>cnp.PyArray_DATA(array)
        cdef _Buffer each
        for each in self.buffers:
            if 0 <= at - each.start < each.width and each.alive() is not None:
                return each.place + at - each.start, each.pitch
        return 0, 0

    def learn(self, cnp.ndarray array, op, algorithm, reduce, call, fold, divisor):
        """Keep the plan for arrays of this shape and dtype, which need no converting."""
        cdef _Route route = _Route()
        route.dtype, route.ndim = array.dtype, cnp.PyArray_NDIM(array)
        memcpy(route.shape, cnp.PyArray_DIMS(array), route.ndim * sizeof(cnp.npy_intp))
        route.op, route.algorithm, route.reduce = op, algorithm, reduce
        route.call, route.fold, route.divisor = call, fold, divisor
        self.routes.insert(0, route)
        del self.routes[RECENT:]

    def take(self, given, op, algorithm):
        """Reduce `given` if a plan is at hand, and return whether one was."""
        if not cnp.PyArray_CheckExact(given) or not cnp.PyArray_ISCARRAY(given):
            return False
        cdef cnp.ndarray array = given
        cdef int ndim = cnp.PyArray_NDIM(array)
        cdef _Route each
        for each in self.routes:
            if (
                each.dtype is array.descr and each.op is op and each.algorithm is algorithm
                and each.ndim == ndim
                and not memcmp(each.shape, cnp.PyArray_DIMS(array), ndim * sizeof(cnp.npy_intp))
            ):
                place, pitch = self.find(array)
                each.reduce(each.call, array, each.fold, each.divisor, place, pitch)
                return True
        return False
