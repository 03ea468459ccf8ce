cimport numpy as cnp
from libc.stdint cimport int64_t

ctypedef struct Job:
    const char *source
    const int64_t *rows
    char *out
    int64_t count
    int64_t width  # bytes a source row
    const double *table  # NULL for a copy; or `period` means, then as many reciprocal deviations
    const float *narrow  # the same as float32
    int64_t period
    char kind
    int itemsize

cdef Job plan(cnp.ndarray source, cnp.ndarray rows, cnp.ndarray out, tuple tables)
cdef void run(Job job) noexcept nogil
