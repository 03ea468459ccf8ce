"""The passes over gradients: accumulate, sum the ranks' buffers, take the norm, clip.

Arrays are contiguous float32 or float64. Sums run in a fixed order over a fixed number of lanes,
so every instruction set gives the same bits.
"""

cimport numpy as cnp
from cython cimport floating
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport fabsf
from libc.stdint cimport int64_t, uintptr_t

from hpcload.kernels.combine cimport Rows
from hpcload.kernels.native cimport (
    cloned, hl_lead, hl_prefetch_own, hl_stream, hl_stream_end, hl_weave, prefetch
)

cnp.import_array()

cdef enum:
    LANES = 32
    LINE = 64
    AHEAD = 2048  # bytes: a single stream gains from this on any processor


cdef int _match(cnp.ndarray given, int64_t count, cnp.ndarray like) except -1:
    cdef bint fits = cnp.PyArray_SIZE(given) == count
    if not fits or cnp.PyArray_ITEMSIZE(given) != cnp.PyArray_ITEMSIZE(like):
        raise ValueError(f"{given.size} of {given.dtype} came for {count} of {like.dtype}.")
    return 0


cdef inline int64_t _before_line(const floating *values, int64_t count) noexcept nogil:
    return min(count, <int64_t>(-<uintptr_t>values % LINE // sizeof(floating)))


cdef inline void _look_ahead(const floating *values, size_t lead) noexcept nogil:
    cdef int line
    for line in range(<int>(LANES * sizeof(floating) // LINE)):
        prefetch(<const char *>values + lead + line * LINE)


cdef inline void _claim_ahead(const floating *values, size_t lead) noexcept nogil:
    cdef int line
    for line in range(<int>(LANES * sizeof(floating) // LINE)):
        hl_prefetch_own(<const char *>values + lead + line * LINE)


cdef inline void _add_lanes(
    floating *total, const floating *values, floating keep, floating weight, floating *flaws,
    int count, bint uncached
) noexcept nogil:
    cdef floating held[LANES]
    cdef int i
    for i in range(count):
        held[i] = values[i] * weight
    if keep != 0:
        for i in range(count):
            held[i] += total[i] * keep
    for i in range(count):
        flaws[i] += held[i] - held[i]  # 0 for a finite number, and NaN otherwise
    if uncached:
        hl_stream(total, held, sizeof(held))
    else:
        for i in range(count):
            total[i] = held[i]


cdef cloned _accumulate(
    floating *total, const floating *values, int64_t count, floating keep, floating weight,
    bint uncached, bint *finite
) noexcept nogil:
    cdef floating flaws[LANES]
    cdef int i
    cdef int64_t at, turn, first = _before_line(total, count), blocks = (count - first) // LANES
    for i in range(LANES):
        flaws[i] = 0
    _add_lanes(total, values, keep, weight, flaws, first % LANES, False)
    if uncached and keep == 0:
        for turn in range(blocks):
            at = first + hl_weave(turn, blocks) * LANES
            _look_ahead(values + at, AHEAD)
            _add_lanes(total + at, values + at, 0, weight, flaws, LANES, True)
        hl_stream_end()
    else:
        for turn in range(blocks):
            at = first + hl_weave(turn, blocks) * LANES
            _look_ahead(values + at, AHEAD)
            _claim_ahead(total + at, AHEAD)
            _add_lanes(total + at, values + at, keep, weight, flaws, LANES, False)
    at = first + blocks * LANES
    _add_lanes(total + at, values + at, keep, weight, flaws, (count - at) % LANES, False)
    finite[0] = True
    for i in range(LANES):
        finite[0] &= flaws[i] == 0


def accumulate(
    cnp.ndarray total, cnp.ndarray values, double keep, double weight, bint uncached=False
):
    """Set `total` to `keep * total + weight * values`, and return whether that is finite.

    With `keep` 0 the old contents are never read. `uncached` says that `total` would leave the
    caches before its next use.
    """
    _match(values, cnp.PyArray_SIZE(total), total)
    cdef void *out = cnp.PyArray_DATA(total)
    cdef void *given = cnp.PyArray_DATA(values)
    cdef int64_t count = cnp.PyArray_SIZE(total)
    cdef bint finite = False, single = cnp.PyArray_ITEMSIZE(total) == 4
    with nogil:
        if single:
            _accumulate(
                <float *>out, <float *>given, count, <float>keep, <float>weight, uncached, &finite
            )
        else:
            _accumulate(<double *>out, <double *>given, count, keep, weight, uncached, &finite)
    return finite


cdef inline void _scale(floating *values, double factor, int count) noexcept nogil:
    cdef int i
    if floating is float and factor >= FLT_MIN:  # half the work, where a float can hold it
        for i in range(count):
            values[i] *= <float>factor
    else:
        for i in range(count):
            values[i] = <floating>(values[i] * factor)


ctypedef struct Blend:
    const double *shares
    int nrows
    int ntargets
    double factor


cdef inline void _blend_lanes(
    Blend how, floating **rows, floating **targets, double *squares, int64_t at, int count
) noexcept nogil:
    cdef double held[LANES]
    cdef floating result[LANES]
    cdef floating *row
    cdef int i, k
    for i in range(count):
        held[i] = 0
    for k in range(how.nrows):
        if how.shares[k] != 0:  # a rank that added nothing has stale numbers in its buffer
            row = rows[k] + at
            if how.ntargets == how.nrows:  # the rows themselves, as a rule
                _claim_ahead(row, hl_lead())
            else:
                _look_ahead(row, hl_lead())
            for i in range(count):
                held[i] += how.shares[k] * row[i]
    for i in range(count):
        squares[i] += held[i] * held[i]
    if how.ntargets:
        for i in range(count):
            result[i] = <floating>held[i]
        _scale(result, how.factor, count)
    for k in range(how.ntargets):
        row = targets[k] + at
        for i in range(count):
            row[i] = result[i]


cdef inline int64_t _halve(
    float **rows, float **targets, int ntargets, double factor, double *total, int64_t count
) noexcept nogil:
    # The mean of two equal shares needs no float64 to be rounded correctly, which halves the work.
    cdef const float *one = rows[0]
    cdef const float *other = rows[1]
    cdef float a, b, half = 0.5
    cdef float held[LANES]
    cdef double squares[LANES]
    cdef size_t lead = hl_lead()
    cdef int64_t at = 0
    cdef int i, k
    for i in range(LANES):
        squares[i] = 0
    while at + LANES <= count:
        if ntargets == 2:
            _claim_ahead(one + at, lead)
            _claim_ahead(other + at, lead)
        else:
            _look_ahead(one + at, lead)
            _look_ahead(other + at, lead)
        for i in range(LANES):
            a, b = one[at + i], other[at + i]
            # Halving first would lose a subnormal's last bit, and adding first can overflow.
            held[i] = (a + b) * half if fabsf(a + b) <= FLT_MAX else a * half + b * half
        for i in range(LANES):
            squares[i] += <double>held[i] * held[i]
        _scale(held, factor, LANES)
        for k in range(ntargets):
            for i in range(LANES):
                targets[k][at + i] = held[i]
        at += LANES
    for i in range(LANES):
        total[i] = squares[i]
    return at


cdef cloned _blend(
    Blend how, floating **rows, floating **targets, int64_t count, double *result
) noexcept nogil:
    cdef double squares[LANES]
    cdef double pair[2]
    cdef int64_t at = 0
    cdef int i
    for i in range(LANES):
        squares[i] = 0
    if floating is float:
        if how.nrows == 2 and how.shares[0] == how.shares[1] == 0.5:
            at = _halve(rows, targets, how.ntargets, how.factor, squares, count)
    # With the counts as constants the loops over the ranks unroll, and `held` stays in registers.
    if how.nrows == 2 and how.shares[0] != 0 and how.shares[1] != 0:
        pair[0], pair[1] = how.shares[0], how.shares[1]
        while at + LANES <= count and how.ntargets == 0:
            _blend_lanes(Blend(&pair[0], 2, 0, 1), rows, targets, squares, at, LANES)
            at += LANES
        while at + LANES <= count and how.ntargets == 1:
            _blend_lanes(Blend(&pair[0], 2, 1, how.factor), rows, targets, squares, at, LANES)
            at += LANES
        while at + LANES <= count and how.ntargets == 2:
            _blend_lanes(Blend(&pair[0], 2, 2, how.factor), rows, targets, squares, at, LANES)
            at += LANES
    while at + LANES <= count:
        _blend_lanes(how, rows, targets, squares, at, LANES)
        at += LANES
    _blend_lanes(how, rows, targets, squares, at, count % LANES)
    for i in range(LANES):
        result[0] += squares[i]


def blend(
    cnp.ndarray buffers, cnp.ndarray shares, cnp.ndarray out, double factor=1,
    cnp.ndarray stand_in=None, int row=0
):
    """Return the sum of squares of `shares @ buffers`, with any `stand_in` as that `row`.

    `shares` is float64. Unless `out` is None, write `factor` times the product to each of its rows.
    """
    cdef Rows rows = Rows(buffers), targets = rows if out is None else Rows(out)
    cdef const double *factors = <double *>cnp.PyArray_DATA(shares)
    cdef Blend how = Blend(factors, rows.count, 0 if out is None else targets.count, factor)
    cdef int64_t count = buffers.shape[1]
    cdef bint single = cnp.PyArray_ITEMSIZE(buffers) == 4
    cdef double result = 0
    _match(shares, rows.count, shares)
    if out is not None:
        _match(out, targets.count * count, buffers)
    if stand_in is not None:
        _match(stand_in, count, buffers)
        rows.at[row] = cnp.PyArray_BYTES(stand_in)
    with nogil:
        if single:
            _blend(how, <float **>rows.at, <float **>targets.at, count, &result)
        else:
            _blend(how, <double **>rows.at, <double **>targets.at, count, &result)
    return result


cdef inline void _spread_lanes(
    const floating *values, double factor, floating **rows, int nrows, int unread, int64_t at,
    int count
) noexcept nogil:
    cdef floating held[LANES]
    cdef floating *row
    cdef int i, k
    for i in range(count):
        held[i] = values[at + i]
    _scale(held, factor, count)
    for k in range(nrows):
        row = rows[k] + at
        if k == unread:
            hl_stream(row, held, sizeof(held))
            continue
        _claim_ahead(row, hl_lead())
        for i in range(count):
            row[i] = held[i]


cdef cloned _spread(
    const floating *values, double factor, floating **rows, int nrows, int unread, int64_t count
) noexcept nogil:
    cdef int64_t first = _before_line(rows[max(unread, 0)], count)
    cdef int64_t at, turn, blocks = (count - first) // LANES
    _spread_lanes(values, factor, rows, nrows, -1, 0, first % LANES)
    for turn in range(blocks):
        at = first + hl_weave(turn, blocks) * LANES
        _spread_lanes(values, factor, rows, nrows, unread, at, LANES)
    hl_stream_end()
    at = first + blocks * LANES
    _spread_lanes(values, factor, rows, nrows, -1, at, (count - at) % LANES)


def spread(cnp.ndarray values, double factor, cnp.ndarray buffers, int uncached=-1):
    """Write `factor * values` to every row of `buffers`, of which `values` may be one.

    The row numbered `uncached` is in no cache, and is written past them.
    """
    cdef Rows rows = Rows(buffers)
    cdef void *given = cnp.PyArray_DATA(values)
    cdef int64_t count = buffers.shape[1]
    cdef bint single = cnp.PyArray_ITEMSIZE(buffers) == 4
    _match(values, count, buffers)
    with nogil:
        if single:
            _spread(<float *>given, factor, <float **>rows.at, rows.count, uncached, count)
        else:
            _spread(<double *>given, factor, <double **>rows.at, rows.count, uncached, count)
