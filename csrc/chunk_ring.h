/* Decoded chunks in memory that a node's ranks share, the oldest overwritten first.
 *
 * Positions count bytes from the beginning of time, so an entry at `at` is whole for as long as
 * head <= at + capacity. Readers take no lock: as with a seqlock, they copy and then look at the
 * head again (Boehm, "Can Seqlocks Get Along with Programming Language Memory Models?", 2012).
 */
#ifndef HL_CHUNK_RING_H
#define HL_CHUNK_RING_H

#include <string.h>

#include "flags.h"

enum { HL_ABSENT = 0, HL_CLAIMED = -1 }; /* any other place is a position plus 1 */

typedef struct {
    char *data;
    int64_t capacity, ranks, rank;
    _Atomic int64_t *head;
    _Atomic int64_t *writing; /* for each rank: 0, or 1 more than a position at or below its own */
    _Atomic int64_t *places;  /* for each chunk */
} hl_chunk_ring;

static inline bool hl_is_whole(const hl_chunk_ring *ring, int64_t place) {
    int64_t head = atomic_load_explicit(ring->head, memory_order_relaxed);
    return place > 0 && head < place + ring->capacity;
}

/* Return where a chunk lies just now, or NULL: good for a hint, and not for reading. */
static inline const char *hl_chunk_find(const hl_chunk_ring *ring, int64_t chunk) {
    int64_t place = atomic_load_explicit(&ring->places[chunk], memory_order_relaxed);
    return hl_is_whole(ring, place) ? ring->data + (place - 1) % ring->capacity : NULL;
}

/* Copy bytes of a chunk, and return whether they are right. */
static inline bool hl_chunk_read(const hl_chunk_ring *ring, int64_t chunk, int64_t start,
                                 int64_t length, char *out) {
    /* Acquire: pairs with the store that ends hl_chunk_write. */
    int64_t place = atomic_load_explicit(&ring->places[chunk], memory_order_acquire);
    if (!hl_is_whole(ring, place)) return false;
    int64_t at = (place - 1) % ring->capacity + start;
    if (start < 0 || length < 0 || length > ring->capacity - at) return false;
    memcpy(out, ring->data + at, length);
    /* If the copy saw a byte of a later entry, the load below sees the head that made its room. */
    atomic_thread_fence(memory_order_acquire);
    return hl_is_whole(ring, place);
}

/* Become the one who loads a chunk, unless it is there or somebody else is at it. */
static inline bool hl_chunk_claim(const hl_chunk_ring *ring, int64_t chunk) {
    int64_t place = atomic_load(&ring->places[chunk]);
    return place != HL_CLAIMED && !hl_is_whole(ring, place) &&
           atomic_compare_exchange_strong(&ring->places[chunk], &place, HL_CLAIMED);
}

static inline void hl_chunk_release(const hl_chunk_ring *ring, int64_t chunk) {
    int64_t claimed = HL_CLAIMED;
    atomic_compare_exchange_strong(&ring->places[chunk], &claimed, HL_ABSENT);
}

/* Store two pieces end to end. One thread of a rank may write at a time. */
static inline void hl_chunk_write(const hl_chunk_ring *ring, int64_t chunk, const char *first,
                                  int64_t first_size, const char *second, int64_t second_size) {
    int64_t size = first_size + second_size, head = atomic_load(ring->head), at;
    if (size > ring->capacity) return;
    /* Sequentially consistent, and before the head moves: whoever comes later sees this mark. */
    atomic_store(&ring->writing[ring->rank], head + 1);
    do {
        int64_t left = ring->capacity - head % ring->capacity;
        at = size <= left ? head : head + left;
    } while (!atomic_compare_exchange_weak(ring->head, &head, at + size));
    atomic_store(&ring->writing[ring->rank], at + 1);
    /* A slow writer of the lap before would spoil this entry. It never waits for a later one. */
    for (int64_t rank = 0, since = hl_now(), mark; rank < ring->ranks; rank++) {
        while ((mark = atomic_load(&ring->writing[rank])) && mark <= at + size - ring->capacity) {
            hl_pause(hl_now() - since, false);
        }
    }
    atomic_thread_fence(memory_order_release); /* pairs with the fence in hl_chunk_read */
    memcpy(ring->data + at % ring->capacity, first, first_size);
    memcpy(ring->data + at % ring->capacity + first_size, second, second_size);
    atomic_store(&ring->writing[ring->rank], 0);
    atomic_store_explicit(&ring->places[chunk], at + 1, memory_order_release);
}

#endif
