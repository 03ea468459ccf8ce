/* Compile a loop once for each instruction set; the dynamic loader picks one at run time. */
#ifndef HL_CLONES_H
#define HL_CLONES_H

#include <stdint.h> /* defines __GLIBC__, whose loader resolves the clones */

/* A helper runs with its caller's instruction set only if it is inlined into each clone. Before
 * Cython 3.3 some of its own inline functions recurse, so there the callers ask for that. */
#if defined(CYTHON_HEX_VERSION) && CYTHON_HEX_VERSION < 0x03030000
#define HL_FLATTEN
#else
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif

#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(HL_NO_CLONES)
#define HL_CLONES
#elif defined(HL_FLATTEN) /* which does not cross from one arch= to another */
#define HL_CLONES __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#elif __GNUC__ >= 12
#define HL_CLONES __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define HL_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#endif

/* Copy 64 bytes. GCC's memcpy keeps to 16 at a time even with AVX2, and fewer instructions a line
 * let the processor wait for more lines at once. */
static CYTHON_INLINE void hl_copy_line(void *target, const void *source) {
    typedef char half __attribute__((vector_size(32), aligned(1), may_alias));
    ((half *)target)[0] = ((const half *)source)[0];
    ((half *)target)[1] = ((const half *)source)[1];
}

#endif
