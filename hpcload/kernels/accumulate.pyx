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

cdef extern from "lines.h" nogil:
    ctypedef struct Blend "hl_blend":
        char **rows
        char **targets
        const double *shares
        int nrows, ntargets
        double factor
    void hl_blend_line(bint wide, Blend how, double *squares, int64_t at, size_t lead)

cnp.import_array()

cdef enum:
    LANES = 32
    LINE = 64
    AHEAD = 2048  # bytes: a single stream gains from this on any processor


# Raise unless `given` has `count` elements of the size of `like`'s.
cdef int _check_size(cnp.ndarray given, int64_t count, cnp.ndarray like) except -1:
    cdef bint fits = cnp.PyArray_SIZE(given) == count
    if not fits or cnp.PyArray_ITEMSIZE(given) != cnp.PyArray_ITEMSIZE(like):
        raise ValueError(f"{given.size} of {given.dtype} came for {count} of {like.dtype}.")
    return 0


cdef inline int64_t _before_line(const floating *values, int64_t count) noexcept nogil:
    return min(count, <int64_t>(-<uintptr_t>values % LINE // sizeof(floating)))


cdef inline void _prefetch_to_read(const floating *values, size_t lead) noexcept nogil:
    cdef int line
    for line in range(<int>(LANES * sizeof(floating) // LINE)):
        prefetch(<const char *>values + lead + line * LINE)


cdef inline void _prefetch_to_write(const floating *values, size_t lead) noexcept nogil:
    cdef int line
    for line in range(<int>(LANES * sizeof(floating) // LINE)):
        hl_prefetch_own(<const char *>values + lead + line * LINE)


cdef inline void _add_lanes(
    floating *total, const floating *values, floating keep, floating weight, floating *nan_probe,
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
        nan_probe[i] += held[i] - held[i]  # 0 for a finite number, and NaN otherwise
    if uncached:
        hl_stream(total, held, sizeof(held))
    else:
        for i in range(count):
            total[i] = held[i]


cdef cloned _accumulate(
    floating *total, const floating *values, int64_t count, floating keep, floating weight,
    bint uncached, bint *finite
) noexcept nogil:
    cdef floating nan_probe[LANES]
    cdef int i
    cdef int64_t at, turn, first = _before_line(total, count), blocks = (count - first) // LANES
    for i in range(LANES):
        nan_probe[i] = 0
    _add_lanes(total, values, keep, weight, nan_probe, first % LANES, False)
    if uncached and keep == 0:
        for turn in range(blocks):
            at = first + hl_weave(turn, blocks) * LANES
            _prefetch_to_read(values + at, AHEAD)
            _add_lanes(total + at, values + at, 0, weight, nan_probe, LANES, True)
        hl_stream_end()
    else:
        for turn in range(blocks):
            at = first + hl_weave(turn, blocks) * LANES
            _prefetch_to_read(values + at, AHEAD)
            _prefetch_to_write(total + at, AHEAD)
            _add_lanes(total + at, values + at, keep, weight, nan_probe, LANES, False)
    at = first + blocks * LANES
    _add_lanes(total + at, values + at, keep, weight, nan_probe, (count - at) % LANES, False)
    finite[0] = True
    for i in range(LANES):
        finite[0] &= nan_probe[i] == 0


def accumulate(
    cnp.ndarray total, cnp.ndarray values, double keep, double weight, bint uncached=False
):
    """Set `total` to `keep * total + weight * values`, and return whether that is finite.

    With `keep` 0 the old contents are never read. `uncached` asks for non-temporal stores, for a
    `total` that would be evicted from the caches before its next use.
    """
    _check_size(values, cnp.PyArray_SIZE(total), total)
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


cdef inline void _blend_one(Blend how, floating *kind, double *square, int64_t at) noexcept nogil:
    # What `hl_blend_line` does, for one number and any factor. `kind` only tells the type.
    cdef double held = 0
    cdef int k
    for k in range(how.nrows):
        held += how.shares[k] * (<floating *>how.rows[k])[at]
    square[0] += held * held
    cdef floating result = <floating>held
    _scale(&result, how.factor, 1)
    for k in range(how.ntargets):
        (<floating *>how.targets[k])[at] = result


cdef inline int64_t _mean_of_two(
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
            _prefetch_to_write(one + at, lead)
            _prefetch_to_write(other + at, lead)
        else:
            _prefetch_to_read(one + at, lead)
            _prefetch_to_read(other + at, lead)
        for i in range(LANES):
            a = one[at + i]
            b = other[at + i]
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


cdef inline int64_t _blend_lines(
    int size, Blend how, int nrows, int ntargets, double *total, int64_t count
) noexcept nogil:
    cdef double squares[LANES]
    cdef size_t lead = hl_lead()
    cdef int64_t at = 0
    cdef int i, lanes = LINE // size
    how.nrows = nrows
    how.ntargets = ntargets
    for i in range(LANES):
        squares[i] = 0
    while at + LANES <= count:
        for i in range(LANES // lanes):
            hl_blend_line(size == 8, how, squares + i * lanes, at * size + i * LINE, lead)
        at += LANES
    for i in range(LANES):
        total[i] = squares[i]
    return at


cdef cloned _blend(
    Blend how, floating *kind, int64_t count, bint halve, double *result
) noexcept nogil:
    cdef double squares[LANES]
    cdef int64_t at = 0
    cdef int i, size = sizeof(floating)
    for i in range(LANES):
        squares[i] = 0
    if floating is float and halve:
        at = _mean_of_two(
            <float **>how.rows, <float **>how.targets, how.ntargets, how.factor, squares, count
        )
    elif floating is double or how.factor >= FLT_MIN:
        # A loop over so few rows costs a fifth, unless the counts are constants.
        if how.nrows != 2 or how.ntargets > 2:
            at = _blend_lines(size, how, how.nrows, how.ntargets, squares, count)
        elif how.ntargets == 2:
            at = _blend_lines(size, how, 2, 2, squares, count)
        elif how.ntargets == 1:
            at = _blend_lines(size, how, 2, 1, squares, count)
        else:
            at = _blend_lines(size, how, 2, 0, squares, count)
    for at in range(at, count):
        _blend_one(how, kind, squares + at % LANES, at)
    for i in range(LANES):
        result[0] += squares[i]


def blend(
    cnp.ndarray buffers, cnp.ndarray shares, cnp.ndarray out, double factor=1,
    cnp.ndarray substitute=None, int row=0, bint skip=False
):
    """Form the weighted sum `shares @ buffers` of the rows, and return its sum of squares.

    `shares` is float64. `substitute`, if given, is read instead of row number `row`. Unless `out`
    is None, `factor` times the sum is written to each of its rows, or with `skip` to all but `row`.
    """
    cdef Rows rows = Rows(buffers), targets = rows if out is None else Rows(out)
    cdef cnp.ndarray counted = cnp.PyArray_Copy(shares)
    cdef double *factors = <double *>cnp.PyArray_DATA(counted)
    cdef Blend how = Blend(rows.at, targets.at, factors, 0, 0, factor)
    cdef int64_t count = buffers.shape[1]
    cdef bint single = cnp.PyArray_ITEMSIZE(buffers) == 4
    cdef double result = 0
    cdef int k
    _check_size(shares, rows.count, shares)
    if out is not None:
        _check_size(out, targets.count * count, buffers)
        how.ntargets = targets.count - skip
        if skip:
            targets.at[row] = targets.at[how.ntargets]
    if substitute is not None:
        _check_size(substitute, count, buffers)
        rows.at[row] = cnp.PyArray_BYTES(substitute)
    cdef bint halve = rows.count == 2 and factors[0] == factors[1] == 0.5
    for k in range(rows.count):
        if factors[k] != 0:  # a rank that added nothing has stale numbers in its buffer
            rows.at[how.nrows] = rows.at[k]
            factors[how.nrows] = factors[k]
            how.nrows += 1
    with nogil:
        if single:
            _blend(how, <float *>NULL, count, halve, &result)
        else:
            _blend(how, <double *>NULL, count, halve, &result)
    return result


cdef inline void _spread_line(
    const floating *values, double factor, floating **rows, int nrows, int streamed, int64_t at,
    int count, size_t lead
) noexcept nogil:
    cdef floating held[LANES]
    cdef floating *row
    cdef int i, k
    for i in range(count):
        held[i] = values[at + i]
    _scale(held, factor, count)
    for k in range(nrows):
        row = rows[k] + at
        if k == streamed:
            hl_stream(row, held, LINE)
            continue
        hl_prefetch_own(<char *>row + lead)
        for i in range(count):
            row[i] = held[i]


cdef cloned _spread(
    const floating *values, double factor, floating **rows, int nrows, int streamed, int64_t count
) noexcept nogil:
    cdef int64_t first = _before_line(rows[max(streamed, 0)], count)
    cdef int64_t at, turn, blocks = (count - first) // LANES
    cdef size_t lead = hl_lead()
    cdef int i, lanes = LINE // sizeof(floating)
    _spread_line(values, factor, rows, nrows, -1, 0, first % LANES, lead)
    for turn in range(blocks):
        at = first + hl_weave(turn, blocks) * LANES
        for i in range(LANES // lanes):
            _spread_line(values, factor, rows, nrows, streamed, at + i * lanes, lanes, lead)
    hl_stream_end()
    at = first + blocks * LANES
    _spread_line(values, factor, rows, nrows, -1, at, (count - at) % LANES, lead)


def spread(cnp.ndarray values, double factor, cnp.ndarray buffers, int uncached=-1):
    """Write `factor * values` to every row of `buffers`, of which `values` may be one.

    The row numbered `uncached`, if any, is written with non-temporal stores.
    """
    cdef Rows rows = Rows(buffers)
    cdef void *given = cnp.PyArray_DATA(values)
    cdef int64_t count = buffers.shape[1]
    cdef bint single = cnp.PyArray_ITEMSIZE(buffers) == 4
    _check_size(values, count, buffers)
    with nogil:
        if single:
            _spread(<float *>given, factor, <float **>rows.at, rows.count, uncached, count)
        else:
            _spread(<double *>given, factor, <double **>rows.at, rows.count, uncached, count)
