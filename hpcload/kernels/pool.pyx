"""Work-stealing queues for the loader's threads, over the C deque."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint64_t

from hpcload.kernels.native cimport (
    hl_publish, hl_reached, sem_destroy, sem_init, sem_post, sem_t, sem_wait
)


cdef extern from "deque.h" nogil:
    ctypedef struct hl_deque:
        pass
    ctypedef enum hl_outcome:
        HL_TAKEN, HL_EMPTY, HL_RETRY
    hl_deque *hl_deque_new(int64_t capacity)
    void hl_deque_free(hl_deque *deque)
    bint hl_deque_push(hl_deque *deque, uint64_t task)
    hl_outcome hl_deque_pop(hl_deque *deque, uint64_t *task)
    hl_outcome hl_deque_steal(hl_deque *deque, uint64_t *task)
    int64_t hl_deque_length(hl_deque *deque)


cdef class Queues:
    """One deque for each worker, and a last one that the consumer owns and only pushes to.

    A semaphore counts the tasks, so idle workers sleep and a woken one is sure to find a task.
    """

    cdef hl_deque **deques
    cdef int workers
    cdef sem_t tasks
    cdef int64_t closed

    def __cinit__(self, int workers, int64_t capacity):
        sem_init(&self.tasks, 0, 0)
        self.deques = <hl_deque **>PyMem_Calloc(workers + 1, sizeof(hl_deque *))
        if self.deques == NULL:
            raise MemoryError
        self.workers = workers
        for k in range(workers + 1):
            self.deques[k] = hl_deque_new(capacity)
            if self.deques[k] == NULL:
                raise MemoryError

    def __dealloc__(self):
        if self.deques != NULL:
            for k in range(self.workers + 1):
                hl_deque_free(self.deques[k])
        PyMem_Free(self.deques)
        sem_destroy(&self.tasks)

    def push(self, int owner, uint64_t task):
        """Add a task to the deque of `owner`, from that owner's thread."""
        if not hl_deque_push(self.deques[owner], task):
            raise OverflowError("more tasks were admitted than the deque holds")
        sem_post(&self.tasks)

    def take(self, int worker):
        """Sleep until there is a task. Return it and whether it was stolen; None once closed."""
        cdef uint64_t task = 0
        cdef int source = -1
        with nogil:
            while sem_wait(&self.tasks):  # interrupted by a signal
                pass
            while source < 0 and not hl_reached(&self.closed, 1):
                source = self._look(worker, &task)
        if source < 0:
            return None
        was_stolen = source != worker and source != self.workers
        return task, was_stolen

    cdef int _look(self, int worker, uint64_t *task) noexcept nogil:
        # Finish the batches that were begun before beginning another.
        cdef int step, victim
        if hl_deque_pop(self.deques[worker], task) == HL_TAKEN:
            return worker
        for step in range(1, self.workers + 1):
            victim = (worker + step) % self.workers
            if step == self.workers:
                victim = self.workers  # the consumer's deque
            if hl_deque_steal(self.deques[victim], task) == HL_TAKEN:
                return victim
        return -1

    def lengths(self):
        """Return how many tasks each deque holds."""
        return [hl_deque_length(self.deques[k]) for k in range(self.workers + 1)]

    def backlog(self):
        """Return how many tasks from outside no worker has taken yet."""
        return hl_deque_length(self.deques[self.workers])

    def close(self):
        """Wake every worker and give it no more tasks."""
        hl_publish(&self.closed, 1)
        for _ in range(self.workers):
            sem_post(&self.tasks)
