"""Sums whose bits do not depend on the order or grouping of their terms.

After Demmel and Nguyen's reproducible summation. A term is written in base 2**32, with digits at
fixed exponents. Each element keeps the `level` of its largest term's first digit, and the sums of
the digits from there down: two for float32 and three for float64. Those are whole numbers, held
exactly in doubles, so adding them is associative.

A rank calls `deposit` for each term. Within a node, `withdraw` then adds the ranks' digits from
shared memory and rounds them to floats. With MPI, the order is an allreduce (max) of the levels,
`align`, an allreduce (sum) of the digits, and `withdraw`.

`depth` is the number of digits kept, and `pitch` the stride between their rows, in doubles.
"""

cimport numpy as cnp
from cython cimport floating
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from hpcload.kernels.native cimport cloned

import numpy as np

cnp.import_array()

MAX_TERMS = 2**22  # digits reach 2**31, and doubles count exactly to 2**53

cdef enum:
    BLOCK = 256
    NOT_FINITE = 64  # the level of infinity and NaN

cdef extern from *:
    """
    #define HL_BASE 4294967296.0
    #define HL_ROUNDER 6755399441055744.0
    """
    const double BASE "HL_BASE"
    const double ROUNDER "HL_ROUNDER"  # 1.5 * 2**52: adding it rounds to a whole number

ctypedef union Double:
    double value
    uint64_t bits

ctypedef struct Block:
    int64_t levels[BLOCK]
    double digits[3][BLOCK]


cdef inline double _power(int64_t biased_exponent) noexcept nogil:
    cdef Double result
    result.bits = <uint64_t>biased_exponent << 52
    return result.value


cdef inline double _lowered(int64_t by, double same, double above, double top) noexcept nogil:
    # The digit that lands in a place when all move `by` places down: its own (`same`), that of the
    # place `above`, or that of the place above that (`top`). Written so that it vectorises.
    return same if by == 0 else above if by == 1 else top if by == 2 else 0.0


cdef inline void _split(
    Block *block, const floating *values, double weight, int count, bint fresh
) noexcept nogil:
    cdef Double term
    cdef int64_t level, by
    cdef double x, first, second, third, a, b
    cdef int i
    for i in range(count):
        term.value = values[i] * weight
        # One level spans 32 binary exponents. Scaled to its level, the term is below 2**31.
        level = (((term.bits >> 52) & 0x7FF) + 1) >> 5
        if not fresh:
            level = level if level > block.levels[i] else block.levels[i]
        x = term.value * _power(2046 - 32 * level)
        first = (x + ROUNDER) - ROUNDER
        x = (x - first) * BASE
        second = (x + ROUNDER) - ROUNDER
        third = ((x - second) * BASE + ROUNDER) - ROUNDER
        if not fresh:
            by = level - block.levels[i]
            a = block.digits[0][i]
            b = block.digits[1][i]
            first += _lowered(by, a, 0, 0)
            second += _lowered(by, b, a, 0)
            if floating is double:
                third += _lowered(by, block.digits[2][i], b, a)
        block.levels[i] = level
        block.digits[0][i] = first
        block.digits[1][i] = second
        if floating is double:
            block.digits[2][i] = third


cdef cloned _deposit(
    uint8_t *levels, double *digits, int64_t pitch, const floating *values, int64_t total,
    double weight, bint fresh, uint8_t *seen
) noexcept nogil:
    cdef Block block
    cdef int64_t at = 0
    cdef int i, k, count, depth = 2 if floating is float else 3
    cdef uint8_t bits = 0
    while at < total:
        count = min(total - at, <int64_t>BLOCK)
        if fresh:
            _split(&block, values + at, weight, count, True)
        else:
            for i in range(count):
                block.levels[i] = levels[at + i]
            for k in range(depth):
                memcpy(block.digits[k], digits + k * pitch + at, count * sizeof(double))
            _split(&block, values + at, weight, count, False)
        for i in range(count):
            levels[at + i] = block.levels[i]
            bits |= <uint8_t>block.levels[i]
        for k in range(depth):
            for i in range(count):
                digits[k * pitch + at + i] = block.digits[k][i]
        at += count
    seen[0] = bits  # the OR of all levels, which reaches NOT_FINITE only if one of them does


def deposit(cnp.ndarray levels, cnp.ndarray digits, cnp.ndarray values, double weight, bint fresh):
    """Add `weight * values` to the sums, or start them if `fresh`. Return whether all are finite.

    `digits` has a row for each digit, the most significant first.
    """
    cdef uint8_t *at = <uint8_t *>cnp.PyArray_DATA(levels)
    cdef double *sums = <double *>cnp.PyArray_DATA(digits)
    cdef void *given = cnp.PyArray_DATA(values)
    cdef int64_t pitch = digits.strides[0] // 8, count = levels.shape[0]
    cdef bint single = cnp.PyArray_ITEMSIZE(values) == 4
    cdef uint8_t seen = 0
    if cnp.PyArray_SIZE(values) != count or digits.shape[1] != count:
        raise ValueError(f"{values.size} values came for {count} sums.")
    with nogil:
        if single:
            _deposit(at, sums, pitch, <float *>given, count, weight, fresh, &seen)
        else:
            _deposit(at, sums, pitch, <double *>given, count, weight, fresh, &seen)
    return seen < NOT_FINITE


cdef inline void _absorb(
    Block *block, const uint8_t *levels, const double *digits, int64_t pitch, int depth, int count
) noexcept nogil:
    cdef int64_t wide[BLOCK]  # a loop over one width needs fewer registers
    cdef int64_t by
    cdef double a, b
    cdef int i
    for i in range(count):
        wide[i] = levels[i]
    for i in range(count):
        by = block.levels[i] - wide[i]
        a = digits[i]
        b = digits[pitch + i]
        block.digits[0][i] += _lowered(by, a, 0, 0)
        block.digits[1][i] += _lowered(by, b, a, 0)
        if depth == 3:
            block.digits[2][i] += _lowered(by, digits[2 * pitch + i], b, a)


cdef inline void _start(Block *block, const uint8_t *levels, int depth, int count) noexcept nogil:
    cdef int i, k
    for i in range(count):
        block.levels[i] = levels[i]
    for k in range(depth):
        for i in range(count):
            block.digits[k][i] = 0


def align(const uint8_t[::1] levels, double[:, ::1] digits, const uint8_t[::1] highest):
    """Shift the digits to the `highest` levels of all ranks, so that a plain sum can add them."""
    cdef Block block
    cdef int64_t at = 0, total = levels.shape[0]
    cdef int k, count, depth = digits.shape[0]
    with nogil:
        while at < total:
            count = min(total - at, <int64_t>BLOCK)
            _start(&block, &highest[at], depth, count)
            _absorb(&block, &levels[at], &digits[0, at], total, depth, count)
            for k in range(depth):
                memcpy(&digits[k, at], block.digits[k], count * sizeof(double))
            at += count


cdef inline void _gather(
    Block *block, const uint8_t[:, :] levels, const double[:, :, :] digits, const double *lone,
    int64_t at, int depth, int count
) noexcept nogil:
    cdef uint8_t highest[BLOCK]
    cdef const uint8_t *row
    cdef int i, k
    memset(highest, 0, count)
    for k in range(levels.shape[0]):
        if lone[k] != 0:
            continue
        row = &levels[k, at]
        for i in range(count):
            highest[i] = max(row[i], highest[i])
    _start(block, highest, depth, count)
    for k in range(levels.shape[0]):
        if lone[k] == 0:
            _absorb(block, &levels[k, at], &digits[k, 0, at], digits.strides[1] // 8, depth, count)


cdef cloned _withdraw(
    const uint8_t[:, :] levels, const double[:, :, :] digits, const double *lone, double factor,
    floating[:, :] out
) noexcept nogil:
    cdef Block block
    cdef floating result[BLOCK]
    cdef int64_t at = 0, total = levels.shape[1]
    cdef int i, k, count, depth = 2 if floating is float else 3
    cdef bint all_lone = True
    cdef double low
    for k in range(levels.shape[0]):
        all_lone &= lone[k] != 0
    while at < total:
        count = min(total - at, <int64_t>BLOCK)
        if all_lone:
            _split(&block, &out[0, at], lone[0], count, True)
        else:
            _gather(&block, levels, digits, lone, at, depth, count)
        for k in range(all_lone, levels.shape[0]):  # from 1 if row 0 has started the block
            if lone[k] != 0:
                _split(&block, &out[k, at], lone[k], count, False)
        for i in range(count):
            low = block.digits[1][i]
            if floating is double:
                low += block.digits[2][i] / BASE
            # `_power(0)` would be 0, so the exponent is one higher and the factor is halved.
            result[i] = <floating>(
                (block.digits[0][i] + low / BASE) * (factor / 2) * _power(32 * block.levels[i] + 1)
            )
        for k in range(out.shape[0]):
            memcpy(&out[k, at], result, count * sizeof(floating))
        at += count


def withdraw(
    const uint8_t[:, :] levels, const double[:, :, :] digits, double factor, out, lone=None
):
    """Add up the ranks' sums, one a row, and write them times `factor` to every row of `out`.

    A rank with a single term may skip `deposit` and leave it in `out`. `lone[k]` is then that
    term's weight, and rank k's sum is `lone[k] * out[k]`. It is 0 for a rank that has digits.
    """
    cdef const double[::1] weights = np.zeros(levels.shape[0]) if lone is None else lone
    cdef float[:, :] single
    cdef double[:, :] wide
    if digits.shape[1] == 2:
        single = out
        with nogil:
            _withdraw(levels, digits, &weights[0], factor, single)
    else:
        wide = out
        with nogil:
            _withdraw(levels, digits, &weights[0], factor, wide)
