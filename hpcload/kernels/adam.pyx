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
    void hl_adam_line(Rule rule, Arrays on, int64_t at, int count, bint clips, bint pulls)

cnp.import_array()

cdef enum:
    LANES = 16  # a cache line
    AHEAD = 256  # elements


cdef inline void _lines(Rule rule, Arrays on, int64_t count, bint clips, bint pulls) noexcept nogil:
    cdef int64_t at = 0
    while at + LANES <= count:
        hl_prefetch_own(on.param + at + AHEAD)
        hl_prefetch_own(on.grad + at + AHEAD)
        hl_prefetch_own(on.mean + at + AHEAD)
        hl_prefetch_own(on.square + at + AHEAD)
        hl_adam_line(rule, on, at, LANES, clips, pulls)
        at += LANES
    hl_adam_line(rule, on, at, count % LANES, clips, pulls)


cdef cloned _step(Rule rule, Arrays on, int64_t count) noexcept nogil:
    cdef bint clips = rule.clip != 1, pulls = rule.pull != 0
    if clips and pulls:
        _lines(rule, on, count, True, True)
    elif clips:
        _lines(rule, on, count, True, False)
    elif pulls:
        _lines(rule, on, count, False, True)
    else:
        _lines(rule, on, count, False, False)


def adam(
    list tensors, double clip, double lr, double beta1, double beta2, double eps, double decay,
    bint decoupled
):
    """Step each (parameter, gradient, first moment, second moment, step count) in place.

    All are float32, and the first four are dense in the same order. The gradient is multiplied by
    `clip` first. `decoupled` decay is AdamW's.
    """
    cdef cnp.ndarray param, grad, mean, square, steps
    cdef float *taken
    cdef int64_t count
    cdef Arrays on
    cdef Rule rule
    rule.clip, rule.eps = clip, eps
    rule.shrink, rule.pull = (1 - lr * decay, 0.0) if decoupled else (1.0, decay)
    rule.gain1, rule.keep2, rule.gain2 = 1 - beta1, beta2, 1 - beta2
    for param, grad, mean, square, steps in tensors:
        taken, count = _floats(steps), cnp.PyArray_SIZE(param)
        if not count == _size(grad) == _size(mean) == _size(square):
            raise ValueError("A parameter, its gradient and its state differ in size.")
        taken[0] += 1
        rule.rate = lr / (1 - pow(beta1, taken[0]))
        rule.unbias = 1 / sqrt(1 - pow(beta2, taken[0]))
        on = Arrays(_floats(param), _floats(grad), _floats(mean), _floats(square))
        with nogil:
            _step(rule, on, count)


cdef inline int64_t _size(cnp.ndarray array) noexcept:
    return cnp.PyArray_SIZE(array)


cdef inline float *_floats(cnp.ndarray array) noexcept:
    return <float *>cnp.PyArray_DATA(array)
