"""Clip a float32 gradient and take Adam's step on it, in one pass over memory."""

cimport numpy as cnp
from libc.math cimport pow, sqrt
from libc.stdint cimport int64_t

from hpcload.kernels.native cimport cloned, hl_prefetch_own

cdef extern from "adam.h" nogil:
    ctypedef struct Rule "hl_adam_rule":
        float clip, shrink, pull, gain1, keep2, gain2, rate, unbias, eps
    ctypedef struct Arrays "hl_adam_arrays":
        float *param
        float *grad
        float *mean
        float *square
    void hl_adam_line(Rule rule, Arrays arrays, int64_t at, int count, bint clips, bint pulls)

cnp.import_array()

cdef enum:
    LANES = 16  # a cache line
    AHEAD = 256  # elements


cdef inline void _lines(
    Rule rule, Arrays arrays, int64_t count, bint clips, bint pulls
) noexcept nogil:
    cdef int64_t at = 0
    while at + LANES <= count:
        hl_prefetch_own(arrays.param + at + AHEAD)
        hl_prefetch_own(arrays.grad + at + AHEAD)
        hl_prefetch_own(arrays.mean + at + AHEAD)
        hl_prefetch_own(arrays.square + at + AHEAD)
        hl_adam_line(rule, arrays, at, LANES, clips, pulls)
        at += LANES
    hl_adam_line(rule, arrays, at, count % LANES, clips, pulls)


cdef cloned _step(Rule rule, Arrays arrays, int64_t count) noexcept nogil:
    cdef bint clips = rule.clip != 1, pulls = rule.pull != 0
    if clips and pulls:
        _lines(rule, arrays, count, True, True)
    elif clips:
        _lines(rule, arrays, count, True, False)
    elif pulls:
        _lines(rule, arrays, count, False, True)
    else:
        _lines(rule, arrays, count, False, False)


def adam(
    list tensors, double clip, double lr, double beta1, double beta2, double eps, double decay,
    bint decoupled
):
    """Step each (parameter, gradient, first moment, second moment, step count) in place.

    All are float32, and the first four are dense in the same order. The gradient is multiplied by
    `clip` first. `decoupled` decay is AdamW's.
    """
    cdef cnp.ndarray param, grad, mean, square, steps
    cdef float *step_count
    cdef int64_t count
    cdef Arrays arrays
    cdef Rule rule
    rule.clip = clip
    rule.eps = eps
    if decoupled:
        rule.shrink = 1 - lr * decay
        rule.pull = 0
    else:
        rule.shrink = 1
        rule.pull = decay
    rule.gain1 = 1 - beta1
    rule.keep2 = beta2
    rule.gain2 = 1 - beta2
    for param, grad, mean, square, steps in tensors:
        step_count = _floats(steps)
        count = cnp.PyArray_SIZE(param)
        if not count == _size(grad) == _size(mean) == _size(square):
            raise ValueError("A parameter, its gradient and its state differ in size.")
        step_count[0] += 1
        rule.rate = lr / (1 - pow(beta1, step_count[0]))
        rule.unbias = 1 / sqrt(1 - pow(beta2, step_count[0]))
        arrays = Arrays(_floats(param), _floats(grad), _floats(mean), _floats(square))
        with nogil:
            _step(rule, arrays, count)


cdef inline int64_t _size(cnp.ndarray array) noexcept:
    return cnp.PyArray_SIZE(array)


cdef inline float *_floats(cnp.ndarray array) noexcept:
    return <float *>cnp.PyArray_DATA(array)
