"""Convert between float32 and bfloat16, to halve the bytes that are sent between nodes."""

from libc.stdint cimport int64_t, uint16_t, uint32_t

from hpcload.kernels.native cimport cloned

ctypedef union Word:
    float value
    uint32_t bits


cdef cloned _narrow(uint32_t *values, uint16_t *wire, int64_t count) noexcept nogil:
    # To bfloat16, ties to even. The sender keeps the rounded value, as its receivers will.
    cdef uint32_t bits, size, rounded
    cdef int64_t i
    for i in range(count):
        bits = values[i]
        size = bits & 0x7FFFFFFFU
        rounded = bits + 0x7FFFU + ((bits >> 16) & 1U)
        rounded = bits if size >= 0x7F7F0000U else rounded  # never up to infinity
        rounded = 0x7FC00000U if size > 0x7F800000U else rounded
        wire[i] = rounded >> 16
        values[i] = rounded & 0xFFFF0000U


cdef cloned _widen(const uint16_t *wire, float *values, int64_t count, bint add) noexcept nogil:
    cdef Word word
    cdef int64_t i
    for i in range(count):
        word.bits = <uint32_t>wire[i] << 16
        values[i] = values[i] + word.value if add else word.value


def narrow(float[::1] values, uint16_t[::1] wire):
    """Round `values` in place, and write them to `wire` too."""
    if wire.shape[0] < values.shape[0]:
        raise ValueError(f"{values.shape[0]} values came for room for {wire.shape[0]}.")
    with nogil:
        _narrow(<uint32_t *>&values[0], &wire[0], values.shape[0])


def widen(const uint16_t[::1] wire, float[::1] values, bint add):
    """Write the start of `wire` to `values`, or `add` it to them."""
    if wire.shape[0] < values.shape[0]:
        raise ValueError(f"{wire.shape[0]} values came for {values.shape[0]}.")
    with nogil:
        _widen(&wire[0], &values[0], values.shape[0], add)
