"""Run a schedule of messages that reduces an array in place, with several of them in flight."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from hpcload.kernels.combine cimport Fold, Op, describe, fold
from hpcload.kernels.native cimport hl_now, hl_pause

import numpy as np

cnp.import_array()

cdef enum:
    START, STOP, PEER, AFTER, FLAGS  # a message's columns

cdef enum:
    # Over TCP a message moves only while both ends poll, so a wait yields long before it sleeps.
    YIELD_NS = 100000
    STALLED_NS = 50000000

cpdef enum Flag:
    FOLD = 1  # into the span, instead of over it
    THEIRS_FIRST = 2
    LAST = 4  # the fold that completes the span, and divides a mean


cdef int _pause(int64_t since, bint background) except -1:
    cdef int64_t waited = hl_now() - since
    with nogil:
        hl_pause(waited if waited > STALLED_NS else min(waited, YIELD_NS), background)
    return PyErr_CheckSignals()


def until_moved(done, bint background=False):
    """Call `done` until it returns true, while messages are on their way."""
    cdef int64_t since = hl_now()
    while not done():
        _pause(since, background)


cdef class Executor:
    """Exchanges with `members` of `comm`, in messages of at most `chunk` bytes.

    A long run of receives must never wait for this rank's own sends. Libfabric's TCP stops reading
    after 64 unexpected messages, and the answer that ends a send may lie behind them.
    """

    cdef object comm, members
    cdef int tag, window
    cdef bint background
    cdef list inbox, sends, receives  # requests stay here, so an interrupted one keeps its memory

    def __init__(self, comm, members, int tag, bint background, int window, int64_t chunk):
        self.comm, self.members, self.tag, self.background = comm, members, tag, background
        self.window, self.inbox = window, list(np.empty((window, chunk), np.uint8))
        self.sends, self.receives = [None] * window, [None] * window

    cdef void _fold(self, Fold how, char *data, const int64_t *row, cnp.ndarray came) noexcept:
        cdef char *mine = data + row[START] * how.itemsize
        cdef bint second = row[FLAGS] & THEIRS_FIRST != 0
        cdef char *pair[2]
        pair[second], pair[not second] = mine, cnp.PyArray_BYTES(came)
        how.divisor = how.divisor if row[FLAGS] & LAST else 1
        with nogil:
            fold(how, pair, 2, &mine, 1, row[STOP] - row[START])

    def run(
        self, const int64_t[:, ::1] outgoing, const int64_t[:, ::1] incoming, cnp.ndarray array,
        Op op, int divisor,
    ):
        """Reduce a contiguous 1-d array. Each row of the schedule is a `Message`."""
        cdef Fold how = describe(array.dtype, op, divisor)
        cdef int64_t sent = 0, gone = 0, asked = 0, got = 0, before, since = hl_now()
        cdef int64_t window = self.window, size = how.itemsize
        cdef const int64_t *row
        data, comm, members, tag = array.view(np.uint8), self.comm, self.members, self.tag
        sends, receives = self.sends, self.receives
        while got < incoming.shape[0] or gone < outgoing.shape[0]:
            before = got + gone
            while asked < min(incoming.shape[0], got + window):
                row = &incoming[asked, 0]
                if row[FLAGS] & FOLD:
                    place = self.inbox[asked % window]
                elif gone >= row[AFTER]:
                    place = data[row[START] * size:row[STOP] * size]
                else:
                    break
                receives[asked % window] = comm.Irecv(place, members[row[PEER]], tag)
                asked += 1
            while sent < min(outgoing.shape[0], gone + window) and got >= outgoing[sent, AFTER]:
                row = &outgoing[sent, 0]
                place = data[row[START] * size:row[STOP] * size]
                sends[sent % window] = comm.Isend(place, members[row[PEER]], tag)
                sent += 1
            while gone < sent and sends[gone % window].Test():
                gone += 1
            if got < asked and gone >= incoming[got, AFTER] and receives[got % window].Test():
                if incoming[got, FLAGS] & FOLD:
                    row = &incoming[got, 0]
                    self._fold(how, cnp.PyArray_BYTES(array), row, self.inbox[got % window])
                got += 1
            if got + gone > before:
                since = hl_now()
                continue
            _pause(since, self.background)
