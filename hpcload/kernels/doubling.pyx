"""A sync point between nodes, by recursive doubling. A small array travels in its messages.

Every call has the same rounds with the same peers, and any message fits the inbox. So ranks that
make different calls still find each other, and no message is left over.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hpcload.kernels.combine cimport Fold, fold
from hpcload.kernels.mailboxes cimport STAGE, WORDS

import numpy as np

cnp.import_array()

cdef enum:
    HEAD = 64  # bytes before the values: the words, and the length of the whole
    LENGTH = WORDS
    EAGER = 65000  # bytes that Open MPI sends over TCP without asking first

cdef enum:
    NOTHING, AFTER, BEFORE, INSTEAD  # where a peer's values stand, beside this node's

MOST_BYTES = STAGE


cdef inline bint _in_two(int64_t length) noexcept:
    """Two messages that go at once beat one that waits a round trip for the receiver."""
    return EAGER < length <= 2 * EAGER


def rounds(int nodes, int node):
    """Return this node's rounds: a peer, whether to send, and how to take what the peer sends.

    Nodes past the largest power of two hand in their values first, and get the result last. Lower
    nodes' values stand first in each fold, so that all get the same bits.
    """
    core = 1 << ((<object>nodes).bit_length() - 1)
    if node >= core:
        return [(node - core, True, INSTEAD)]
    bits = [1 << level for level in range(core.bit_length() - 1)]
    middle = [(node ^ bit, True, BEFORE if node & bit else AFTER) for bit in bits]
    if node + core >= nodes:
        return middle
    return [(node + core, False, AFTER), *middle, (node + core, True, NOTHING)]


cdef class Doubling:
    """The part of a node's first rank. `leaders` has that rank of every node."""

    def __init__(self, comm, leaders, int node, int tag):
        self.comm, self.tag, self.requests = comm, tag, []
        self.rounds = [(int(leaders[peer]), *rest) for peer, *rest in rounds(len(leaders), node)]
        self.inbox, self.outbox = np.zeros((2, HEAD + STAGE), np.uint8)
        self.words = <int64_t *>cnp.PyArray_DATA(self.outbox)
        self.values = cnp.PyArray_BYTES(self.outbox) + HEAD

    cdef void start(self, const int64_t *words, Fold how, int64_t count) noexcept:
        """Begin with this node's words, and the `count` elements that lie in `values`."""
        memcpy(self.words, words, WORDS * sizeof(int64_t))
        self.how, self.count, self.begun = how, count, 0

    cdef int test(self) except -1:
        """Go as far as can be without waiting, and return whether all rounds are done."""
        cdef const int64_t *theirs = <int64_t *>cnp.PyArray_DATA(self.inbox)
        while True:
            if self.first is not None:
                if not self.first.Test():
                    return False
                self.first = None
                if _in_two(theirs[LENGTH]):
                    self.requests.append(self.comm.Irecv(self.inbox[EAGER:], self.peer, self.tag))
            while self.requests:
                if not self.requests[0].Test():
                    return False
                del self.requests[0]
            if self.takes != NOTHING:
                self._merge()
                self.takes = NOTHING
            if self.begun == len(self.rounds):
                return True
            self.peer, sends, self.takes = self.rounds[self.begun]
            self.begun += 1
            if self.takes != NOTHING:
                self.first = self.comm.Irecv(self.inbox, self.peer, self.tag)
            if sends:
                self._send()

    cdef int _send(self) except -1:
        cdef int64_t length = HEAD + agreed(self.words) * self.count * self.how.itemsize
        cdef int64_t cut = EAGER if _in_two(length) else length
        self.words[LENGTH] = length
        self.requests.append(self.comm.Isend(self.outbox[:cut], self.peer, self.tag))
        if cut < length:
            self.requests.append(self.comm.Isend(self.outbox[cut:length], self.peer, self.tag))
        return 0

    cdef void _merge(self) noexcept:
        cdef const int64_t *theirs = <int64_t *>cnp.PyArray_DATA(self.inbox)
        cdef char *pair[2]
        cdef int i
        for i in range(WORDS):
            self.words[i] = max(self.words[i], theirs[i])
        if self.count and agreed(self.words):
            pair[self.takes != AFTER] = self.values
            pair[self.takes == AFTER] = cnp.PyArray_BYTES(self.inbox) + HEAD
            fold(self.how, pair, 1 if self.takes == INSTEAD else 2, &self.values, 1, self.count)
