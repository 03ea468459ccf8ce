/* A lock-free work-stealing deque of fixed capacity.
 *
 * Chase and Lev, "Dynamic Circular Work-Stealing Deque" (SPAA 2005). One thread owns a deque and
 * pushes and pops at its bottom; any thread steals from its top. It never grows, because the
 * loader bounds its work when it admits it. */
#ifndef HL_DEQUE_H
#define HL_DEQUE_H

#include <stdbool.h>
#include <stdint.h>

typedef struct hl_deque hl_deque;

typedef enum {
    HL_TAKEN, /* the task is the caller's */
    HL_EMPTY, /* there was none */
    HL_RETRY, /* another thread won this one; there may be more */
} hl_outcome;

/* Return a deque with room for at least `capacity` tasks, or NULL without memory. */
hl_deque *hl_deque_new(int64_t capacity);
void hl_deque_free(hl_deque *deque);

/* Owner only. Push returns false when the deque is full; pop takes the newest task. */
bool hl_deque_push(hl_deque *deque, uint64_t task);
hl_outcome hl_deque_pop(hl_deque *deque, uint64_t *task);

/* Any thread. Steal takes the oldest task; the length is a snapshot. */
hl_outcome hl_deque_steal(hl_deque *deque, uint64_t *task);
int64_t hl_deque_length(hl_deque *deque);

#endif
