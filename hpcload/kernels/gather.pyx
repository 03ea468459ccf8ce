"""Copy chosen rows, normalising them in the same pass if asked."""

cimport numpy as cnp
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
)
from libc.string cimport memcpy

from hpcload.kernels.native cimport cloned, hl_copy_line, prefetch

cnp.import_array()

ctypedef fused pixel:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double

cdef enum:
    LINE = 64
    AHEAD = 5  # rows: shuffled rows defeat the processor's own prefetcher
    WIDE = 4096  # bytes of a row from which the processor's own does well
    RUN = 64  # items that are normalised between two prefetches


cdef inline const char *_later(const Gather *task, int64_t i) noexcept nogil:
    # The row to prefetch while row i is copied, a cache line for each line copied. Prefetching it
    # all at once would fill the processor's queue of loads and stall the copy.
    return task.source + task.rows[min(i + AHEAD, task.count - 1)] * task.width


cdef inline void _copy_items(const Gather *task, size_t width) noexcept nogil:
    cdef int64_t i
    for i in range(task.count):
        memcpy(task.out + i * width, task.source + task.rows[i] * width, width)


cdef cloned _copy(Gather task) noexcept nogil:
    cdef int64_t i, at
    cdef const char *row
    cdef const char *later
    cdef char *out
    # A constant width turns memcpy into one move.
    if task.width == 1:
        _copy_items(&task, 1)
    elif task.width == 4:
        _copy_items(&task, 4)
    elif task.width == 8:
        _copy_items(&task, 8)
    elif task.width < LINE or task.width > WIDE:
        _copy_items(&task, task.width)
    else:
        for i in range(task.count):
            later = _later(&task, i)
            row = task.source + task.rows[i] * task.width
            out = task.out + i * task.width
            at = 0
            while at + LINE < task.width:
                prefetch(later + at)
                hl_copy_line(out + at, row + at)
                at += LINE
            prefetch(later + at)
            prefetch(later + task.width - 1)
            hl_copy_line(out + task.width - LINE, row + task.width - LINE)


cdef inline void _scale(
    const Gather *task, const pixel *row, float *out, int64_t phase, int64_t count
) noexcept nogil:
    cdef const double *table = task.table + phase
    cdef const float *narrow = task.narrow + phase
    cdef float mean = narrow[0], scale = narrow[task.period]
    cdef int64_t j
    # float32 would round wide values before the mean is taken off.
    if sizeof(pixel) > 2 and task.period == 1:
        for j in range(count):
            out[j] = (row[j] - table[0]) * table[1]
    elif sizeof(pixel) > 2:
        for j in range(count):
            out[j] = (row[j] - table[j]) * table[task.period + j]
    elif task.period == 1:
        for j in range(count):
            out[j] = (<float>row[j] - mean) * scale
    else:
        for j in range(count):
            out[j] = (<float>row[j] - narrow[j]) * narrow[task.period + j]


cdef cloned _normalize(Gather task, const pixel *row) noexcept nogil:
    cdef int64_t i, at, phase, count, items = task.width // sizeof(pixel)
    cdef float *out = <float *>task.out
    cdef const char *later
    cdef int line
    for i in range(task.count):
        row = <const pixel *>(task.source + task.rows[i] * task.width)
        later = _later(&task, i)
        at = 0
        phase = 0  # the place in the table of means, which repeats along the row
        while at < items:
            count = items - at
            if task.period != 1:
                count = min(count, task.period - phase)
            if task.width <= WIDE:
                for line in range(<int>sizeof(pixel)):
                    prefetch(later + at * sizeof(pixel) + line * LINE)
            if count >= RUN and task.width <= WIDE:
                count = RUN
                _scale(&task, row + at, out + at, phase, RUN)
            else:
                _scale(&task, row + at, out + at, phase, count)
            at += count
            phase += count
            if phase >= task.period:
                phase = 0
        prefetch(later + task.width - 1)
        out += items


cdef void run(Gather task) noexcept nogil:
    cdef char kind = task.kind
    cdef int itemsize = task.itemsize
    if task.table == NULL:
        _copy(task)
    elif kind == b"f" and itemsize == 4:
        _normalize(task, <const float *>NULL)
    elif kind == b"f":
        _normalize(task, <const double *>NULL)
    elif kind == b"i" and itemsize == 1:
        _normalize(task, <const int8_t *>NULL)
    elif kind == b"i" and itemsize == 2:
        _normalize(task, <const int16_t *>NULL)
    elif kind == b"i" and itemsize == 4:
        _normalize(task, <const int32_t *>NULL)
    elif kind == b"i":
        _normalize(task, <const int64_t *>NULL)
    elif itemsize == 1:
        _normalize(task, <const uint8_t *>NULL)
    elif itemsize == 2:
        _normalize(task, <const uint16_t *>NULL)
    elif itemsize == 4:
        _normalize(task, <const uint32_t *>NULL)
    else:
        _normalize(task, <const uint64_t *>NULL)


cdef Gather describe(cnp.ndarray source, cnp.ndarray rows, cnp.ndarray out, tuple tables):
    cdef Gather task
    cdef cnp.dtype dtype = source.descr
    cdef int axis
    task.source = cnp.PyArray_BYTES(source)
    task.out = cnp.PyArray_BYTES(out)
    task.rows = <int64_t *>cnp.PyArray_DATA(rows)
    task.count = rows.shape[0]
    task.kind = dtype.kind
    task.itemsize = cnp.PyArray_ITEMSIZE(source)
    task.table = NULL
    task.narrow = NULL
    task.period = 0
    task.width = task.itemsize
    for axis in range(1, source.ndim):
        task.width *= source.shape[axis]
    if tables is not None:
        task.table = <double *>cnp.PyArray_DATA(tables[0])
        task.narrow = <float *>cnp.PyArray_DATA(tables[1])
        task.period = cnp.PyArray_DIM(tables[0], 1)
    return task


def gather(cnp.ndarray source, cnp.ndarray rows, cnp.ndarray out, tuple tables=None):
    """Write `source[rows]` to `out` and return that. All are contiguous; `rows` is valid int64.

    `tables` holds one (2, period) array of means and scales, as float64 and as float32. With it,
    `out` is float32 and the table repeats along each row.
    """
    cdef Gather task = describe(source, rows, out, tables)
    with nogil:
        run(task)
    return out


def copy_spans(
    const uint8_t[::1] source,
    const int64_t[:] starts,
    uint8_t[::1] out,
    const int64_t[:] places,
    const int64_t[:] lengths,
):
    """Copy `lengths[i]` bytes from `starts[i]` of `source` to `places[i]` of `out`."""
    cdef int64_t i
    with nogil:
        for i in range(lengths.shape[0]):
            memcpy(&out[places[i]], &source[starts[i]], lengths[i])
