/* Adam's step on float32 arrays that do not overlap. */
#ifndef HL_ADAM_H
#define HL_ADAM_H

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "clones.h"

typedef struct {
    float clip;   /* the factor on the gradient */
    float shrink; /* decoupled weight decay: the factor on the parameter */
    float pull;   /* L2 weight decay: how much of the parameter is added to its gradient */
    float gain1;  /* 1 - beta1 */
    float keep2;  /* beta2 */
    float gain2;  /* 1 - beta2 */
    float rate;   /* the learning rate, with the first moment's bias correction */
    float unbias; /* the bias correction of the second moment's root */
    float eps;
} hl_adam_rule;

typedef struct {
    float *param, *grad, *mean, *square;
} hl_adam_arrays;

/* Pass `clips` and `pulls` as constants. */
static CYTHON_INLINE void hl_adam_line(hl_adam_rule rule, hl_adam_arrays on, int64_t at, int count,
                                       bool clips, bool pulls) {
    /* Unrolled first, so short a loop would stay partly scalar: 4 to 7 times as slow. */
#pragma GCC ivdep
#pragma GCC unroll 1
    for (int64_t i = at; i < at + count; i++) {
        float p = on.param[i], g = on.grad[i], m = on.mean[i];
        if (clips) on.grad[i] = g *= rule.clip;
        if (pulls) g += rule.pull * p;
        m += rule.gain1 * (g - m);
        /* A dead unit's mean would stay subnormal for good, where arithmetic is far slower. */
        on.mean[i] = m = fabsf(m) < FLT_MIN ? 0 : m;
        float v = on.square[i] = rule.keep2 * on.square[i] + rule.gain2 * g * g;
        on.param[i] = rule.shrink * p - rule.rate * (m / (sqrtf(v) * rule.unbias + rule.eps));
    }
}

#endif
