"""Execute an allreduce schedule from `comm/schedules.py`, with several messages in flight."""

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
    FOLD = 1  # reduce the message into its span, instead of overwriting that
    THEIRS_FIRST = 2  # the peer's values are the first operand
    LAST = 4  # the reduction that completes the span, and divides a mean


cdef int _pause(int64_t since, bint background) except -1:
    cdef int64_t waited = hl_now() - since
    with nogil:
        hl_pause(waited if waited > STALLED_NS else min(waited, YIELD_NS), background)
    return PyErr_CheckSignals()


def until_moved(done, bint background=False):
    """Call `done` until it returns true. For messages in flight, so it is slow to sleep."""
    cdef int64_t since = hl_now()
    while not done():
        _pause(since, background)


cdef class Executor:
    """Exchanges with `members` of `comm`, in messages of up to `chunk` bytes, `window` at a time.

    A long run of receives must never wait for this rank's own sends. Libfabric's TCP stops reading
    after 64 unexpected messages, and the answer that ends a send may lie behind them.
    """

    cdef object comm, members
    cdef int tag, window
    cdef bint background
    cdef list inbox, sends, receives  # requests stay here, so an interrupted one keeps its memory

    def __init__(self, comm, members, int tag, bint background, int window, int64_t chunk):
        self.comm = comm
        self.members = members
        self.tag = tag
        self.background = background
        self.window = window
        self.inbox = list(np.empty((window, chunk), np.uint8))
        self.sends = [None] * window
        self.receives = [None] * window

    cdef void _fold(self, Fold how, char *data, const int64_t *row, cnp.ndarray message) noexcept:
        cdef char *mine = data + row[START] * how.itemsize
        cdef bint second = row[FLAGS] & THEIRS_FIRST != 0
        cdef char *pair[2]
        pair[second] = mine
        pair[not second] = cnp.PyArray_BYTES(message)
        if not row[FLAGS] & LAST:
            how.divisor = 1
        with nogil:
            fold(how, pair, 2, &mine, 1, row[STOP] - row[START])

    def run(
        self, const int64_t[:, ::1] outgoing, const int64_t[:, ::1] incoming, cnp.ndarray array,
        Op op, int divisor,
    ):
        """Reduce a contiguous 1-d array. Each row of the schedule is a `Message`."""
        cdef Fold how = describe(array.dtype, op, divisor)
        # How many sends and receives have been posted, and how many of those have completed.
        cdef int64_t sends_posted = 0, sends_done = 0, posted = 0, received = 0
        cdef int64_t before, since = hl_now()
        cdef int64_t window = self.window, size = how.itemsize
        cdef const int64_t *row
        data = array.view(np.uint8)
        comm = self.comm
        members = self.members
        tag = self.tag
        sends = self.sends
        receives = self.receives
        while received < incoming.shape[0] or sends_done < outgoing.shape[0]:
            before = received + sends_done
            while posted < min(incoming.shape[0], received + window):
                row = &incoming[posted, 0]
                if row[FLAGS] & FOLD:
                    place = self.inbox[posted % window]
                elif sends_done >= row[AFTER]:
                    place = data[row[START] * size:row[STOP] * size]
                else:
                    break
                receives[posted % window] = comm.Irecv(place, members[row[PEER]], tag)
                posted += 1
            while sends_posted < min(outgoing.shape[0], sends_done + window):
                row = &outgoing[sends_posted, 0]
                if received < row[AFTER]:
                    break
                place = data[row[START] * size:row[STOP] * size]
                sends[sends_posted % window] = comm.Isend(place, members[row[PEER]], tag)
                sends_posted += 1
            while sends_done < sends_posted and sends[sends_done % window].Test():
                sends_done += 1
            if received < posted:
                row = &incoming[received, 0]
                if sends_done >= row[AFTER] and receives[received % window].Test():
                    if row[FLAGS] & FOLD:
                        message = self.inbox[received % window]
                        self._fold(how, cnp.PyArray_BYTES(array), row, message)
                    received += 1
            if received + sends_done > before:
                since = hl_now()
                continue
            _pause(since, self.background)
