cimport numpy as cnp
from libc.stdint cimport int64_t

from hpcload.kernels.combine cimport Fold


cdef inline bint agreed(const int64_t *words) noexcept nogil:
    """Tell from a sync point's maxima whether all ranks made one call, and none failed or left."""
    return words[0] == -words[1] and not words[2]


cdef class Doubling:
    cdef object comm, first
    cdef list rounds, requests
    cdef cnp.ndarray inbox, outbox
    cdef int64_t *words
    cdef char *values
    cdef Fold how
    cdef int64_t count
    cdef int tag, begun, peer, merge_as

    cdef void start(self, const int64_t *words, Fold how, int64_t count) noexcept
    cdef int test(self) except -1
    cdef int _send(self) except -1
    cdef void _merge(self) noexcept
