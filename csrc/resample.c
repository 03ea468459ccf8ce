/* The filter is Pillow's bilinear one: a triangle that widens with the reduction, which
 * antialiases. Rows are blended first, since that runs along memory and leaves fewer to resize. */
#include "resample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "clones.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { LONG_ROW = 256 }; /* bytes */

typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

/* Each pixel of an axis is made of `count` of the source's, from number `first` on. */
typedef struct {
    int32_t *first, *count;
    float *weights;      /* `stride` for each pixel, filled up with zeros */
    int64_t stride, most; /* the largest count that there could be, and that there is */
} filter;

uint8_t *hl_reserve(hl_scratch *scratch, size_t nbytes) {
    if (nbytes >= scratch->nbytes) {
        free(scratch->data);
        scratch->data = malloc(nbytes + 1);
        scratch->nbytes = scratch->data ? nbytes + 1 : 0;
    }
    return scratch->data;
}

static double scale_of(const hl_axis *axis) { return (double)axis->extent / axis->size; }

static int64_t stride_of(const hl_axis *axis) { return 2 * ceil(MAX(scale_of(axis), 1)) + 1; }

/* The pixels of the window that lie under the triangle of the resized pixel `j`. */
static void support(const hl_axis *axis, int64_t j, int64_t *low, int64_t *high) {
    double scale = scale_of(axis), centre = (j + 0.5) * scale, radius = MAX(scale, 1);
    *low = MAX((int64_t)(centre - radius + 0.5), 0);
    *high = MIN((int64_t)(centre + radius + 0.5), axis->extent);
}

void hl_needed(const hl_axis *axis, int64_t *low, int64_t *high) {
    int64_t a = 0, b = 0, unused;
    if (axis->first < axis->last) {
        a = axis->start + axis->step * axis->first;
        b = axis->start + axis->step * (axis->last - 1);
    }
    support(axis, MIN(a, b), low, &unused);
    support(axis, MAX(a, b), &unused, high);
    *low += axis->origin;
    *high += axis->origin;
}

static void triangles(const hl_axis *axis, int64_t offset, filter *f) {
    double scale = scale_of(axis), slope = 1 / MAX(scale, 1);
    for (int64_t i = 0; i < axis->last - axis->first; i++) {
        int64_t j = axis->start + axis->step * (axis->first + i), low, high;
        support(axis, j, &low, &high);
        float *weights = f->weights + i * f->stride, sum = 0;
        for (int64_t k = 0; k < f->stride; k++) {
            double weight = 1 - fabs((low + k + 0.5 - (j + 0.5) * scale) * slope);
            sum += weights[k] = low + k < high ? MAX(weight, 0) : 0;
        }
        for (int64_t k = 0; k < high - low; k++) weights[k] /= sum;
        f->first[i] = axis->origin + low - offset;
        f->count[i] = high - low;
        f->most = MAX(f->most, high - low);
    }
}

/* Adding up the steps, as Pillow does, gives its choice between two equally near pixels. */
static void neighbours(const hl_axis *axis, int64_t offset, filter *f) {
    int64_t count = axis->last - axis->first, from = axis->start + axis->step * axis->first;
    double scale = scale_of(axis), place = scale / 2;
    for (int64_t j = 0; j < (axis->step > 0 ? from + count : from + 1); j++, place += scale) {
        int64_t i = (j - from) * axis->step;
        if (0 <= i && i < count)
            f->first[i] = axis->origin + MIN((int64_t)place, axis->extent - 1) - offset;
    }
}

HL_CLONES static void blend_rows(const uint8_t *restrict row, size_t pitch, const float *weights,
                                 int64_t count, int64_t n, float *restrict out) {
    int64_t k = 2 - count % 2;
    float a = weights[0], b = weights[1];
    if (k == 1)
        for (int64_t i = 0; i < n; i++) out[i] = a * row[i];
    else
        for (int64_t i = 0; i < n; i++) out[i] = a * row[i] + b * row[i + pitch];
    for (; k < count; k += 2) {
        const uint8_t *restrict next = row + k * pitch;
        a = weights[k];
        b = weights[k + 1];
        for (int64_t i = 0; i < n; i++) out[i] += a * next[i] + b * next[i + pitch];
    }
}

/* Four channels at a time. What spills over a pixel's end is overwritten by the next pixel. */
INLINE void blend_pixels(const float *row, const filter *f, int64_t taps, int64_t depth, int64_t n,
                         float *out) {
    const int32_t *first = f->first;
    const float *weights = f->weights;
    for (int64_t i = 0, stride = f->stride; i < n; i++, weights += stride)
        for (int64_t c = 0; c < depth; c += 4) {
            const float *in = row + first[i] * depth + c;
            four sum = weights[0] * *(const four *)in;
            for (int64_t k = 1; k < taps; k++) sum += weights[k] * *(const four *)(in + k * depth);
            *(four *)(out + i * depth + c) = sum;
        }
}

HL_CLONES static void blend_columns(const float *row, const filter *f, int64_t depth, int64_t n,
                                    float *restrict sums, uint8_t *restrict out) {
    switch (depth == 3 ? f->most : 0) { /* constants unroll the loops */
    case 2: blend_pixels(row, f, 2, 3, n, sums); break;
    case 3: blend_pixels(row, f, 3, 3, n, sums); break;
    case 4: blend_pixels(row, f, 4, 3, n, sums); break;
    case 5: blend_pixels(row, f, 5, 3, n, sums); break;
    default: blend_pixels(row, f, f->most, depth, n, sums);
    }
    for (int64_t i = 0; i < n * depth; i++) out[i] = (int32_t)(sums[i] + 0.5f);
}

typedef uint8_t bytes16 __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint16_t shorts16 __attribute__((vector_size(32), aligned(1), may_alias));

#ifdef __clang__
#define SHUFFLE(type, in, order, out) \
    for (int k = 0; k < 16; k++) (*(type *)(out))[k] = (*(const type *)(in))[(order)[k]]
#else
#define SHUFFLE(type, in, order, out) *(type *)(out) = __builtin_shuffle(*(const type *)(in), order)
#endif

#ifdef __x86_64__
#define HAS_WIDE_SHUFFLE __builtin_cpu_supports("avx512bw")
#else
#define HAS_WIDE_SHUFFLE false
#endif

/* The shuffles that reverse the whole pixels at the end of a vector, and move them to its start. */
typedef struct {
    bytes16 bytes;
    shorts16 shorts;      /* twice as wide, for pixels of an even size */
    int64_t narrow, wide; /* how many bytes those pixels have, or 0 if there is no shuffle */
} reversal;

INLINE void set_reversal(reversal *how, int64_t depth) {
    for (int64_t at = 0; at + depth <= 16; at += depth) {
        for (int64_t c = 0; c < depth; c++) how->bytes[at + c] = 16 - at - depth + c;
        how->narrow = at + depth;
    }
    if (depth % 2 || !HAS_WIDE_SHUFFLE) return;
    for (int64_t at = 0, size = depth / 2; at + size <= 16; at += size) {
        for (int64_t c = 0; c < size; c++) how->shorts[at + c] = 16 - at - size + c;
        how->wide = 2 * (at + size);
    }
}

/* Copy `n` pixels of `depth` bytes, backwards from the one at `last`. */
INLINE void mirror(const uint8_t *restrict last, int64_t depth, int64_t n,
                   const reversal *restrict how, uint8_t *restrict out) {
    const uint8_t *end = last + depth;
    int64_t size = n * depth, at = 0;
    /* What a store spills past its whole pixels is overwritten by the next. */
    if (how->wide)
#pragma GCC unroll 4
        for (; at + 32 <= size; at += how->wide)
            SHUFFLE(shorts16, end - at - 32, how->shorts, out + at);
    if (!how->narrow) {
        for (; at < size; at += depth) memcpy(out + at, last - at, depth);
        return;
    }
#pragma GCC unroll 4
    for (; at + 16 <= size; at += how->narrow)
        SHUFFLE(bytes16, end - at - 16, how->bytes, out + at);
    if (at < size && size >= 16) { /* once more, as near to the end as whole pixels allow */
        at = size - how->narrow - (how->narrow < 16 ? depth : 0);
        SHUFFLE(bytes16, end - at - 16, how->bytes, out + at);
        at += how->narrow;
    }
    for (int64_t k = 0; k < size - at; k++) out[at + k] = end[how->bytes[k] - at - 16];
}

HL_CLONES static void mirror_row(const uint8_t *last, int64_t depth, int64_t n, uint8_t *out) {
    reversal how = {0};
    set_reversal(&how, depth);
    mirror(last, depth, n, &how, out);
}

HL_CLONES static void split_channels(const uint8_t *restrict line, int64_t depth, int64_t n,
                                     size_t plane, uint8_t *restrict out) {
    if (depth == 3) {
        uint8_t *restrict green = out + plane, *restrict blue = green + plane;
        for (int64_t i = 0; i < n; i++) {
            out[i] = line[3 * i];
            green[i] = line[3 * i + 1];
            blue[i] = line[3 * i + 2];
        }
    } else {
        for (int64_t c = 0; c < depth; c++)
            for (int64_t i = 0; i < n; i++) out[c * plane + i] = line[i * depth + c];
    }
}

/* Take the arrays of a filter from the scratch memory at `*room`, and advance that. */
static filter carve(float **room, int64_t count, int64_t stride) {
    int32_t *numbers = (int32_t *)*room;
    *room += count * (2 + stride);
    return (filter){numbers, numbers + count, *room - count * stride, stride, 1};
}

/* Write zeros to the result's padding. Short rows are cleared whole, which takes fewer calls. */
static void clear_padding(int64_t planes, int64_t depth, const hl_axis *y, const hl_axis *x,
                          uint8_t *out) {
    int64_t rows = y->last - y->first, columns = x->last - x->first, pitch = x->length * depth;
    uint8_t *cleared = out, *end = out + planes * y->length * pitch;
    if (rows > 0 && columns > 0 && pitch >= LONG_ROW) {
        for (int64_t p = 0; p < planes; p++)
            for (int64_t i = y->first; i < y->last; i++) {
                uint8_t *pixels = out + (p * y->length + i) * pitch + x->first * depth;
                if (pixels > cleared) memset(cleared, 0, pixels - cleared);
                cleared = pixels + columns * depth;
            }
    }
    memset(cleared, 0, end - cleared);
}

/* The case of no resizing and no splitting: crop, pad and mirror. */
HL_CLONES static void copy_window(const hl_image *source, const hl_axis *y, const hl_axis *x,
                                  uint8_t *out) {
    int64_t depth = source->depth, rows = y->last - y->first, columns = x->last - x->first;
    int64_t in_pitch = source->width * depth, out_pitch = x->length * depth;
    int64_t top = y->origin + y->start + y->step * y->first - source->top;
    int64_t left = x->origin + x->start + x->step * x->first - source->left;
    int64_t in_step = y->step * in_pitch;
    bool mirrored = x->step < 0;
    reversal how = {0};
    if (mirrored) set_reversal(&how, depth);
    for (int64_t p = 0; p < source->planes; p++) {
        const uint8_t *in = source->data + (p * source->height + top) * in_pitch + left * depth;
        uint8_t *target = out + (p * y->length + y->first) * out_pitch + x->first * depth;
        for (int64_t i = 0; i < rows; i++) {
            if (mirrored)
                mirror(in + i * in_step, depth, columns, &how, target + i * out_pitch);
            else
                memcpy(target + i * out_pitch, in + i * in_step, columns * depth);
        }
    }
}

bool hl_resample(const hl_image *source, const hl_axis *y, const hl_axis *x, bool nearest,
                 bool split, hl_scratch *scratch, uint8_t *out) {
    int64_t depth = source->depth, rows = y->last - y->first, columns = x->last - x->first;
    size_t pitch = source->width * depth, plane = y->length * x->length;
    if (rows < y->length || columns < x->length) clear_padding(source->planes, depth, y, x, out);
    if (rows <= 0 || columns <= 0 || !depth) return true;

    bool resized = y->extent != y->size || x->extent != x->size;
    if (!resized && !split) {
        copy_window(source, y, x, out);
        return true;
    }

    int64_t left, right;
    hl_needed(x, &left, &right);
    size_t n_blended = (right - left + stride_of(x)) * depth + 4, n_sums = columns * depth + 4;
    size_t n = rows * (2 + stride_of(y)) + columns * (2 + stride_of(x)) + n_blended + n_sums;
    float *room = (float *)hl_reserve(scratch, n * sizeof(float) + columns * depth);
    if (!room) return false;
    filter down = carve(&room, rows, stride_of(y));
    filter across = carve(&room, columns, stride_of(x));
    float *blended = room;
    float *sums = blended + n_blended;
    uint8_t *line = (uint8_t *)(sums + n_sums);
    memset(blended, 0, n_blended * sizeof(float)); /* its end is read, with weights of zero */
    if (!resized) {
        left = x->origin + x->start + x->step * x->first;
    } else if (nearest) {
        neighbours(y, source->top, &down);
        neighbours(x, left, &across);
    } else {
        triangles(y, source->top, &down);
        triangles(x, left, &across);
    }

    for (int64_t p = 0; p < source->planes; p++) {
        const uint8_t *in = source->data + p * source->height * pitch;
        in += (left - source->left) * depth;
        for (int64_t i = 0; i < rows; i++) {
            size_t at = p * plane + (y->first + i) * x->length + x->first;
            uint8_t *target = split ? line : out + at * depth;
            int64_t same = y->origin + y->start + y->step * (y->first + i) - source->top;
            const uint8_t *row = in + (resized ? down.first[i] : same) * pitch;
            if (resized && nearest) {
                for (int64_t k = 0; k < columns; k++)
                    memcpy(target + k * depth, row + across.first[k] * depth, depth);
            } else if (resized) {
                const float *weights = down.weights + i * down.stride;
                blend_rows(row, pitch, weights, down.count[i], (right - left) * depth, blended);
                blend_columns(blended, &across, depth, columns, sums, target);
            } else if (x->step < 0) {
                mirror_row(row, depth, columns, target);
            } else {
                memcpy(target, row, columns * depth);
            }
            if (split) split_channels(line, depth, columns, plane, out + at);
        }
    }
    return true;
}
