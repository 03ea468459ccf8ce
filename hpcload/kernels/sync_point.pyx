"""The sync point that begins every collective. Compiled, since it often runs on cold caches.

It is an allreduce, by maximum, of five words: the call's signature and its negation, a code for a
failure or an exit, and a value and its negation. A word and its negation give both extremes.

Ranks post their words to their node's mailboxes. With several nodes, each node's first rank is its
leader: it reads the others' posts, reduces them with the other leaders, and posts the result.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hpcload.kernels.combine cimport Fold, Op, describe, fold
from hpcload.kernels.doubling cimport Doubling, agreed
from hpcload.kernels.mailboxes cimport NOTE, WORDS, Mailboxes, Post
from hpcload.kernels.native cimport hl_now, hl_pause, hl_reached
from hpcload.kernels.timer cimport Timer

from hpcload.errors import HpcloadError

cnp.import_array()

cdef enum:
    PATIENCE_NS = 200000  # between calls of the mailboxes' `idle`

cdef int64_t OPEN = 1LL << 62  # only the signature of an `OpenCall` is as large

cdef enum Phase:  # of a leader
    DONE, WITHIN_NODE, BETWEEN_NODES


cdef class SyncPoint:
    """The compiled base of `Channel`. One thread uses it, and the watchdog reads its attributes.

    It calls three methods of the subclass, on that thread: `_bootstrap` reduces the words until
    there are mailboxes, `_answer` serves an open call, and `_raise` reports a disagreement.

    Put the transfers that follow a sync point in a `with` block. It times them, and marks the
    channel as broken if they raise on this rank alone.
    """

    cdef public Mailboxes mailboxes
    cdef public Doubling doubling  # on a leader
    cdef public bint one_node
    cdef public object call
    cdef public int64_t sync_points, busy
    cdef public str broken  # why the ranks can no longer synchronise
    cdef readonly Timer timer
    cdef int64_t words[WORDS]
    cdef double began
    cdef Phase phase
    cdef char *carried  # with several nodes: the array that is reduced along with the words
    cdef int64_t count
    cdef Fold how

    def __init__(self, call):
        self.call = call
        self.broken = ""
        self.timer = Timer()

    cdef void _begin(self) noexcept:
        self.busy += 1
        self.began = hl_now() * 1e-9

    cdef int _end(self, str kind) except -1:
        self.busy -= 1
        self.timer.enter(kind, self.call.what, self.began)
        return 0

    def __enter__(self):
        self._begin()

    def interrupt(self):
        """Refuse all later calls, which would take this one's messages for their own."""
        if not self.broken:
            self.broken = f"{self.call.what} was interrupted, so the ranks are out of step"

    def __exit__(self, kind, error, trace):
        if error is not None and not hasattr(error, "on_every_rank"):
            if not self.one_node or self.mailboxes.size > 1:
                self.interrupt()
        self._end("exchange")

    cpdef _post(self, call, int64_t trouble, int64_t value=0, cnp.ndarray note=None):
        if self.broken:
            raise HpcloadError(f"{call.what} cannot run: {self.broken}.")
        cdef int64_t signature = call.signature
        self.call = call
        self.sync_points += 1
        self.words[:] = [signature, -signature, trouble, value, -value]
        if self.doubling is not None:
            self.phase = WITHIN_NODE
        elif self.mailboxes is not None:
            self.mailboxes.post(self.words, note)

    cdef bint _gather_node(self) noexcept:
        """If the node's other ranks have posted, start the exchange with their words and values."""
        cdef Mailboxes node = self.mailboxes
        cdef int64_t number = node.sync_points + 1
        cdef Fold how = self.how
        cdef Post *post
        cdef int i, k
        for k in range(1, node.size):
            post = &node.mailboxes[k].posts[number & 1]
            if not hl_reached(&post.number, number):
                return False
            for i in range(WORDS):
                self.words[i] = max(self.words[i], post.words[i])
            node.scratch.at[k] = node.mailboxes[k].stage
        node.scratch.at[0] = self.carried
        how.divisor = 1
        if self.count and agreed(self.words):
            fold(how, node.scratch.at, node.size, &self.doubling.values, 1, self.count)
        self.doubling.start(self.words, how, self.count)
        return True

    cdef void _post_result(self) noexcept:
        cdef char *targets[2]
        cdef int wanted = min(self.mailboxes.size, 2)
        memcpy(self.words, self.doubling.words, sizeof(self.words))
        targets[0] = self.carried
        targets[1] = self.mailboxes.mailboxes[0].stage
        if self.count and agreed(self.words):
            fold(self.how, &self.doubling.values, 1, targets, wanted, self.count)
        self.mailboxes.post(self.words, None)

    cpdef bint advance(self) except -1:
        """Make a leader's progress without blocking. Return whether it has finished."""
        if self.phase == WITHIN_NODE and self._gather_node():
            self.phase = BETWEEN_NODES
        if self.phase == BETWEEN_NODES and self.doubling.test():
            self.phase = DONE
            self._post_result()
        return self.phase == DONE

    cdef int _lead(self) except -1:
        cdef int64_t since = hl_now(), idled = since, now
        cdef int begun = self.doubling.begun
        while not self.advance():
            now = hl_now()
            if self.doubling.begun != begun:  # or each round after a long wait would cost a sleep
                since = now
                begun = self.doubling.begun
            with nogil:
                hl_pause(now - since, self.mailboxes.background)
            if now - idled > PATIENCE_NS:
                PyErr_CheckSignals()
                self.mailboxes.idle()
                idled = now
        return 0

    cdef int _collect(self) except -1:
        self._begin()
        try:
            if self.doubling is not None:
                self._lead()
            elif self.mailboxes is not None:
                self.mailboxes.collect(self.words)
            else:
                self.words = self._bootstrap(self.words)
        except BaseException:
            self.interrupt()
            self.phase = DONE
            raise
        finally:
            self.count = 0
            self._end("waiting")
        return 0

    def _outcome(self):
        self._collect()
        return self.words[0] == -self.words[1], self.words[2]

    cpdef bint _answered(self) except -1:
        """After a disagreement, serve the ranks' open calls. Return whether there were any."""
        return self.words[0] >= OPEN and self._answer(self.words[2])

    cdef bint _finish(self) except -1:
        """Wait for the others. Return false if an open call came first, so all must post again."""
        self._collect()
        if agreed(self.words):
            return True
        if not SyncPoint._answered(self):
            self._raise(self.words[2], None)
        return False

    cdef int _meet(self, call, int64_t value) except -1:
        while True:
            SyncPoint._post(self, call, 0, value)
            if self._finish():
                return 0

    cdef int _carry(self, call, int64_t value, cnp.ndarray flat, Fold how) except -1:
        """Synchronise, and reduce a small array on the way. It changes only if all ranks agree."""
        while not self._try_to_carry(call, value, flat, how):
            pass
        return 0

    cdef bint _try_to_carry(self, call, int64_t value, cnp.ndarray flat, Fold how) except -1:
        cdef Mailboxes node = self.mailboxes
        cdef char *data = cnp.PyArray_BYTES(flat)
        if self.one_node:
            SyncPoint._post(self, call, 0, value, flat)
            if not self._finish():
                return False
            node.fold_notes(flat, how)
            return True
        if node.rank and not self.broken:
            memcpy(node.mailboxes[node.rank].stage, data, cnp.PyArray_NBYTES(flat))
        SyncPoint._post(self, call, 0, value)
        self.carried = data
        self.count = cnp.PyArray_SIZE(flat)
        self.how = how
        if not self._finish():
            return False
        if node.rank:
            memcpy(data, node.mailboxes[0].stage, cnp.PyArray_NBYTES(flat))
        return True

    def synchronize(self, call, int64_t value=0, cnp.ndarray summed=None):
        """Wait until all ranks make `call`. Return the least and the greatest `value`.

        `summed` is a few numbers, to be summed in place in the same messages.
        """
        if summed is None:
            self._meet(call, value)
        else:
            self._carry(call, value, summed, describe(summed.dtype, Op.SUM, 1))
        return -self.words[4], self.words[3]

    def reduce(self, call, cnp.ndarray flat, Op op, int divisor, int64_t place, int64_t pitch):
        """Synchronise, and allreduce a contiguous array in place.

        With several nodes it must fit the staging buffer. If all ranks pass one `place` above 0,
        their arrays lie `pitch` bytes apart in shared memory, and are reduced with no copy.
        """
        cdef Fold how = describe(flat.dtype, op, divisor)
        if not self.one_node or cnp.PyArray_NBYTES(flat) <= NOTE:
            self._carry(call, 0, flat, how)
            return
        self._meet(call, place)
        self._begin()
        try:
            if place and self.words[3] == -self.words[4]:
                self.mailboxes.fold_shared(flat, pitch, how)
            elif self.mailboxes.size > 1:
                self.mailboxes.fold_staged(flat, how)
        except BaseException:
            self.interrupt()
            raise
        finally:
            self._end("exchange")
