"""The element-wise sum, minimum or maximum of several buffers, written to several others."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
)
from libc.string cimport memcpy

from hpcload.kernels.native cimport cloned, hl_lead, hl_prefetch_own

cdef extern from "lines.h" nogil:
    enum:
        HL_RUN
    void hl_sum_lines(
        bint wide, int lines, char **sources, int nsources, char **targets, int ntargets,
        int64_t at, bint divide, double by, size_t lead
    )

cnp.import_array()

ctypedef long double longdouble

ctypedef fused number:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double
    longdouble

cdef enum:
    LANES = 64  # few enough to stay in registers between the loads and the stores
    LINE = 64
    PAGE = 4096
    CACHED = 1048576  # bytes of each buffer that a core's own caches may hold
    STREAMS = 8  # concurrent streams that saturate an Intel core's memory bandwidth


cdef inline void _fold_lanes(
    Fold how, number **sources, int nsources, number **targets, int ntargets, int64_t at, int count
) noexcept nogil:
    cdef number held[LANES]
    cdef number *other = sources[0] + at
    cdef number x
    cdef size_t lead = hl_lead()
    cdef int i, k
    for i in range(count):
        held[i] = other[i]
    for k in range(1, nsources):
        other = sources[k] + at
        if how.op == SUM:
            for i in range(count):
                held[i] += other[i]
        elif how.op == MIN:
            for i in range(count):
                x = other[i]
                held[i] = x if (x < held[i]) | (x != x) else held[i]  # NaN wins, as in NumPy
        else:
            for i in range(count):
                x = other[i]
                held[i] = x if (x > held[i]) | (x != x) else held[i]
    if number is float or number is double or number is longdouble:
        if how.divisor & (how.divisor - 1):
            for i in range(count):
                held[i] /= how.divisor
        elif how.divisor > 1:
            x = <number>1 / how.divisor  # exact for a power of two, and faster than dividing
            for i in range(count):
                held[i] *= x
    for k in range(ntargets):
        other = targets[k] + at
        for i in range(<int>(LANES * sizeof(number) // LINE)):
            hl_prefetch_own(<char *>other + lead + i * LINE)
        for i in range(count):
            other[i] = held[i]


cdef inline int64_t _sum_lines(
    bint wide, char **sources, int nsources, char **targets, int ntargets, int64_t nbytes,
    bint divide, double by
) noexcept nogil:
    # Sum all whole cache lines, and return how many bytes that is.
    cdef size_t lead = hl_lead()
    cdef int64_t at = 0, apart
    cdef int k, places = STREAMS // max(nsources, 2)
    if lead and places > 1 and nbytes >= CACHED:
        # Several places at once, as in `hl_weave`, whose arithmetic would cost too much for a line.
        apart = nbytes // (places * PAGE) * PAGE
        while at < apart:
            for k in range(places):
                hl_sum_lines(
                    wide, 1, sources, nsources, targets, ntargets, at + k * apart, divide, by,
                    lead // 2,
                )
            at += LINE
        at *= places
    # Within its caches, an Intel core would spend more on one line's loops than on its sum.
    while lead and at + HL_RUN * LINE <= nbytes:
        hl_sum_lines(wide, HL_RUN, sources, nsources, targets, ntargets, at, divide, by, lead)
        at += HL_RUN * LINE
    while at + LINE <= nbytes:
        hl_sum_lines(wide, 1, sources, nsources, targets, ntargets, at, divide, by, lead)
        at += LINE
    return at


cdef cloned _fold(
    Fold how, number **sources, int nsources, number **targets, int ntargets, int64_t count
) noexcept nogil:
    cdef int64_t at = 0
    cdef bint divide
    if number is float or number is double:
        if how.op == SUM:
            divide = how.divisor & (how.divisor - 1)
            at = _sum_lines(
                sizeof(number) == 8, <char **>sources, nsources, <char **>targets, ntargets,
                count * sizeof(number), divide, how.divisor if divide else 1.0 / how.divisor,
            ) // sizeof(number)
    while at + LANES <= count:
        _fold_lanes(how, sources, nsources, targets, ntargets, at, LANES)
        at += LANES
    _fold_lanes(how, sources, nsources, targets, ntargets, at, count - at)


cdef Fold describe(dtype, Op op, int divisor) except *:
    cdef cnp.dtype known = dtype
    return Fold(op, known.kind, known.itemsize, divisor)


cdef void fold(
    Fold how, char **sources, int nsources, char **targets, int ntargets, int64_t count
) noexcept nogil:
    # Sources are reduced in order, so every rank that reduces the same buffers gets the same bits.
    cdef int k
    if nsources == 1 and how.divisor == 1:
        for k in range(ntargets):
            if targets[k] != sources[0]:
                memcpy(targets[k], sources[0], count * how.itemsize)
    elif how.kind == b"f":
        if how.itemsize == 4:
            _fold(how, <float **>sources, nsources, <float **>targets, ntargets, count)
        elif how.itemsize == 8:
            _fold(how, <double **>sources, nsources, <double **>targets, ntargets, count)
        else:
            _fold(how, <longdouble **>sources, nsources, <longdouble **>targets, ntargets, count)
    elif how.kind == b"i" and how.op != SUM:  # signed sums wrap as unsigned ones do
        if how.itemsize == 1:
            _fold(how, <int8_t **>sources, nsources, <int8_t **>targets, ntargets, count)
        elif how.itemsize == 2:
            _fold(how, <int16_t **>sources, nsources, <int16_t **>targets, ntargets, count)
        elif how.itemsize == 4:
            _fold(how, <int32_t **>sources, nsources, <int32_t **>targets, ntargets, count)
        else:
            _fold(how, <int64_t **>sources, nsources, <int64_t **>targets, ntargets, count)
    elif how.itemsize == 1:
        _fold(how, <uint8_t **>sources, nsources, <uint8_t **>targets, ntargets, count)
    elif how.itemsize == 2:
        _fold(how, <uint16_t **>sources, nsources, <uint16_t **>targets, ntargets, count)
    elif how.itemsize == 4:
        _fold(how, <uint32_t **>sources, nsources, <uint32_t **>targets, ntargets, count)
    else:
        _fold(how, <uint64_t **>sources, nsources, <uint64_t **>targets, ntargets, count)


def combine(cnp.ndarray sources, cnp.ndarray targets, Op op, int divisor=1):
    """Reduce the rows of `sources` into each row of `targets`. Rows are contiguous."""
    cdef Fold how = describe(sources.dtype, op, divisor)
    cdef Rows given = Rows(sources), wanted = Rows(targets)
    cdef int64_t count = sources.shape[1]
    if targets.shape[1] != count:
        raise ValueError(f"Rows of {count} came for rows of {targets.shape[1]}.")
    with nogil:
        fold(how, given.at, given.count, wanted.at, wanted.count, count)


cdef class Rows:
    """The address of each row of a 2-d array."""

    def __cinit__(self, cnp.ndarray array):
        cdef int k
        self.count = array.shape[0]
        self.at = <char **>PyMem_Malloc(self.count * sizeof(char *))
        if self.at == NULL:
            raise MemoryError
        for k in range(self.count):
            self.at[k] = cnp.PyArray_BYTES(array) + k * array.strides[0]

    def __dealloc__(self):
        PyMem_Free(self.at)
