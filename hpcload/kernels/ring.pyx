"""A pipelined ring allreduce over a communicator object: reduce-scatter, then allgather."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from hpcload.kernels.combine cimport Fold, Op, describe, fold
from hpcload.kernels.native cimport block_start, hl_now, hl_pause

import numpy as np

cnp.import_array()

cdef enum:
    CHUNK = 524288  # bytes a message
    WINDOW = 8  # messages in flight, each way


cdef class Ring:
    """This rank's place in a ring of `size` ranks of `comm`, between `left` and `right`.

    Message m carries chunk m % chunks of step m // chunks. A chunk is passed on as soon as it has
    come in, so the link stays busy while the others are being added.
    """

    cdef object comm
    cdef int left, right, position, size, tag
    cdef bint background
    cdef cnp.ndarray inbox, data
    cdef Fold how
    cdef int64_t count, chunks

    def __init__(self, comm, members, int position, int tag, bint background):
        self.comm, self.position, self.tag, self.background = comm, position, tag, background
        self.size = len(members)
        self.left = members[(position + self.size - 1) % self.size]
        self.right = members[(position + 1) % self.size]
        self.inbox = np.empty((WINDOW, CHUNK), np.uint8)

    cdef (int64_t, int64_t) _span(self, int64_t message, int behind) noexcept:
        cdef int64_t step = message // self.chunks, chunk = message % self.chunks
        cdef int64_t part = (self.position + 2 * self.size - step - behind) % self.size
        cdef int64_t first = block_start(self.count, self.size, part)
        cdef int64_t length = block_start(self.count, self.size, part + 1) - first
        cdef int64_t start = block_start(length, self.chunks, chunk)
        return (first + start) * self.how.itemsize, (
            block_start(length, self.chunks, chunk + 1) - start
        )

    cdef _send(self, int64_t message):
        cdef int64_t at, count
        at, count = self._span(message, 0)
        return self.comm.Isend(self.data[at:at + count * self.how.itemsize], self.right, self.tag)

    cdef _receive(self, int64_t message, bint reducing):
        cdef int64_t at, count
        at, count = self._span(message, 1)
        if reducing:
            return self.comm.Irecv(self.inbox[message % WINDOW], self.left, self.tag)
        return self.comm.Irecv(self.data[at:at + count * self.how.itemsize], self.left, self.tag)

    cdef void _absorb(self, int64_t message, bint reducing, bint last) noexcept:
        cdef int64_t at, count
        at, count = self._span(message, 1)
        cdef Fold how = self.how
        cdef char *pair[2]
        pair[0] = cnp.PyArray_BYTES(self.data) + at
        pair[1] = cnp.PyArray_BYTES(self.inbox) + (message % WINDOW) * CHUNK
        how.divisor = how.divisor if last else 1
        with nogil:
            if reducing:
                fold(how, pair, 2, pair, 1, count)

    def allreduce(self, cnp.ndarray array, Op op, int divisor=1):
        """Reduce a contiguous 1-d array in place."""
        self.how = describe(array.dtype, op, divisor)
        self.data, self.count = array.view(np.uint8), array.shape[0]
        self.chunks = (self.count // self.size + 1) // (CHUNK // self.how.itemsize) + 1
        cdef int64_t half = (self.size - 1) * self.chunks, total = 2 * half
        cdef int64_t sent = 0, gone = 0, asked = 0, got = 0, before, since = hl_now()
        cdef list sends = [None] * WINDOW, receives = [None] * WINDOW
        while got < total or gone < total:
            before = got + gone
            # A result overwrites the chunk that went out half the messages earlier.
            while asked < min(total, got + WINDOW, gone + half):
                receives[asked % WINDOW] = self._receive(asked, asked < half)
                asked += 1
            while sent < min(total, gone + WINDOW, got + self.chunks):
                sends[sent % WINDOW] = self._send(sent)
                sent += 1
            if got < asked and receives[got % WINDOW].Test():
                self._absorb(got, got < half, got >= half - self.chunks)
                got += 1
            while gone < sent and sends[gone % WINDOW].Test():
                gone += 1
            if got + gone > before:
                since = hl_now()
                continue
            with nogil:
                hl_pause(hl_now() - since, self.background)
            PyErr_CheckSignals()
        self.data = None
