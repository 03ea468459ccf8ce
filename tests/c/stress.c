/* Stress tests of the work-stealing deque: every task must be taken exactly once. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "deque.h"

#define CHECK(condition)                                               \
    do {                                                               \
        if (!(condition)) {                                            \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);    \
            exit(1);                                                   \
        }                                                              \
    } while (0)

enum { THIEVES = 4, TASKS = 200000 };

static hl_deque *deque;
static atomic_bool finished;
static long quota = TASKS; /* after which a thief rests */
static atomic_long stolen[THIEVES];
/* Plain memory, so that ThreadSanitizer sees whether the deque orders the accesses. */
static int payload[TASKS], runs[TASKS];

static void run(uint64_t task) {
    CHECK(task < TASKS && payload[task] == (int)task + 1);
    runs[task]++;
}

static void *thieve(void *count) {
    uint64_t task;
    while (!atomic_load(&finished)) {
        long mine = atomic_load_explicit((atomic_long *)count, memory_order_relaxed);
        if (mine < quota && hl_deque_steal(deque, &task) == HL_TAKEN) {
            run(task);
            atomic_fetch_add_explicit((atomic_long *)count, 1, memory_order_relaxed);
        } else {
            sched_yield();
        }
    }
    return NULL;
}

/* The owner pushes `burst` tasks, then pops `pops`, while thieves take what they can. */
static void race(int capacity, int burst, int pops) {
    pthread_t threads[THIEVES];
    uint64_t task;
    deque = hl_deque_new(capacity);
    atomic_store(&finished, false);
    for (int k = 0; k < TASKS; k++) payload[k] = runs[k] = 0;
    for (int k = 0; k < THIEVES; k++) {
        atomic_store(&stolen[k], 0);
        CHECK(!pthread_create(&threads[k], NULL, thieve, &stolen[k]));
    }
    for (int next = 0; next < TASKS;) {
        for (int k = 0; k < burst && next < TASKS; k++, next++) {
            payload[next] = next + 1;
            while (!hl_deque_push(deque, (uint64_t)next)) sched_yield();
        }
        for (int k = 0; k < pops && hl_deque_pop(deque, &task) == HL_TAKEN; k++) run(task);
    }
    while (hl_deque_length(deque)) sched_yield();
    atomic_store(&finished, true);
    for (int k = 0; k < THIEVES; k++) CHECK(!pthread_join(threads[k], NULL));
    for (int k = 0; k < TASKS; k++) CHECK(runs[k] == 1);
    hl_deque_free(deque);
}

static void one_thread(void) {
    uint64_t task, count = 0;
    deque = hl_deque_new(20);
    CHECK(hl_deque_pop(deque, &task) == HL_EMPTY && hl_deque_steal(deque, &task) == HL_EMPTY);
    while (hl_deque_push(deque, count)) count++;
    CHECK(count >= 20 && hl_deque_length(deque) == (int64_t)count);
    CHECK(hl_deque_pop(deque, &task) == HL_TAKEN && task == count - 1);
    CHECK(hl_deque_steal(deque, &task) == HL_TAKEN && task == 0);
    hl_deque_free(deque);
}

int main(void) {
    one_thread();
    race(16, 1, 1);    /* the owner and the thieves fight over the only task */
    race(1024, 64, 48);
    race(TASKS, TASKS, TASKS); /* a stampede on a full deque */
    /* Which thief runs is the scheduler's choice, so leave more than the others may take. */
    quota = TASKS / THIEVES * 5 / 4;
    race(16, 16, 0);   /* the ring wraps round, and only thieves drain it */
    for (int k = 0; k < THIEVES; k++) CHECK(atomic_load(&stolen[k]) > 0); /* none starved */
    puts("ok");
    return 0;
}
