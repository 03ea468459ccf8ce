/* Resize, crop, pad and mirror an image in one pass. */
#ifndef HL_RESAMPLE_H
#define HL_RESAMPLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What happens along one axis. The source's pixels [origin, origin + extent) are resized to `size`.
 * Pixel i of the `length` in the result is number start + step * i of those if it lies in
 * [first, last), and otherwise padding. */
typedef struct {
    int64_t origin, extent, size, start, step, length, first, last;
} hl_axis;

/* Planes of rows of pixels of `depth` bytes. `data` may hold only a region, from (top, left). */
typedef struct {
    uint8_t *data;
    int64_t planes, height, width, depth, top, left;
} hl_image;

/* Memory that is used again from one image to the next. It begins as zeros. */
typedef struct {
    uint8_t *data;
    size_t nbytes;
} hl_scratch;

/* Make room for `nbytes`, forgetting what was there. Returns NULL if there is none. */
uint8_t *hl_reserve(hl_scratch *scratch, size_t nbytes);

/* Give a range of the source's pixels that holds all that the result needs. It is never empty. */
void hl_needed(const hl_axis *axis, int64_t *low, int64_t *high);

/* Write the result to `out`; with `split`, each byte of a pixel to a plane of its own. Unless by
 * `nearest` neighbour, resizing takes each byte for a channel. Returns false without memory.
 * `scratch` may be NULL if nothing is resized or split. */
bool hl_resample(const hl_image *source, const hl_axis *y, const hl_axis *x, bool nearest,
                 bool split, hl_scratch *scratch, uint8_t *out);

#endif
