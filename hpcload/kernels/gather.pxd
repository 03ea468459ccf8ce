cimport numpy as cnp
from libc.stdint cimport int64_t

# One field's rows to copy. It points into arrays that its maker must keep alive.
ctypedef struct Gather:
    const char *source
    const int64_t *rows
    char *out
    int64_t count
    int64_t width  # bytes a source row
    const double *table  # NULL for a copy; or `period` means, then as many reciprocal deviations
    const float *narrow  # the same as float32
    int64_t period
    char kind  # of the source's dtype
    int itemsize

cdef Gather describe(cnp.ndarray source, cnp.ndarray rows, cnp.ndarray out, tuple tables)
cdef void run(Gather task) noexcept nogil
