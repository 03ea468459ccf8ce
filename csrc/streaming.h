/* Stores that go past the caches, which saves reading the lines that they overwrite. */
#ifndef HL_STREAMING_H
#define HL_STREAMING_H

#include <stddef.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

/* `target` and `nbytes` are multiples of 16. */
static inline void hl_stream(void *target, const void *source, size_t nbytes) {
    for (size_t i = 0; i < nbytes / 16; i++)
        _mm_stream_si128((__m128i *)target + i, _mm_loadu_si128((const __m128i *)source + i));
}

/* A release does not order these stores, so end each run of them with this. */
static inline void hl_stream_end(void) { _mm_sfence(); }
#else
static inline void hl_stream(void *target, const void *source, size_t nbytes) {
    memcpy(target, source, nbytes);
}

static inline void hl_stream_end(void) {}
#endif

#endif
