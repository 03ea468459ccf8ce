"""Poll MPI without the GIL, through the address of its MPI_Iprobe."""

from libc.stdint cimport int64_t, uintptr_t

from hpcload.kernels.native cimport hl_now, hl_publish, hl_reached, hl_sleep

cdef enum:
    BUSY = 3  # a probe that takes so many times as long as an idle one has moved somebody's data
    MIN_IDLE_NS = 1000
    MIN_SLEEP_NS = 20000
    MAX_SLEEP_NS = 4000000

# A communicator is an int or a pointer, by library; either travels in one register.
ctypedef int (*Iprobe)(int source, int tag, uintptr_t comm, int *flag, void *status) noexcept nogil


cdef class Probe:
    """Waits for a message by polling, which drives MPI's progress. It backs off while MPI is idle.

    One thread calls `wait`, and any may call `stop`.
    """

    cdef Iprobe iprobe
    cdef uintptr_t comm
    cdef int source, tag
    cdef int64_t stopped
    cdef int64_t idle_ns  # an idle probe's time. Measured, since it varies tenfold between systems

    def __init__(self, uintptr_t iprobe, uintptr_t comm, int source, int tag):
        self.iprobe = <Iprobe>iprobe
        self.comm = comm
        self.source = source
        self.tag = tag
        self.idle_ns = MIN_IDLE_NS

    def wait(self, double seconds):
        """Return true once a message is there, or false after `seconds` or `stop`."""
        cdef int64_t status[16]  # room for an MPI_Status, whose size depends on the library
        # `active` is when MPI last moved data. The longer ago that is, the longer the sleeps.
        cdef int64_t before, busy_ns, now = hl_now(), active = now
        cdef double deadline = now + seconds * 1e9
        cdef int found = 0, streak = 0  # probes since the last sleep
        with nogil:
            while not hl_reached(&self.stopped, 1):
                before = hl_now()
                self.iprobe(self.source, self.tag, self.comm, &found, status)
                now = hl_now()
                if found or now > deadline:
                    break
                # The first probe after a sleep is slow from cold caches alone, so look twice.
                streak += 1
                busy_ns = BUSY * max(self.idle_ns, <int64_t>MIN_IDLE_NS)
                if now - before > busy_ns:
                    if streak > 1:
                        active = now
                    if streak < 64:  # or `idle_ns` would never adapt to a slow library
                        continue
                streak = 0
                self.idle_ns += (min(now - before, busy_ns) - self.idle_ns) // 8
                hl_sleep(min(MIN_SLEEP_NS + (now - active) // 8, <int64_t>MAX_SLEEP_NS))
        return found != 0

    def stop(self):
        """End this wait and every later one."""
        hl_publish(&self.stopped, 1)
