# What the kernels take from csrc/, and the small helpers that they share.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "clones.h" nogil:
    # As a return type: the function is compiled once for each instruction set.
    ctypedef void cloned "HL_CLONES void"
    void prefetch "__builtin_prefetch"(const void *address)
    void hl_copy_line(void *target, const void *source)


cdef extern from "streaming.h" nogil:
    void hl_stream(void *target, const void *source, size_t nbytes)
    void hl_stream_end()
    void hl_prefetch_own(const void *address)
    size_t hl_lead()
    int64_t hl_weave(int64_t turn, int64_t count)

cdef extern from "flags.h" nogil:
    int64_t hl_now()
    void hl_sleep(int64_t ns)
    void hl_publish(int64_t *flag, int64_t count)
    bint hl_reached(int64_t *flag, int64_t count)
    int64_t hl_claim(int64_t *counter)
    void hl_pause(int64_t waited_ns, bint background)
    bint hl_await(int64_t *flag, int64_t count, int64_t since, int64_t patience, bint background)


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t *semaphore, int shared, unsigned value)
    int sem_destroy(sem_t *semaphore)
    int sem_post(sem_t *semaphore)
    int sem_wait(sem_t *semaphore)
    int sem_trywait(sem_t *semaphore)
    int sem_getvalue(sem_t *semaphore, int *value)


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    # SplitMix64's output function: a bijection in which every bit moves every other.
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef inline uint64_t absorb(uint64_t key, uint64_t value) noexcept nogil:
    # Mix a value into a key. The key is scrambled first, so that (seed + 1, epoch) has nothing in
    # common with (seed, epoch + 1).
    return scramble(scramble(key + 0x9E3779B97F4A7C15ULL) ^ (value * 0xD1342543DE82EF95ULL + 1))


cdef inline int64_t block_start(int64_t n, int64_t parts, int64_t part) noexcept nogil:
    # Balanced blocks: the first n % parts are one longer.
    return part * (n // parts) + min(part, n % parts)
