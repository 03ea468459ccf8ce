from libc.stdint cimport int64_t

cpdef enum Op:
    SUM, MIN, MAX

ctypedef struct Fold:  # an element-wise reduction, and the type of its elements
    Op op
    char kind  # NumPy's: "i", "u" or "f"
    int itemsize
    int divisor  # of the sum, for a mean

cdef Fold describe(dtype, Op op, int divisor) except *
cdef void fold(
    Fold how, char **sources, int nsources, char **targets, int ntargets, int64_t count
) noexcept nogil


cdef class Rows:
    cdef char **at
    cdef int count
