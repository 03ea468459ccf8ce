"""The cache of decoded chunks that a node's ranks share. csrc/chunk_ring.h says how it works."""

from libc.stdint cimport int64_t, uint8_t

from hpcload.kernels.native cimport prefetch

import fcntl
import os
import threading

import numpy as np

from hpcload.kernels.mapping import nameless_file


cdef extern from "chunk_ring.h" nogil:
    ctypedef struct hl_chunk_ring:
        char *data
        int64_t capacity, ranks, rank
        void *head
        void *writing
        void *places
    bint hl_chunk_read(const hl_chunk_ring *, int64_t chunk, int64_t start, int64_t size, char *)
    const char *hl_chunk_find(const hl_chunk_ring *, int64_t chunk)
    bint hl_chunk_claim(const hl_chunk_ring *, int64_t chunk)
    void hl_chunk_release(const hl_chunk_ring *, int64_t chunk)
    void hl_chunk_write(
        const hl_chunk_ring *, int64_t chunk, const char *, int64_t, const char *, int64_t
    )


cdef enum:
    WORTH_THE_GIL = 1 << 19  # bytes: a shorter copy costs less than giving it to another thread


cdef class _WriteLock:
    """A rank has one mark in a ring, so its threads and its forked processes write in turn."""

    cdef object threads
    cdef int fd  # made at the first fork, for a lock that also ends if its holder is killed

    def __init__(self):
        self.threads = threading.Lock()
        self.fd = -1
        release = self.threads.release
        os.register_at_fork(
            before=self.before_fork, after_in_parent=release, after_in_child=release
        )

    def before_fork(self):
        self.threads.acquire()  # or the child could inherit it from a thread that it lacks
        if self.fd < 0:
            self.fd = nameless_file()

    def __enter__(self):
        self.threads.acquire()
        try:
            if self.fd >= 0:
                fcntl.lockf(self.fd, fcntl.LOCK_EX)
        except BaseException:
            self.threads.release()
            raise

    def __exit__(self, *error):
        try:
            if self.fd >= 0:
                fcntl.lockf(self.fd, fcntl.LOCK_UN)
        finally:
            self.threads.release()


_writing = _WriteLock()


cdef inline int64_t _chunk_of(const int64_t[::1] bounds, int64_t row) noexcept nogil:
    cdef int64_t low = 0, count = bounds.shape[0] - 1, half
    while count > 1:
        half = count // 2
        low += half if bounds[low + half] <= row else 0
        count -= half
    return low


cdef bint _copy(
    const hl_chunk_ring *ring, int64_t first, int64_t[:, ::1] spans, int64_t[::1] ends,
    int64_t width, uint8_t[::1] out,
) noexcept nogil:
    cdef int64_t i, at, size, n = spans.shape[0]
    cdef const char *entry
    cdef bint whole = True
    for i in range(n):
        # Shuffled rows defeat the processor's own prefetcher.
        entry = hl_chunk_find(ring, first + spans[i + 2, 0]) if i + 2 < n else NULL
        if entry != NULL:
            for at in range(0, min((ends[i + 3] - ends[i + 2]) * width, 1024), 64):
                prefetch(entry + spans[i + 2, 1] + at)
        at = ends[i] * width
        size = (ends[i + 1] - ends[i]) * width
        whole &= hl_chunk_read(ring, first + spans[i, 0], spans[i, 1], size, <char *>&out[at])
    return whole


def index_bytes(chunks, ranks):
    """Return the bytes that a cache needs beside those of its entries."""
    return -(-8 * (1 + ranks + chunks) // 128) * 128


cdef class ChunkCache:
    """One rank's handle on the node's `memory`, which must begin zeroed. Any thread may use it.

    The memory holds an index of `chunks` chunks, and then a ring of their bytes.
    """

    cdef hl_chunk_ring ring
    cdef uint8_t[::1] memory
    cdef int64_t chunks, absent

    def __init__(self, uint8_t[::1] memory, int64_t chunks, int64_t ranks, int64_t rank):
        cdef int64_t *words = <int64_t *>&memory[0]
        cdef int64_t index = index_bytes(chunks, ranks)
        self.memory = memory
        self.chunks = chunks
        self.ring.data = <char *>words + index
        self.ring.capacity = memory.shape[0] - index
        self.ring.ranks = ranks
        self.ring.rank = rank
        self.ring.head = <void *>words
        self.ring.writing = <void *>(words + 1)
        self.ring.places = <void *>(words + 1 + ranks)

    def __contains__(self, int64_t chunk):
        return hl_chunk_find(&self.ring, chunk) != NULL

    def holds_all(self):
        """Tell whether every chunk is in the cache."""
        cdef int64_t k, chunk
        for k in range(self.chunks):
            chunk = (self.absent + k) % self.chunks  # the last to be missed is likely to be again
            if hl_chunk_find(&self.ring, chunk) == NULL:
                self.absent = chunk
                return False
        return True

    def gather(
        self, const int64_t[::1] bounds, int64_t first, const int64_t[:] rows, int64_t width,
        bint ragged,
    ):
        """Return the bytes of `rows` with their offsets, or else None and the chunks not there.

        Chunk k has the rows from `bounds[k]` on, and the number `first + k`. It holds their
        elements of `width` bytes, after the rows' offsets if they are `ragged`. Offsets count
        elements.
        """
        cdef int64_t i, chunk, n = rows.shape[0]
        cdef int64_t span[2]
        cdef const char *entry
        cdef bint whole
        offsets = np.empty(n + 1, np.int64)
        cdef int64_t[::1] ends = offsets
        cdef int64_t[:, ::1] spans = np.empty((n, 2), np.int64)  # the chunk, and the place there
        missing = set()
        ends[0] = 0
        for i in range(n):
            chunk = _chunk_of(bounds, rows[i])
            spans[i, 0] = chunk
            spans[i, 1] = (rows[i] - bounds[chunk]) * (8 if ragged else width)
            entry = hl_chunk_find(&self.ring, first + chunk)
            if entry == NULL:
                missing.add(chunk)
            else:
                prefetch(entry + spans[i, 1])
        if missing:
            return None, missing
        for i in range(n):
            chunk = spans[i, 0]
            span[0] = 0  # the row's first element in the chunk, and its end
            span[1] = 1
            if ragged:
                if not hl_chunk_read(&self.ring, first + chunk, spans[i, 1], 16, <char *>span):
                    return None, {chunk}
                spans[i, 1] = 8 * (bounds[chunk + 1] - bounds[chunk] + 1) + span[0] * width
            ends[i + 1] = ends[i] + span[1] - span[0]
        data = np.empty(ends[n] * width, np.uint8)
        cdef uint8_t[::1] out = data
        if out.shape[0] < WORTH_THE_GIL:
            whole = _copy(&self.ring, first, spans, ends, width, out)
        else:
            with nogil:
                whole = _copy(&self.ring, first, spans, ends, width, out)
        if not whole:  # a chunk was evicted during the copy
            return None, set()
        return data, offsets

    def claim(self, int64_t chunk):
        """Tell whether it falls to this thread to load a chunk. If so, `release` must follow."""
        return hl_chunk_claim(&self.ring, chunk)

    def write(self, int64_t chunk, const uint8_t[::1] first, const uint8_t[::1] second):
        """Store a chunk, given in two pieces, unless it is larger than the cache."""
        cdef const char *one = <const char *>&first[0]
        cdef const char *other = <const char *>&second[0]
        with _writing:
            if second.shape[0] < WORTH_THE_GIL:
                hl_chunk_write(&self.ring, chunk, one, first.shape[0], other, second.shape[0])
            else:
                with nogil:
                    hl_chunk_write(&self.ring, chunk, one, first.shape[0], other, second.shape[0])

    def release(self, int64_t chunk):
        """Let others load a chunk, if it has not been stored."""
        hl_chunk_release(&self.ring, chunk)
