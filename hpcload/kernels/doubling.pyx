"""The part of a sync point between nodes: an allreduce by recursive doubling among node leaders.

A small array can be reduced in the same messages. Every call has the same rounds with the same
peers, and any message fits the inbox. So ranks that make different calls still match each other's
messages, and none is left over.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from hpcload.kernels.combine cimport Fold, fold
from hpcload.kernels.mailboxes cimport STAGE, WORDS

import numpy as np

cnp.import_array()

cdef enum:
    HEAD = 64  # bytes before the values: the sync point's words, and the message's length
    LENGTH = WORDS  # the index of that length
    EAGER = 65000  # Open MPI's eager limit over TCP, in bytes

cdef enum:
    NOTHING, AFTER, BEFORE, INSTEAD  # where a peer's values go in the reduction, relative to ours

MOST_BYTES = STAGE


cdef inline bint _in_two(int64_t length) noexcept:
    """Tell whether to send two eager messages, which beat one that needs a rendezvous."""
    return EAGER < length <= 2 * EAGER


def rounds(int nodes, int node):
    """Return this node's rounds: a peer, whether to send, and how to merge what the peer sends.

    Nodes past the largest power of two send their values first, and get the result last. The lower
    node's values are always the first operand, so that all get the same bits.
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
    """A node leader's side of the exchange. `leaders` has the first rank of every node."""

    def __init__(self, comm, leaders, int node, int tag):
        self.comm = comm
        self.tag = tag
        self.requests = []
        self.rounds = [(int(leaders[peer]), *rest) for peer, *rest in rounds(len(leaders), node)]
        self.inbox, self.outbox = np.zeros((2, HEAD + STAGE), np.uint8)
        self.words = <int64_t *>cnp.PyArray_DATA(self.outbox)
        self.values = cnp.PyArray_BYTES(self.outbox) + HEAD

    cdef void start(self, const int64_t *words, Fold how, int64_t count) noexcept:
        """Begin with this node's words, and the `count` elements that lie in `values`."""
        memcpy(self.words, words, WORDS * sizeof(int64_t))
        self.how = how
        self.count = count
        self.begun = 0

    cdef int test(self) except -1:
        """Make progress without blocking, and return whether all rounds are done."""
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
            if self.merge_as != NOTHING:
                self._merge()
                self.merge_as = NOTHING
            if self.begun == len(self.rounds):
                return True
            self.peer, sends, self.merge_as = self.rounds[self.begun]
            self.begun += 1
            if self.merge_as != NOTHING:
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
        cdef int i, operands
        for i in range(WORDS):
            self.words[i] = max(self.words[i], theirs[i])
        if self.count and agreed(self.words):
            pair[self.merge_as != AFTER] = self.values
            pair[self.merge_as == AFTER] = cnp.PyArray_BYTES(self.inbox) + HEAD
            operands = 1 if self.merge_as == INSTEAD else 2
            fold(self.how, pair, operands, &self.values, 1, self.count)
