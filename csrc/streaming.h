/* Prefetching and non-temporal stores, for loops that are bound by memory. */
#ifndef HL_STREAMING_H
#define HL_STREAMING_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Fetch a line for writing. A line that is first read from another core's cache takes a second trip
 * to own. The builtin would fetch it for reading, since no x86-64 level names this instruction. */
static inline void hl_prefetch_own(const void *address) {
#ifdef __x86_64__
    __asm__ volatile("prefetchw %a0" : : "p"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* How many bytes ahead to prefetch when reducing several buffers. Intel's own prefetcher stops at
 * the end of a page. AMD's does 5 to 10% better if left alone. */
static inline size_t hl_lead(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd") ? 0 : 2048;
#else
    return 2048;
#endif
}

/* Which of `count` blocks to take at a `turn`. An Intel core draws 15% more from memory when it
 * walks four places at once. They lie an odd number of blocks apart, to share no cache set.
 * The order depends on the processor, so nothing may be summed across blocks in it. */
static inline int64_t hl_weave(int64_t turn, int64_t count) {
    int64_t apart = hl_lead() ? ((count >> 2) - 1) | 1 : 0;
    return turn < 4 * apart ? (turn & 3) * apart + (turn >> 2) : turn;
}

#ifdef __SSE2__
#include <emmintrin.h>

/* Store past the caches. `target` and `nbytes` are multiples of 16. */
static inline void hl_stream(void *target, const void *source, size_t nbytes) {
    for (size_t i = 0; i < nbytes / 16; i++) {
        __m128i *place = (__m128i *)target + i;
        _mm_stream_si128(place, _mm_loadu_si128((const __m128i *)source + i));
        /* Keep the compiler from interleaving two lines, which would go out half filled. */
        __asm__ volatile("" : : "m"(*place));
    }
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
