# The geometry of the built-in image steps. A step changes the two `hl_axis` of an image, which say
# where each pixel of the result comes from. Only `hl_resample` moves pixels.

from libc.math cimport exp, rint, sqrt
from libc.stdint cimport int64_t
from numpy.random cimport bitgen_t


cdef extern from "resample.h" nogil:
    ctypedef struct hl_axis:
        int64_t origin, extent, size, start, step, length, first, last


cdef enum:
    CROP, FLIP, RESIZED_CROP, CENTER_CROP

# A row of the table that `Step.numbers` makes. Ratios are logarithms.
ctypedef struct Step:
    double kind, height, width, padding, probability, resize
    double least_scale, most_scale, least_ratio, most_ratio


cdef inline hl_axis resized(int64_t origin, int64_t extent, int64_t size) noexcept nogil:
    # The `extent` pixels from `origin` on, resized to `size`.
    return hl_axis(origin, extent, size, 0, 1, size, 0, size)


cdef inline hl_axis untouched(int64_t length) noexcept nogil:
    return resized(0, length, length)


cdef inline void cut(hl_axis *axis, int64_t offset, int64_t length) noexcept nogil:
    # Keep `length` pixels from `offset` on. Those outside the image become padding.
    axis.start += axis.step * offset
    axis.length = length
    axis.first = max(axis.first - offset, 0)
    axis.last = min(axis.last - offset, length)


cdef inline bint crop_fits(const hl_axis *axis, int64_t length, int64_t padding) noexcept nogil:
    return length <= axis.length + 2 * padding


cdef inline void crop(
    hl_axis *axis, int64_t length, int64_t padding, double uniform
) noexcept nogil:
    # `uniform`, from [0, 1), picks one of the windows of the padded axis.
    cdef int64_t windows = axis.length + 2 * padding - length + 1
    cut(axis, <int64_t>(uniform * windows) - padding, length)


cdef inline void flip(hl_axis *axis) noexcept nogil:
    cdef int64_t first = axis.first
    axis.start += axis.step * (axis.length - 1)
    axis.step = -axis.step
    axis.first = axis.length - axis.last
    axis.last = axis.length - first


cdef inline double draw(bitgen_t *bits) noexcept nogil:
    return bits.next_double(bits.state)


cdef inline int64_t up_to(bitgen_t *bits, int64_t most) noexcept nogil:
    return <int64_t>(draw(bits) * (most + 1))


cdef inline bint resizes(const Step *step) noexcept nogil:
    return step.kind == RESIZED_CROP or step.resize > 0


cdef inline void resized_crop(
    const Step *step, bitgen_t *bits, hl_axis *y, hl_axis *x
) noexcept nogil:
    # As torchvision's RandomResizedCrop: ten tries, then the largest central window whose aspect
    # ratio is allowed.
    cdef int64_t rows = y.length, columns = x.length, height, width, top, left
    cdef double area, ratio
    for _ in range(10):
        area = step.least_scale + draw(bits) * (step.most_scale - step.least_scale)
        area *= rows * columns
        ratio = exp(step.least_ratio + draw(bits) * (step.most_ratio - step.least_ratio))
        width = <int64_t>rint(sqrt(area * ratio))
        height = <int64_t>rint(sqrt(area / ratio))
        if 0 < width <= columns and 0 < height <= rows:
            top = up_to(bits, rows - height)
            left = up_to(bits, columns - width)
            break
    else:
        height = <int64_t>max(min(rint(columns / exp(step.least_ratio)), <double>rows), 1.0)
        width = <int64_t>max(min(rint(rows * exp(step.most_ratio)), <double>columns), 1.0)
        top = (rows - height) // 2
        left = (columns - width) // 2
    y[0] = resized(top, height, <int64_t>step.height)
    x[0] = resized(left, width, <int64_t>step.width)


cdef inline void center(hl_axis *axis, int64_t length) noexcept nogil:
    # torchvision rounds a half to even when it cuts, and down when it pads.
    cdef int64_t spare = axis.length - length
    if spare >= 0:
        cut(axis, <int64_t>rint(spare / 2.0), length)
    else:
        cut(axis, -(-spare // 2), length)


cdef inline bint take_step(const Step *step, bitgen_t *bits, hl_axis *y, hl_axis *x) noexcept nogil:
    # Returns false if the image is too small. A step that resizes needs untouched axes.
    cdef int64_t height = <int64_t>step.height, width = <int64_t>step.width
    cdef int64_t padding = <int64_t>step.padding, shorter = min(y.length, x.length)
    if resizes(step) and shorter == 0:
        return False
    if step.kind == CROP:
        if not crop_fits(y, height, padding) or not crop_fits(x, width, padding):
            return False
        crop(y, height, padding, draw(bits))
        crop(x, width, padding, draw(bits))
    elif step.kind == RESIZED_CROP:
        resized_crop(step, bits, y, x)
    elif step.kind == CENTER_CROP:
        if step.resize:
            y[0] = resized(0, y.length, <int64_t>step.resize * y.length // shorter)
            x[0] = resized(0, x.length, <int64_t>step.resize * x.length // shorter)
        center(y, height)
        center(x, width)
    elif draw(bits) < step.probability:
        flip(x)
    return True
