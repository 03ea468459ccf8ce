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


cdef inline const char *_later(const Job *job, int64_t i) noexcept nogil:
    # Each line that is read asks for the same line of this row. A burst of requests for the
    # whole row would fill the processor's queue and stall the copy.
    return job.source + job.rows[min(i + AHEAD, job.count - 1)] * job.width


cdef inline void _copy_items(const Job *job, size_t width) noexcept nogil:
    cdef int64_t i
    for i in range(job.count):
        memcpy(job.out + i * width, job.source + job.rows[i] * width, width)


cdef cloned _copy(Job job) noexcept nogil:
    cdef int64_t i, at
    cdef const char *row
    cdef const char *later
    cdef char *out
    # A constant width turns memcpy into one move.
    if job.width == 1:
        _copy_items(&job, 1)
    elif job.width == 4:
        _copy_items(&job, 4)
    elif job.width == 8:
        _copy_items(&job, 8)
    elif job.width < LINE or job.width > WIDE:
        _copy_items(&job, job.width)
    else:
        for i in range(job.count):
            later = _later(&job, i)
            row, out, at = job.source + job.rows[i] * job.width, job.out + i * job.width, 0
            while at + LINE < job.width:
                prefetch(later + at)
                hl_copy_line(out + at, row + at)
                at += LINE
            prefetch(later + at)
            prefetch(later + job.width - 1)
            hl_copy_line(out + job.width - LINE, row + job.width - LINE)


cdef inline void _scale(
    const Job *job, const pixel *row, float *out, int64_t phase, int64_t count
) noexcept nogil:
    cdef const double *table = job.table + phase
    cdef const float *narrow = job.narrow + phase
    cdef float mean = narrow[0], scale = narrow[job.period]
    cdef int64_t j
    # float32 would round wide values before the mean is taken off.
    if sizeof(pixel) > 2 and job.period == 1:
        for j in range(count):
            out[j] = (row[j] - table[0]) * table[1]
    elif sizeof(pixel) > 2:
        for j in range(count):
            out[j] = (row[j] - table[j]) * table[job.period + j]
    elif job.period == 1:
        for j in range(count):
            out[j] = (<float>row[j] - mean) * scale
    else:
        for j in range(count):
            out[j] = (<float>row[j] - narrow[j]) * narrow[job.period + j]


cdef cloned _normalize(Job job, const pixel *row) noexcept nogil:
    cdef int64_t i, at, phase, count, items = job.width // sizeof(pixel)
    cdef float *out = <float *>job.out
    cdef const char *later
    cdef int line
    for i in range(job.count):
        row = <const pixel *>(job.source + job.rows[i] * job.width)
        later, at, phase = _later(&job, i), 0, 0
        while at < items:
            count = items - at if job.period == 1 else min(items - at, job.period - phase)
            for line in range(<int>sizeof(pixel) if job.width <= WIDE else 0):
                prefetch(later + at * sizeof(pixel) + line * LINE)
            if count >= RUN and job.width <= WIDE:
                count = RUN
                _scale(&job, row + at, out + at, phase, RUN)
            else:
                _scale(&job, row + at, out + at, phase, count)
            at += count
            phase = 0 if phase + count >= job.period else phase + count
        prefetch(later + job.width - 1)
        out += items


cdef void run(Job job) noexcept nogil:
    cdef char kind = job.kind
    cdef int itemsize = job.itemsize
    if job.table == NULL:
        _copy(job)
    elif kind == b"f" and itemsize == 4:
        _normalize(job, <const float *>NULL)
    elif kind == b"f":
        _normalize(job, <const double *>NULL)
    elif kind == b"i" and itemsize == 1:
        _normalize(job, <const int8_t *>NULL)
    elif kind == b"i" and itemsize == 2:
        _normalize(job, <const int16_t *>NULL)
    elif kind == b"i" and itemsize == 4:
        _normalize(job, <const int32_t *>NULL)
    elif kind == b"i":
        _normalize(job, <const int64_t *>NULL)
    elif itemsize == 1:
        _normalize(job, <const uint8_t *>NULL)
    elif itemsize == 2:
        _normalize(job, <const uint16_t *>NULL)
    elif itemsize == 4:
        _normalize(job, <const uint32_t *>NULL)
    else:
        _normalize(job, <const uint64_t *>NULL)


cdef Job plan(cnp.ndarray source, cnp.ndarray rows, cnp.ndarray out, tuple tables):
    cdef Job job
    cdef cnp.dtype dtype = source.descr
    cdef int axis
    job.source, job.out = cnp.PyArray_BYTES(source), cnp.PyArray_BYTES(out)
    job.rows, job.count = <int64_t *>cnp.PyArray_DATA(rows), rows.shape[0]
    job.kind, job.itemsize = dtype.kind, cnp.PyArray_ITEMSIZE(source)
    job.width, job.table, job.narrow, job.period = job.itemsize, NULL, NULL, 0
    for axis in range(1, source.ndim):
        job.width *= source.shape[axis]
    if tables is not None:
        job.table = <double *>cnp.PyArray_DATA(tables[0])
        job.narrow = <float *>cnp.PyArray_DATA(tables[1])
        job.period = cnp.PyArray_DIM(tables[0], 1)
    return job


def gather(cnp.ndarray source, cnp.ndarray rows, cnp.ndarray out, tuple tables=None):
    """Write `source[rows]` to `out` and return that. All are contiguous; `rows` is valid int64.

    `tables` holds one (2, period) array of means and scales, as float64 and as float32. With it,
    `out` is float32 and the table repeats along each row.
    """
    cdef Job job = plan(source, rows, out, tables)
    with nogil:
        run(job)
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
