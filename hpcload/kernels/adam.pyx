"""Clip a float32 gradient and take Adam's step on it, in one pass over memory."""

cimport numpy as cnp
from libc.float cimport FLT_MIN
from libc.math cimport fabsf, pow, sqrt, sqrtf
from libc.stdint cimport int64_t

from hpcload.kernels.native cimport cloned, hl_prefetch_own

cnp.import_array()

cdef enum:
    LANES = 16  # a cache line
    AHEAD = 256  # elements

ctypedef struct Rule:
    float clip
    float shrink, pull  # weight decay: of the parameter itself, or through its gradient
    float gain1, keep2, gain2
    float rate, unbias, eps

ctypedef struct Arrays:
    float *param
    float *grad
    float *mean
    float *square


cdef inline void _lanes(Rule rule, Arrays on, int64_t at, int count) noexcept nogil:
    cdef float p[LANES]
    cdef float g[LANES]
    cdef float m[LANES]
    cdef float v[LANES]
    cdef int i
    for i in range(count):
        p[i], g[i] = on.param[at + i], on.grad[at + i] * rule.clip
        m[i], v[i] = on.mean[at + i], on.square[at + i]
    if rule.clip != 1:
        for i in range(count):
            on.grad[at + i] = g[i]
    if rule.pull != 0:
        for i in range(count):
            g[i] += rule.pull * p[i]
    for i in range(count):
        m[i] += rule.gain1 * (g[i] - m[i])
        # A dead unit's mean would stay subnormal for good, where arithmetic is many times slower.
        m[i] = 0 if fabsf(m[i]) < FLT_MIN else m[i]
        v[i] = rule.keep2 * v[i] + rule.gain2 * g[i] * g[i]
        p[i] = rule.shrink * p[i] - rule.rate * (m[i] / (sqrtf(v[i]) * rule.unbias + rule.eps))
    for i in range(count):
        on.param[at + i] = p[i]
    for i in range(count):
        on.mean[at + i] = m[i]
    for i in range(count):
        on.square[at + i] = v[i]


cdef cloned _step(Rule rule, Arrays on, int64_t count) noexcept nogil:
    cdef int64_t at = 0
    while at + LANES <= count:
        hl_prefetch_own(on.param + at + AHEAD)
        hl_prefetch_own(on.grad + at + AHEAD)
        hl_prefetch_own(on.mean + at + AHEAD)
        hl_prefetch_own(on.square + at + AHEAD)
        _lanes(rule, on, at, LANES)
        at += LANES
    _lanes(rule, on, at, count % LANES)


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
