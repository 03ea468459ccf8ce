#include "deque.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Two cache lines, since processors fetch lines in pairs. */
#define APART 128

/* The races on the last task are ordered by seq_cst accesses instead of fences, which
 * ThreadSanitizer cannot follow. */
struct hl_deque {
    _Alignas(APART) _Atomic int64_t top;    /* the oldest task; only ever grows, so no ABA */
    _Alignas(APART) _Atomic int64_t bottom; /* one past the newest; only the owner writes it */
    int64_t mask;
    _Alignas(APART) _Atomic uint64_t tasks[];
};

hl_deque *hl_deque_new(int64_t capacity) {
    int64_t slots = APART / sizeof(uint64_t);
    while (slots < capacity) slots *= 2;
    hl_deque *deque = aligned_alloc(APART, sizeof *deque + (size_t)slots * sizeof(uint64_t));
    if (!deque) return NULL;
    atomic_init(&deque->top, 0);
    atomic_init(&deque->bottom, 0);
    deque->mask = slots - 1;
    return deque;
}

void hl_deque_free(hl_deque *deque) { free(deque); }

bool hl_deque_push(hl_deque *deque, uint64_t task) {
    int64_t bottom = atomic_load_explicit(&deque->bottom, memory_order_relaxed);
    /* Acquire: a thief has read a slot before we see the top move past it and reuse it. */
    int64_t top = atomic_load_explicit(&deque->top, memory_order_acquire);
    if (bottom - top > deque->mask) return false;
    atomic_store_explicit(&deque->tasks[bottom & deque->mask], task, memory_order_relaxed);
    /* Release: a thief that sees the new bottom sees the task and whatever it refers to. */
    atomic_store_explicit(&deque->bottom, bottom + 1, memory_order_release);
    return true;
}

hl_outcome hl_deque_pop(hl_deque *deque, uint64_t *task) {
    int64_t last = atomic_load_explicit(&deque->bottom, memory_order_relaxed) - 1;
    /* Seq_cst, both: either a thief sees our claim, or we see its move of the top. */
    atomic_store_explicit(&deque->bottom, last, memory_order_seq_cst);
    int64_t top = atomic_load_explicit(&deque->top, memory_order_seq_cst);
    bool ours = top < last;
    if (!ours) {
        /* Thieves may want the only task too; whoever moves the top has it. */
        ours = top == last && atomic_compare_exchange_strong(&deque->top, &top, top + 1);
        /* Release, as in push: every store to the bottom may be the one that a thief reads. */
        atomic_store_explicit(&deque->bottom, last + 1, memory_order_release);
    }
    if (!ours) return HL_EMPTY;
    *task = atomic_load_explicit(&deque->tasks[last & deque->mask], memory_order_relaxed);
    return HL_TAKEN;
}

hl_outcome hl_deque_steal(hl_deque *deque, uint64_t *task) {
    /* Seq_cst, in this order: the mirror image of pop. */
    int64_t top = atomic_load_explicit(&deque->top, memory_order_seq_cst);
    int64_t bottom = atomic_load_explicit(&deque->bottom, memory_order_seq_cst);
    if (top >= bottom) return HL_EMPTY;
    /* Read before claiming: once the top has moved, the owner may overwrite the slot. */
    uint64_t seen = atomic_load_explicit(&deque->tasks[top & deque->mask], memory_order_relaxed);
    if (!atomic_compare_exchange_strong(&deque->top, &top, top + 1)) return HL_RETRY;
    *task = seen;
    return HL_TAKEN;
}

int64_t hl_deque_length(hl_deque *deque) {
    int64_t top = atomic_load_explicit(&deque->top, memory_order_relaxed);
    int64_t bottom = atomic_load_explicit(&deque->bottom, memory_order_relaxed);
    return bottom > top ? bottom - top : 0;
}
