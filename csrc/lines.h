/* Sums over any number of buffers, a few cache lines of floats or doubles at a time.
 *
 * The sums stay in registers from the first load to the last store, so a core has many loads in
 * flight. The vectors are written out, since GCC turns such short loops into scalar code.
 * Pass `wide`, which says that the numbers are doubles, as a constant. `at` is in bytes. */
#ifndef HL_LINES_H
#define HL_LINES_H

#include <stdbool.h>

#include "clones.h"
#include "streaming.h"

typedef double hl_doubles __attribute__((vector_size(32)));
typedef float hl_floats __attribute__((vector_size(32)));
typedef float hl_half_line __attribute__((vector_size(32), aligned(1), may_alias));

/* Macros, since how a function passes a vector depends on the instruction set. */
#define HL_APPLY(wide, a, op, b) \
    ((wide) ? (hl_floats)((hl_doubles)(a) op (hl_doubles)(b)) : (hl_floats)(a) op (hl_floats)(b))
#define HL_WIDEN(x) ((hl_doubles){(x)[0], (x)[1], (x)[2], (x)[3]})
#define HL_NARROW(a, b) ((hl_floats){a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]})

#define HL_RUN 4 /* the most lines that the registers hold */

/* Add so many `lines` of the sources in turn, multiply or `divide` by a number, and write to each
 * target. Pass `lines` as a constant. */
static CYTHON_INLINE void hl_sum_lines(bool wide, int lines, char **sources, int nsources,
                                       char **targets, int ntargets, int64_t at, bool divide,
                                       double by, size_t lead) {
    float x = by;
    hl_floats number = wide ? (hl_floats)(hl_doubles){by, by, by, by}
                            : (hl_floats){x, x, x, x, x, x, x, x};
    hl_floats sums[2 * HL_RUN];
    hl_half_line *run = (hl_half_line *)(sources[0] + at);
#pragma GCC unroll 8
    for (int i = 0; i < 2 * lines; i++) sums[i] = run[i];
    for (int k = 1; k < nsources; k++) {
        run = (hl_half_line *)(sources[k] + at);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * lines; i++) sums[i] = HL_APPLY(wide, sums[i], +, run[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * lines; i++)
        sums[i] = divide ? HL_APPLY(wide, sums[i], /, number) : HL_APPLY(wide, sums[i], *, number);
    for (int k = 0; k < ntargets; k++) {
        run = (hl_half_line *)(targets[k] + at);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * lines; i++) {
            if (i % 2 == 0) hl_prefetch_own((char *)(run + i) + lead);
            run[i] = sums[i];
        }
    }
}

typedef struct {
    char **rows, **targets;
    const double *shares; /* the weight of each row, and none is 0 */
    int nrows, ntargets;
    double factor;
} hl_blend;

/* Sum the rows times their shares as doubles, and add the sums' squares to `squares`. Then round
 * them, and write them times the factor to each target. For floats the factor is a normal float. */
static CYTHON_INLINE void hl_blend_line(bool wide, hl_blend how, double *squares, int64_t at,
                                        size_t lead) {
    hl_doubles sums[4] = {{0}};
    int count = wide ? 2 : 4;
    bool claim = 2 * how.ntargets > how.nrows; /* the targets are the rows, as a rule */
    for (int k = 0; k < how.nrows; k++) {
        const char *line = how.rows[k] + at;
        claim ? hl_prefetch_own(line + lead) : __builtin_prefetch(line + lead);
        for (int i = 0; i < count; i++)
            sums[i] += how.shares[k] * (wide ? (hl_doubles)((const hl_half_line *)line)[i]
                                             : HL_WIDEN((const float *)line + 4 * i));
    }
    hl_half_line *totals = (hl_half_line *)squares;
    for (int i = 0; i < count; i++) totals[i] = HL_APPLY(true, totals[i], +, sums[i] * sums[i]);
    if (!how.ntargets) return;
    hl_floats low = wide ? (hl_floats)(sums[0] * how.factor)
                         : HL_NARROW(sums[0], sums[1]) * (float)how.factor;
    hl_floats high = wide ? (hl_floats)(sums[1] * how.factor)
                          : HL_NARROW(sums[2], sums[3]) * (float)how.factor;
    for (int k = 0; k < how.ntargets; k++) {
        hl_half_line *line = (hl_half_line *)(how.targets[k] + at);
        line[0] = low;
        line[1] = high;
    }
}

#endif
