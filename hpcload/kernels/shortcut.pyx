"""The fast path of `world.allreduce`: a cache of how recent calls were carried out.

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
    # `place` numbers the first byte, alike on every rank. `pitch` is the distance to the next rank.
    cdef int64_t start, width, place, pitch
    cdef object alive


cdef class _Route:
    cdef int ndim
    cdef cnp.npy_intp shape[MOST_DIMENSIONS]
    cdef object dtype, op, algorithm, reduce, call, fold, divisor


cdef class Shortcut:
    """Knows a channel's shared buffers, and the routes of its latest allreduce calls."""

    cdef list buffers, routes
    cdef int64_t next_place  # counts the bytes of all buffers, so a place identifies its buffer too

    def __init__(self):
        self.buffers = []
        self.routes = []
        self.next_place = 1

    def add(self, cnp.ndarray row, int64_t pitch, owner):
        """Note this rank's `row` of a shared buffer, for as long as `owner` lives.

        A row is as long on every node, though the `pitch` between rows may differ.
        """
        cdef _Buffer each, buffer = _Buffer()
        buffer.start = <int64_t>cnp.PyArray_DATA(row)
        buffer.width = cnp.PyArray_NBYTES(row)
        buffer.place = self.next_place
        buffer.pitch = pitch
        buffer.alive = weakref.ref(owner)
        self.buffers = [each for each in self.buffers if each.alive() is not None] + [buffer]
        self.next_place += buffer.width

    cpdef (int64_t, int64_t) find(self, cnp.ndarray array):
        """Return the place and pitch of an array in a shared buffer, or zeros for any other."""
        cdef int64_t at = <int64_t>cnp.PyArray_DATA(array)
        cdef _Buffer each
        for each in self.buffers:
            if 0 <= at - each.start < each.width and each.alive() is not None:
                return each.place + at - each.start, each.pitch
        return 0, 0

    def learn(self, cnp.ndarray array, op, algorithm, reduce, call, fold, divisor):
        """Remember the route for arrays of this shape and dtype, which need no conversion."""
        cdef _Route route = _Route()
        route.dtype = array.dtype
        route.ndim = cnp.PyArray_NDIM(array)
        memcpy(route.shape, cnp.PyArray_DIMS(array), route.ndim * sizeof(cnp.npy_intp))
        route.op = op
        route.algorithm = algorithm
        route.reduce = reduce
        route.call = call
        route.fold = fold
        route.divisor = divisor
        self.routes.insert(0, route)
        del self.routes[RECENT:]

    def take(self, given, op, algorithm):
        """Reduce `given` if a remembered route matches, and return whether one did."""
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
