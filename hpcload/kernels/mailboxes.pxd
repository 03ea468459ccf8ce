cimport numpy as cnp
from libc.stdint cimport int64_t

from hpcload.kernels.combine cimport Fold, Rows

cdef enum:
    WORDS = 5  # the integers of a sync point: see sync_point.pyx
    NOTE = 4096  # bytes of the largest array that is posted with those
    STAGE = 262144  # bytes of the staging buffer: small enough to stay in cache for the peer

ctypedef struct Post:
    int64_t number  # of the sync point. It is written last, and publishes the rest
    int64_t words[WORDS]
    char _padding[128 - 8 * (1 + WORDS)]
    char note[NOTE]

ctypedef struct Mailbox:
    int64_t barriers
    char _padding[120]
    # A rank can be one sync point ahead of the slowest reader, never two.
    Post posts[2]
    char stage[STAGE]


cdef class Mailboxes:
    cdef cnp.ndarray memory
    cdef Mailbox *mailboxes
    cdef Rows scratch
    cdef object idle
    cdef int rank, size
    cdef int64_t barriers, sync_points
    cdef bint background

    cdef int _await(self, int64_t *flag, int64_t count) except -1 nogil
    cdef int _barrier(self) except -1 nogil
    cdef void post(self, const int64_t *words, cnp.ndarray note) noexcept
    cdef int collect(self, int64_t *most) except -1
    cdef void fold_notes(self, cnp.ndarray out, Fold how) noexcept
    cdef int fold_shared(self, cnp.ndarray array, int64_t pitch, Fold how) except -1
    cdef int fold_staged(self, cnp.ndarray array, Fold how) except -1
    cdef int _fold_stage(self, Fold how, char *data, int64_t count) except -1 nogil
