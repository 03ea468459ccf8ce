"""A rank's part in sync_points. Compiled, since every collective comes here, on cold caches."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from hpcload.kernels.mailboxes cimport NOTE, WORDS, Mailboxes
from hpcload.kernels.combine cimport Fold, Op, describe
from hpcload.kernels.timer cimport Timer
from hpcload.kernels.native cimport hl_now

from hpcload.errors import HpcloadError

cnp.import_array()


cdef class SyncPoint:
    """Posts five integers, and collects their maxima over the ranks.

    A subclass brings `_send` and `_receive`, which do that where the mailboxes do not reach all
    ranks, and `_raise`. `with` marks the transfers that follow a sync point.
    """

    cdef public Mailboxes mailboxes
    cdef public bint one_node
    cdef public object call
    cdef public int64_t sync_points, busy
    cdef public str broken  # why the ranks can no longer synchronise
    cdef readonly Timer timer
    cdef int64_t words[WORDS]
    cdef double began

    def __init__(self, call):
        self.call, self.broken, self.timer = call, "", Timer()

    cdef void _begin(self) noexcept:
        self.busy += 1
        self.began = hl_now() * 1e-9

    cdef int _end(self, str kind) except -1:
        self.busy -= 1
        self.timer.enter(kind, self.call.what, self.began)
        return 0

    def __enter__(self):
        self._begin()

    def __exit__(self, kind, error, trace):
        self._end("exchange")

    cpdef _post(self, call, int64_t trouble, int64_t value=0, cnp.ndarray note=None):
        if self.broken:
            raise HpcloadError(f"{call.what} cannot run: {self.broken}.")
        cdef int64_t signature = call.signature
        self.call = call
        self.sync_points += 1
        self.words[:] = [signature, -signature, trouble, value, -value]
        if self.one_node:
            self.mailboxes.post(self.words, note)
        else:
            self._send(self.words)

    cdef int _collect(self) except -1:
        self._begin()
        try:
            if self.one_node:
                self.mailboxes.collect(self.words)
            else:
                self.words = self._receive()
        except BaseException:
            self.broken = f"{self.call.what} was interrupted, so the ranks are out of step"
            raise
        finally:
            self._end("waiting")
        return 0

    def _outcome(self):
        self._collect()
        return self.words[0] == -self.words[1], self.words[2]

    cdef int _synchronize(self, call, int64_t value, cnp.ndarray note) except -1:
        SyncPoint._post(self, call, 0, value, note)
        self._collect()
        if self.words[2] or self.words[0] != -self.words[1]:
            self._raise(self.words[2], None)
        return 0

    def synchronize(self, call, int64_t value=0):
        """Wait until all ranks make `call`. Return the least and the greatest `value`."""
        self._synchronize(call, value, None)
        return -self.words[4], self.words[3]

    def reduce_in_node(
        self, call, cnp.ndarray flat, Op op, int divisor, int64_t place, int64_t pitch
    ):
        """Synchronise, and reduce a contiguous array in place. All ranks are on one node.

        Arrays at the same `place` above 0 are twins in shared memory, `pitch` bytes apart.
        """
        cdef Fold how = describe(flat.dtype, op, divisor)
        if cnp.PyArray_NBYTES(flat) <= NOTE:
            self._synchronize(call, 0, flat)
            self.mailboxes.fold_notes(flat, how)
            return
        self._synchronize(call, place, None)
        self._begin()
        try:
            if place and self.words[3] == -self.words[4]:
                self.mailboxes.fold_shared(flat, pitch, how)
            elif self.mailboxes.size > 1:
                self.mailboxes.fold_staged(flat, how)
        finally:
            self._end("exchange")
