"""Random numbers that depend on a key alone, behind NumPy's Generator interface."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from numpy.random cimport BitGenerator

from hpcload.kernels.native cimport absorb, scramble

import numpy as np


cdef uint64_t _next64(void *state) noexcept nogil:
    cdef uint64_t *counter = <uint64_t *>state
    counter[0] += 0x9E3779B97F4A7C15ULL
    return scramble(counter[0])


cdef uint32_t _next32(void *state) noexcept nogil:
    return _next64(state) >> 32


cdef double _next_double(void *state) noexcept nogil:
    return (_next64(state) >> 11) / 9007199254740992.0


cdef class KeyedBits(BitGenerator):
    """SplitMix64. Its state is the array `key`, so one write reseeds it, from Numba as well."""

    cdef readonly object key

    def __init__(self):
        BitGenerator.__init__(self, 0)
        self.key = np.zeros(1, np.uint64)
        cdef uint64_t[::1] state = self.key
        self._bitgen.state = &state[0]
        self._bitgen.next_uint64 = &_next64
        self._bitgen.next_uint32 = &_next32
        self._bitgen.next_double = &_next_double
        self._bitgen.next_raw = &_next64


def keys(uint64_t seed, uint64_t epoch, uint64_t purpose, const int64_t[::1] samples):
    """Return a generator key for each sample. `purpose` separates independent streams."""
    result = np.empty(samples.shape[0], np.uint64)
    cdef uint64_t[::1] out = result
    cdef uint64_t base = absorb(absorb(seed, epoch), purpose)
    cdef Py_ssize_t i
    for i in range(samples.shape[0]):
        out[i] = absorb(base, samples[i])
    return result
