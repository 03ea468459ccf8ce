from libc.stdint cimport int64_t


cdef class Timer:
    cdef public dict seconds
    cdef public list spans
    cdef public int64_t samples  # that loaders have delivered, to all ranks
    cdef public list training  # if any, the only loaders whose samples count
    cdef readonly list awaited  # names of the waits in progress, other than for other ranks
    cdef readonly int64_t waits, waiting  # how many such waits have begun, and not yet ended
    cdef double until  # when the last recorded span ended

    cpdef double enter(self, str kind, str name, double start)
