"""The passes over gradients: accumulate, sum the ranks' buffers, take the norm, clip.

Arrays are contiguous float32 or float64. Sums run in a fixed order over a fixed number of lanes,
so every instruction set gives the same bits.
"""

cimport numpy as cnp
from cython cimport floating
from libc.stdint cimport int64_t, uint32_t, uint64_t

from hpcload.kernels.combine cimport Rows
from hpcload.kernels.native cimport cloned

cnp.import_array()

cdef enum:
    LANES = 32

ctypedef union Single:
    float value
    uint32_t bits

ctypedef union Double:
    double value
    uint64_t bits


cdef cloned _accumulate(
    floating *total, const floating *values, int64_t count, floating keep, floating weight,
    bint *finite
) noexcept nogil:
    # x - x is +0 for a finite x and NaN otherwise, so the OR of its bits tells.
    cdef Single single
    cdef Double wide
    cdef uint32_t single_bits = 0
    cdef uint64_t wide_bits = 0
    cdef floating x
    cdef int64_t i
    for i in range(count):
        x = values[i] * weight
        if keep != 0:
            x += total[i] * keep
        total[i] = x
        if floating is float:
            single.value = x - x
            single_bits |= single.bits
        else:
            wide.value = x - x
            wide_bits |= wide.bits
    finite[0] = single_bits == 0 and wide_bits == 0


def accumulate(cnp.ndarray total, cnp.ndarray values, double keep, double weight):
    """Set `total` to `keep * total + weight * values`, and return whether that is finite.

    With `keep` 0 the old contents are never read.
    """
    cdef void *out = cnp.PyArray_DATA(total)
    cdef void *given = cnp.PyArray_DATA(values)
    cdef int64_t count = cnp.PyArray_SIZE(total)
    cdef bint finite = False, single = cnp.PyArray_ITEMSIZE(total) == 4
    with nogil:
        if single:
            _accumulate(<float *>out, <float *>given, count, <float>keep, <float>weight, &finite)
        else:
            _accumulate(<double *>out, <double *>given, count, keep, weight, &finite)
    return finite


cdef inline void _blend_lanes(
    floating **rows, const double *shares, int nrows, floating *out, double *squares,
    int64_t at, int count
) noexcept nogil:
    cdef double held[LANES]
    cdef floating *row
    cdef int i, k
    for i in range(count):
        held[i] = 0
    for k in range(nrows):
        if shares[k] != 0:  # a rank that added nothing has stale numbers in its buffer
            row = rows[k] + at
            for i in range(count):
                held[i] += shares[k] * row[i]
    for i in range(count):
        squares[i] += held[i] * held[i]
    if out != NULL:
        for i in range(count):
            out[at + i] = <floating>held[i]


cdef cloned _blend(
    floating **rows, const double *shares, int nrows, floating *out, int64_t count, double *result
) noexcept nogil:
    cdef double squares[LANES]
    cdef int64_t at = 0
    cdef int i
    for i in range(LANES):
        squares[i] = 0
    while at + LANES <= count:
        _blend_lanes(rows, shares, nrows, out, squares, at, LANES)
        at += LANES
    _blend_lanes(rows, shares, nrows, out, squares, at, count % LANES)
    for i in range(LANES):
        result[0] += squares[i]


def blend(cnp.ndarray buffers, const double[::1] shares, cnp.ndarray out):
    """Write `shares @ buffers` to `out`, unless that is None, and return its sum of squares."""
    cdef Rows rows = Rows(buffers)
    cdef void *target = NULL if out is None else cnp.PyArray_DATA(out)
    cdef int64_t count = buffers.shape[1]
    cdef bint single = cnp.PyArray_ITEMSIZE(buffers) == 4
    cdef double result = 0
    with nogil:
        if single:
            _blend(<float **>rows.at, &shares[0], rows.count, <float *>target, count, &result)
        else:
            _blend(<double **>rows.at, &shares[0], rows.count, <double *>target, count, &result)
    return result


cdef inline void _spread_lanes(
    const floating *values, double factor, floating **rows, int nrows, int64_t at, int count
) noexcept nogil:
    cdef floating held[LANES]
    cdef floating *row
    cdef int i, k
    for i in range(count):
        held[i] = <floating>(values[at + i] * factor)
    for k in range(nrows):
        row = rows[k] + at
        for i in range(count):
            row[i] = held[i]


cdef cloned _spread(
    const floating *values, double factor, floating **rows, int nrows, int64_t count
) noexcept nogil:
    cdef int64_t at = 0
    while at + LANES <= count:
        _spread_lanes(values, factor, rows, nrows, at, LANES)
        at += LANES
    _spread_lanes(values, factor, rows, nrows, at, count % LANES)


def spread(cnp.ndarray values, double factor, cnp.ndarray buffers):
    """Write `factor * values` to every row of `buffers`, of which `values` may be one."""
    cdef Rows rows = Rows(buffers)
    cdef void *given = cnp.PyArray_DATA(values)
    cdef int64_t count = buffers.shape[1]
    cdef bint single = cnp.PyArray_ITEMSIZE(buffers) == 4
    with nogil:
        if single:
            _spread(<float *>given, factor, <float **>rows.at, rows.count, count)
        else:
            _spread(<double *>given, factor, <double **>rows.at, rows.count, count)
