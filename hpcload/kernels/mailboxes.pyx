"""Barriers, sync points and allreduce among the ranks of one node, through shared memory."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hpcload.kernels.combine cimport Fold, Rows, fold
from hpcload.kernels.native cimport (
    block_start, hl_await, hl_now, hl_pause, hl_publish, hl_reached
)

cnp.import_array()

cdef enum:
    GRAIN = 128  # elements: ranks never write to the same cache line
    PATIENCE_NS = 200000

MAILBOX_BYTES = sizeof(Mailbox)


cdef class Mailboxes:
    """One mailbox for each rank of a node: a rank writes its own and reads the others'.

    `idle` is called now and then during a wait, to drive MPI's progress. A `background` thread
    sleeps instead of spinning. Not thread-safe: each channel has mailboxes of its own.
    """

    def __init__(self, cnp.ndarray memory, int rank, idle, bint background):
        self.memory = memory
        self.rank = rank
        self.idle = idle
        self.background = background
        self.size = memory.shape[0]
        self.mailboxes = <Mailbox *>cnp.PyArray_DATA(memory)
        self.scratch = Rows(memory)

    cdef int _await(self, int64_t *flag, int64_t count) except -1 nogil:
        if hl_reached(flag, count):
            return 0
        cdef int64_t since = hl_now()
        while not hl_await(flag, count, since, PATIENCE_NS, self.background):
            with gil:
                PyErr_CheckSignals()
                self.idle()
        return 0

    cdef int _barrier(self) except -1 nogil:
        cdef int k
        self.barriers += 1
        hl_publish(&self.mailboxes[self.rank].barriers, self.barriers)
        for k in range(self.size):
            self._await(&self.mailboxes[k].barriers, self.barriers)
        return 0

    def barrier(self):
        """Wait for every rank of the node."""
        with nogil:
            self._barrier()

    cdef void post(self, const int64_t *words, cnp.ndarray note) noexcept:
        """Arrive at the next sync point, perhaps with a small contiguous array."""
        self.sync_points += 1
        cdef Post *post = &self.mailboxes[self.rank].posts[self.sync_points & 1]
        memcpy(post.words, words, sizeof(post.words))
        if note is not None:
            memcpy(post.note, cnp.PyArray_DATA(note), cnp.PyArray_NBYTES(note))
        hl_publish(&post.number, self.sync_points)

    cdef int collect(self, int64_t *most) except -1:
        """Wait for every rank's post, and raise each word of `most` to their maximum."""
        cdef Post *post
        cdef int i, k
        with nogil:
            for k in range(self.size):
                post = &self.mailboxes[k].posts[self.sync_points & 1]
                self._await(&post.number, self.sync_points)
                for i in range(WORDS):
                    most[i] = max(most[i], post.words[i])
        return 0

    cdef void fold_notes(self, cnp.ndarray out, Fold how) noexcept:
        """Reduce the arrays posted at the last sync point into `out`."""
        cdef int k
        cdef char *target = cnp.PyArray_BYTES(out)
        for k in range(self.size):
            self.scratch.at[k] = self.mailboxes[k].posts[self.sync_points & 1].note
        fold(how, self.scratch.at, self.size, &target, 1, cnp.PyArray_SIZE(out))

    cdef int fold_shared(self, cnp.ndarray array, int64_t pitch, Fold how) except -1:
        """Allreduce in place the ranks' arrays, which lie `pitch` bytes apart in shared memory."""
        cdef int64_t count = cnp.PyArray_SIZE(array), grains = (count + GRAIN - 1) // GRAIN
        cdef int64_t start = min(block_start(grains, self.size, self.rank) * GRAIN, count)
        cdef int64_t stop = min(block_start(grains, self.size, self.rank + 1) * GRAIN, count)
        cdef char **slices = self.scratch.at
        cdef int k
        for k in range(self.size):
            slices[k] = cnp.PyArray_BYTES(array) + (k - self.rank) * pitch + start * how.itemsize
        with nogil:
            fold(how, slices, self.size, slices, self.size, stop - start)
            self._barrier()
        return 0

    cdef int fold_staged(self, cnp.ndarray array, Fold how) except -1:
        """Allreduce a private contiguous array in place, through the staging buffers."""
        cdef char *data = cnp.PyArray_BYTES(array)
        cdef int64_t left = cnp.PyArray_SIZE(array), count
        with nogil:
            while left:
                count = min(left, STAGE // how.itemsize)
                self._fold_stage(how, data, count)
                data += count * how.itemsize
                left -= count
        return 0

    cdef int _fold_stage(self, Fold how, char *data, int64_t count) except -1 nogil:
        # Each rank reduces one slice. Its own never leaves `data`; the rest pass through `stage`.
        cdef char *stage = self.mailboxes[self.rank].stage
        cdef char **slices = self.scratch.at
        cdef int64_t start = block_start(count, self.size, self.rank) * how.itemsize
        cdef int64_t stop = block_start(count, self.size, self.rank + 1) * how.itemsize
        cdef int64_t end = count * how.itemsize
        cdef int k
        memcpy(stage, data, start)
        memcpy(stage + stop, data + stop, end - stop)
        for k in range(self.size):
            slices[k] = (data if k == self.rank else self.mailboxes[k].stage) + start
        self._barrier()
        fold(how, slices, self.size, slices, self.size, (stop - start) // how.itemsize)
        self._barrier()
        memcpy(data, stage, start)
        memcpy(data + stop, stage + stop, end - stop)
        return 0


def until(done, bint background=False):
    """Call `done` until it returns true, giving up the core between calls."""
    cdef int64_t since = hl_now()
    while not done():
        with nogil:
            hl_pause(hl_now() - since, background)
        PyErr_CheckSignals()
