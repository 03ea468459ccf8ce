"""A time limit that needs neither MPI nor the GIL, which mpi4py holds while MPI starts."""

from libc.stdint cimport int64_t
from libc.string cimport strlen
from posix.unistd cimport _exit, write

from hpcload.kernels.native cimport hl_now, hl_publish, hl_reached, hl_sleep

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **)

ctypedef struct Plan:
    int64_t stopped
    double due[2]
    const char *text[2]


cdef void *_watch(void *given) noexcept nogil:
    cdef Plan *plan = <Plan *>given
    cdef int stage
    for stage in range(2):
        while hl_now() < plan.due[stage]:
            if hl_reached(&plan.stopped, 1):
                return NULL
            hl_sleep(10000000)
        if write(2, plan.text[stage], strlen(plan.text[stage])) > 0:
            hl_sleep(300000000 * stage)  # launchers drop the output that they have not forwarded
    _exit(1)
    return NULL


cdef class Alarm:
    """While its block runs, writes `warning` after `soon` seconds, and exits after `late`."""

    cdef Plan plan
    cdef pthread_t thread
    cdef tuple texts

    def __init__(self, double soon, bytes warning, double late, bytes verdict):
        self.texts = warning, verdict
        self.plan.text[0], self.plan.text[1] = warning, verdict
        self.plan.due[0], self.plan.due[1] = hl_now() + soon * 1e9, hl_now() + late * 1e9

    def __enter__(self):
        cdef int error = pthread_create(&self.thread, NULL, _watch, &self.plan)
        if error:
            raise OSError(error, "A thread cannot be started")

    def __exit__(self, *_):
        hl_publish(&self.plan.stopped, 1)
        with nogil:
            pthread_join(self.thread, NULL)
