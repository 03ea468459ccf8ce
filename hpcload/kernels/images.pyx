"""Apply the built-in image steps, without the GIL. `loader/transforms/` is the Python side.

The steps only compute which source pixels the result needs. Pixels are then copied once, and only
that region of a JPEG is decoded.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport free
from numpy.random cimport bitgen_t

from hpcload.kernels.gather cimport Gather, describe, run
from hpcload.kernels.windows cimport (
    Step, crop, crop_fits, flip, hl_axis, resizes, take_step, untouched
)

import numpy as np

cnp.import_array()


cdef extern from "resample.h" nogil:
    ctypedef struct hl_image:
        uint8_t *data
        int64_t planes, height, width, depth, top, left
    ctypedef struct hl_scratch:
        uint8_t *data
    uint8_t *hl_reserve(hl_scratch *scratch, size_t nbytes)
    void hl_needed(const hl_axis *axis, int64_t *low, int64_t *high)
    bint hl_resample(
        const hl_image *source, const hl_axis *y, const hl_axis *x, bint nearest, bint split,
        hl_scratch *scratch, uint8_t *out
    )


cdef extern from "jpeg.h" nogil:
    ctypedef struct hl_jpeg:
        unsigned width, height
        int components
        char message[200]
    bint hl_jpeg_bind(const char *path)
    bint hl_jpeg_readable(const uint8_t *data, size_t nbytes)
    bint hl_jpeg_open(hl_jpeg *jpeg, const uint8_t *data, size_t nbytes)
    bint hl_jpeg_read(
        hl_jpeg *jpeg, int channels, int64_t top, int64_t bottom, int64_t *left, int64_t *right,
        uint8_t *out
    )
    void hl_jpeg_close(hl_jpeg *jpeg)


def bind_libjpeg(bytes path):
    """Use the libjpeg-turbo of the loaded library at `path`. Return whether it has one."""
    return hl_jpeg_bind(path)


# Users' Numba kernels call the next two by name: see `loader/transforms/numba_steps.py`. An image
# is contiguous: `planes` of `rows` by `columns` pixels of `depth` bytes.
cdef public int hpcload_crop_image(
    void *data, int64_t planes, int64_t rows, int64_t columns, int64_t depth, int64_t height,
    int64_t width, int64_t padding, double uniform_y, double uniform_x, void *out
) noexcept nogil:
    # Returns 0, and writes nothing, if the crop is larger than the padded image.
    cdef hl_image image = hl_image(<uint8_t *>data, planes, rows, columns, depth, 0, 0)
    cdef hl_axis y = untouched(rows)
    cdef hl_axis x = untouched(columns)
    if not crop_fits(&y, height, padding) or not crop_fits(&x, width, padding):
        return 0
    crop(&y, height, padding, uniform_y)
    crop(&x, width, padding, uniform_x)
    return hl_resample(&image, &y, &x, False, False, NULL, <uint8_t *>out)


cdef public void hpcload_flip_image(
    void *data, int64_t planes, int64_t rows, int64_t columns, int64_t depth, void *out
) noexcept nogil:
    cdef hl_image image = hl_image(<uint8_t *>data, planes, rows, columns, depth, 0, 0)
    cdef hl_axis y = untouched(rows)
    cdef hl_axis x = untouched(columns)
    flip(&x)
    hl_resample(&image, &y, &x, False, False, NULL, <uint8_t *>out)


cdef class Renderer:
    """Applies a table of `steps` to images, with random numbers from the bit generator `bits`.

    Images are arrays, or encoded files if there is a `decoder`, which takes those that libjpeg
    cannot. `channels_first` is the layout of arrays and results. `nearest` resizes by nearest
    neighbour, for masks. After a failure, `row` is the position that failed. Not thread-safe.
    """

    cdef const double[:, ::1] steps
    cdef object decoder, generator, decoded
    cdef bitgen_t *bits
    cdef bint channels_first, nearest, encoded, in_jpeg
    cdef int channels
    cdef int64_t most_pixels
    cdef readonly int64_t row, height, width  # the last two before any step
    cdef hl_jpeg jpeg
    cdef hl_image image
    cdef hl_axis y, x
    cdef hl_scratch region, weights
    cdef hl_scratch between[2]

    def __init__(self, steps, decoder, bint channels_first, bint nearest, bits):
        self.steps = steps
        self.decoder = decoder
        self.channels_first = channels_first
        self.nearest = nearest
        self.generator = bits
        self.encoded = decoder is not None
        self.bits = <bitgen_t *>PyCapsule_GetPointer(bits.capsule, "BitGenerator")
        if self.encoded:
            self.channels = decoder.channels
            self.most_pixels = decoder.most_pixels

    def __dealloc__(self):
        self.close_jpeg()
        free(self.region.data)
        free(self.weights.data)
        free(self.between[0].data)
        free(self.between[1].data)

    cdef void close_jpeg(self) noexcept nogil:
        if self.in_jpeg:
            hl_jpeg_close(&self.jpeg)
        self.in_jpeg = False

    cdef int refuse_jpeg(self) except -1 with gil:
        raise self.decoder.damaged(self.jpeg.message.decode())

    cdef int refuse_crop(self, const Step *step) except -1 with gil:
        raise ValueError(
            f"the crop is larger than the padded image: {step.height:.0f} x {step.width:.0f} "
            f"pixels from {self.y.length} x {self.x.length}"
        )

    cdef int decode_whole(self, const uint8_t *data, int64_t nbytes) except -1 with gil:
        self.decoded = self.decoder((<const char *>data)[:nbytes])
        self.image = _image(self.decoded, 0, False)
        return 0

    cdef int open_file(self, const uint8_t *data, int64_t nbytes) except -1 nogil:
        cdef hl_jpeg *jpeg = &self.jpeg
        if self.channels and hl_jpeg_readable(data, nbytes):
            self.in_jpeg = True
            if not hl_jpeg_open(jpeg, data, nbytes):
                self.refuse_jpeg()
            if jpeg.components in (1, 3) and <int64_t>jpeg.width * jpeg.height <= self.most_pixels:
                self.image = hl_image(NULL, 1, jpeg.height, jpeg.width, self.channels, 0, 0)
                return 0
            self.close_jpeg()
        return self.decode_whole(data, nbytes)

    cdef int choose_windows(self) except -1 nogil:
        cdef int64_t k
        cdef const Step *step
        cdef uint8_t *data
        self.height = self.image.height
        self.width = self.image.width
        self.y = untouched(self.height)
        self.x = untouched(self.width)
        cdef int turn = 0
        for k in range(self.steps.shape[0]):
            step = <const Step *>&self.steps[k, 0]
            if k and resizes(step):  # which needs the pixels that the steps so far have made
                turn = 1 - turn
                data = _reserve(&self.between[turn], self.nbytes())
                self.write(data, False)
                self.image = hl_image(
                    data, self.image.planes, self.y.length, self.x.length, self.image.depth, 0, 0
                )
                self.y = untouched(self.y.length)
                self.x = untouched(self.x.length)
            if not take_step(step, self.bits, &self.y, &self.x):
                self.refuse_crop(step)
        return 0

    cdef int64_t nbytes(self) noexcept nogil:
        return self.image.planes * self.y.length * self.x.length * self.image.depth

    cdef int write(self, uint8_t *out, bint split) except -1 nogil:
        cdef hl_image *image = &self.image
        cdef int64_t bottom, right
        cdef int channels
        if self.in_jpeg:
            channels = max(self.channels, self.jpeg.components)
            hl_needed(&self.y, &image.top, &bottom)
            hl_needed(&self.x, &image.left, &right)
            image.height = bottom - image.top
            image.data = _reserve(&self.region, (image.height + 1) * image.width * channels)
            if not hl_jpeg_read(
                &self.jpeg, channels, image.top, bottom, &image.left, &right, image.data
            ):
                self.refuse_jpeg()
            image.width = right - image.left
            if channels > self.channels:
                _make_grey(image.data, image.height * image.width)
            self.close_jpeg()
        if not hl_resample(image, &self.y, &self.x, self.nearest, split, &self.weights, out):
            _no_memory()
        return 0

    def one(self, cnp.ndarray source):
        """Return the result for one contiguous image, or for the bytes of one file."""
        cdef uint8_t *data = <uint8_t *>source.data
        cdef int64_t nbytes = cnp.PyArray_NBYTES(source)
        if not self.encoded:
            self.image = _image(source, 0, self.channels_first)
        with nogil:
            if self.encoded:
                self.open_file(data, nbytes)
            self.choose_windows()
        cdef tuple size = (self.y.length, self.x.length)
        cdef tuple other_axes
        if self.encoded:
            other_axes = (self.image.depth,)
        elif self.channels_first:
            other_axes = np.shape(source)[:source.ndim - 2]
        else:
            other_axes = np.shape(source)[2:]
        cdef cnp.ndarray out
        if self.channels_first:
            out = np.empty(other_axes + size, source.dtype)
        else:
            out = np.empty(size + other_axes, source.dtype)
        data = <uint8_t *>out.data
        with nogil:
            self.write(data, self.encoded and self.channels_first)
        return out

    def many(
        self,
        cnp.ndarray source,
        const int64_t[::1] offsets,
        const int64_t[::1] rows,
        uint64_t[::1] keys,
        int64_t[:, ::1] sizes,
        cnp.ndarray room,
        cnp.ndarray out,
        tuple tables,
    ):
        """Write the results for `rows` of `source` to `out`. `offsets` delimit encoded files.

        Each row's generator is seeded with its key, which is replaced by the state afterwards, and
        its original height and width go to `sizes`. With `tables`, each result is written to the
        scratch row `room` and normalised from there, as by `gather`. Returns false on meeting a
        result whose size is not that of `room`.
        """
        cdef uint64_t[::1] key = self.generator.key
        cdef int64_t i, at, zero = 0, nbytes = cnp.PyArray_NBYTES(room)
        cdef int64_t out_bytes = cnp.PyArray_NBYTES(out) // max(rows.shape[0], 1)
        cdef uint8_t *data = <uint8_t *>source.data
        cdef uint8_t *target = <uint8_t *>out.data
        cdef uint8_t *single = <uint8_t *>room.data
        cdef hl_image table
        cdef bint split = self.encoded and self.channels_first
        cdef Gather task = describe(room, np.zeros(1, np.int64), out, tables)
        task.rows = &zero
        if not self.encoded:
            table = _image(source, 1, self.channels_first)
        with nogil:
            for i in range(rows.shape[0]):
                self.row = i
                key[0] = keys[i]
                at = rows[i]
                if self.encoded:
                    self.open_file(data + offsets[at], offsets[at + 1] - offsets[at])
                else:
                    self.image = table
                    self.image.data += at * table.planes * table.height * table.width * table.depth
                self.choose_windows()
                if self.nbytes() != nbytes:
                    with gil:
                        return False
                keys[i] = key[0]
                sizes[i, 0] = self.height
                sizes[i, 1] = self.width
                task.out = <char *>target + i * out_bytes
                if task.table:
                    self.write(single, split)
                    run(task)
                else:
                    self.write(<uint8_t *>task.out, split)
        return True


cdef void _make_grey(uint8_t *data, int64_t pixels) noexcept nogil:
    # By Pillow's weights. The file's own luma differs from that wherever a colour is clipped.
    cdef int64_t i
    cdef const uint8_t *rgb
    for i in range(pixels):
        rgb = data + 3 * i
        data[i] = (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 0x8000) >> 16


cdef int _no_memory() except -1 with gil:
    raise MemoryError("there is no room for the image")


cdef uint8_t *_reserve(hl_scratch *scratch, size_t nbytes) except NULL nogil:
    if hl_reserve(scratch, nbytes) == NULL:
        _no_memory()
    return scratch.data


cdef hl_image _image(cnp.ndarray array, int skipped, bint channels_first):
    # The first image of an array whose `skipped` leading axes number its images.
    cdef int axis, rows = array.ndim - 2 if channels_first else skipped
    cdef int64_t planes = 1, depth = cnp.PyArray_ITEMSIZE(array)
    for axis in range(skipped, rows):
        planes *= array.shape[axis]
    for axis in range(rows + 2, array.ndim):
        depth *= array.shape[axis]
    return hl_image(
        <uint8_t *>array.data, planes, array.shape[rows], array.shape[rows + 1], depth, 0, 0
    )
