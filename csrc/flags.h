/* Counters in memory that several processes share, and how to wait for them. */
#ifndef HL_FLAGS_H
#define HL_FLAGS_H

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

enum {
    HL_SPIN_NS = 2000,         /* a peer with a core of its own answers within this */
    HL_YIELD_NS = 2000000,     /* past this, a sleep adds little to the wait */
    HL_MIN_SLEEP_NS = 50000,
    HL_MAX_SLEEP_NS = 1000000,
};

static inline int64_t hl_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void hl_sleep(int64_t ns) {
    struct timespec span = {ns / 1000000000, ns % 1000000000};
    nanosleep(&span, NULL);
}

/* Release: whoever sees the count also sees everything written before it. */
static inline void hl_publish(int64_t *flag, int64_t count) {
    atomic_store_explicit((_Atomic int64_t *)flag, count, memory_order_release);
}

/* Acquire: pairs with hl_publish. */
static inline bool hl_reached(int64_t *flag, int64_t count) {
    return atomic_load_explicit((_Atomic int64_t *)flag, memory_order_acquire) >= count;
}

/* Take the next number. Acquire and release: a thread that was let in for a later item may draw an
 * earlier one, or the reverse, and must see what the others had seen. */
static inline int64_t hl_claim(int64_t *counter) {
    return atomic_fetch_add_explicit((_Atomic int64_t *)counter, 1, memory_order_acq_rel);
}

/* Pass the time between two looks: spin, then yield the core, then sleep.
 * Yielding is nearly free on an idle core, so nobody has to know whether ranks outnumber cores.
 * A background thread sleeps at once, because its core belongs to the user's computation. */
static inline void hl_pause(int64_t waited_ns, bool background) {
    if (background || waited_ns > HL_YIELD_NS) {
        int64_t ns = HL_MIN_SLEEP_NS + waited_ns / 128;
        hl_sleep(ns < HL_MAX_SLEEP_NS ? ns : HL_MAX_SLEEP_NS);
    } else if (waited_ns > HL_SPIN_NS) {
        sched_yield();
    } else {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

/* Wait for at most `patience_ns`, as part of a wait that began at `since`. */
static inline bool hl_await(int64_t *flag, int64_t count, int64_t since, int64_t patience_ns,
                            bool background) {
    int64_t deadline = hl_now() + patience_ns;
    while (!hl_reached(flag, count)) {
        int64_t now = hl_now();
        if (now > deadline) return false;
        hl_pause(now - since, background);
    }
    return true;
}

#endif
