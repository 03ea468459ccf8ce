cimport numpy as cnp
from libc.stdint cimport int64_t

from hpcload.kernels.combine cimport Fold, Rows

cdef enum:
    WORDS = 5
    NOTE = 4096  # the most bytes that ride along with a sync point
    STAGE = 262144  # small enough to be in cache when the peer reads it

ctypedef struct Post:
    int64_t number
    int64_t words[WORDS]
    char _apart[128 - 8 * (1 + WORDS)]
    char note[NOTE]

ctypedef struct Mailbox:
    int64_t barriers
    char _apart[120]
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
