"""Gather small batches on threads that never take the GIL, which would cost more than the copy."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t

from hpcload.kernels.gather cimport Gather, describe, run
from hpcload.kernels.native cimport (
    hl_claim, hl_now, hl_pause, hl_publish, hl_reached, sem_destroy, sem_getvalue, sem_init,
    sem_post, sem_t, sem_trywait, sem_wait
)

from hpcload.errors import HpcloadError

cnp.import_array()

cdef enum:
    LINGER_NS = 20000  # before a thread sleeps: about what waking it would cost

ctypedef struct Slot:
    int64_t done  # the number of the batch, plus one
    int64_t ns
    int worker
    Gather *gathers


cdef class GatherQueue:
    """Up to `depth` batches, begun and delivered in order.

    The loop's thread calls `admit` and `take`, and each worker thread runs `serve`.

    A field is (name, table, a function that gives room for so many rows, `gather`'s tables).
    `tasks` and `busy_ns` count for each worker, and last for the consumer.
    """

    cdef list fields, held
    cdef Slot *slots
    cdef Gather *gathers
    cdef int depth, width, workers
    cdef int64_t admitted, claimed, taken, closed
    cdef sem_t waiting  # counts the batches that nobody has begun
    cdef readonly list tasks, busy_ns

    def __cinit__(self, list fields, int depth, int workers):
        cdef int k
        sem_init(&self.waiting, 0, 0)
        self.fields = fields
        self.held = [None] * depth  # the arrays that each slot's gathers point into
        self.depth = depth
        self.width = len(fields)
        self.workers = workers
        self.tasks = [0] * (workers + 1)
        self.busy_ns = [0] * (workers + 1)
        self.slots = <Slot *>PyMem_Calloc(depth, sizeof(Slot))
        self.gathers = <Gather *>PyMem_Calloc(depth * self.width, sizeof(Gather))
        if self.slots == NULL or self.gathers == NULL:
            raise MemoryError
        for k in range(depth):
            self.slots[k].gathers = self.gathers + k * self.width

    def __dealloc__(self):
        PyMem_Free(self.slots)
        PyMem_Free(self.gathers)
        sem_destroy(&self.waiting)

    def __len__(self):
        return self.admitted - self.taken

    def admit(self, cnp.ndarray rows):
        """Add the batch of valid `rows`."""
        if self.admitted - self.taken == self.depth:
            raise OverflowError("more batches were admitted than the queue holds")
        cdef int k = 0, place = self.admitted % self.depth
        batch = {}
        for name, table, room, tables in self.fields:
            out = room(rows.shape[0])
            batch[name] = out
            self.slots[place].gathers[k] = describe(table, rows, out, tables)
            k += 1
        self.held[place] = batch, rows
        self.admitted += 1
        sem_post(&self.waiting)

    cdef void _gather(self, int worker) noexcept nogil:
        cdef int64_t number = hl_claim(&self.claimed), began = hl_now()
        cdef Slot *slot = &self.slots[number % self.depth]
        cdef int k
        for k in range(self.width):
            run(slot.gathers[k])
        slot.worker = worker
        slot.ns = hl_now() - began
        hl_publish(&slot.done, number + 1)

    def take(self):
        """Return the oldest batch. Instead of waiting for it, gather the next."""
        if self.admitted == self.taken:
            raise IndexError("the queue is empty")
        cdef int place = self.taken % self.depth
        cdef Slot *slot = &self.slots[place]
        cdef int64_t since
        cdef bint idle
        if not hl_reached(&slot.done, self.taken + 1):
            with nogil:
                since = hl_now()
                while not hl_reached(&slot.done, self.taken + 1):
                    idle = sem_trywait(&self.waiting)
                    if hl_reached(&self.closed, 1):
                        sem_post(&self.waiting)  # it may have been a worker's call to stop
                        break
                    if idle:
                        hl_pause(hl_now() - since, False)
                    else:
                        self._gather(self.workers)
        if self.closed:
            raise HpcloadError("The loader was closed during this pass. Begin another.")
        self.taken += 1
        self.tasks[slot.worker] += 1
        self.busy_ns[slot.worker] += slot.ns
        batch, _ = self.held[place]
        self.held[place] = None
        return batch

    def serve(self, int worker):
        """Gather until `close`."""
        cdef int64_t since
        with nogil:
            while True:
                since = hl_now()
                while sem_trywait(&self.waiting):
                    if hl_now() - since < LINGER_NS:
                        hl_pause(hl_now() - since, False)
                    elif sem_wait(&self.waiting) == 0:
                        break
                if hl_reached(&self.closed, 1):
                    break
                self._gather(worker)

    def unbegun(self):
        """Return how many batches nobody has begun."""
        cdef int count = 0
        sem_getvalue(&self.waiting, &count)
        return 0 if self.closed else count

    def close(self):
        """Wake every worker and give it no more."""
        hl_publish(&self.closed, 1)
        for _ in range(self.workers):
            sem_post(&self.waiting)
