/* Copy from mapped files, and catch the SIGBUS that a truncated file raises. */
#ifndef HL_GUARD_H
#define HL_GUARD_H

#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    const char *data;
    int64_t size;
    int64_t tail; /* the last bytes as they were: a cut within a page gives zeros, and no signal */
} hl_map;

static _Thread_local sigjmp_buf *volatile hl_escape;
static struct sigaction hl_before;

static void hl_on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    if (hl_escape) siglongjmp(*hl_escape, 1);
    /* Not ours. A fault comes again on return; a signal that was sent must be sent again. */
    sigaction(number, &hl_before, NULL);
    if (info->si_code <= 0) raise(number);
}

static inline void hl_install_guard(void) {
    /* Left unblocked in the handler, so that sigsetjmp need not ask the kernel for the mask. */
    struct sigaction action = {.sa_sigaction = hl_on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigaction(SIGBUS, &action, &hl_before);
}

static inline int64_t hl_tail(const hl_map *map) {
    int64_t tail = 0;
    if (map->size >= 8) memcpy(&tail, map->data + map->size - 8, 8);
    return tail;
}

/* Lay spans of files end to end in `out`. Return -1, or the first span whose file has changed. */
static int64_t hl_copy_mapped(const hl_map *maps, const int64_t *files, const int64_t *starts,
                              const int64_t *lengths, int64_t count, char *out) {
    enum { AHEAD = 8 };
    sigjmp_buf escape;
    volatile int64_t i = 0;
    char *volatile to = out;
    if (!sigsetjmp(escape, 0)) {
        hl_escape = &escape;
        atomic_signal_fence(memory_order_seq_cst); /* no read may move out of the guard */
        for (; i < count; i++) {
            const hl_map *map = &maps[files[i]];
            if (i + AHEAD < count) {
                const hl_map *later = &maps[files[i + AHEAD]];
                __builtin_prefetch(later->data + starts[i + AHEAD]);
                __builtin_prefetch(later->data + later->size - 1);
            }
            memcpy(to, map->data + starts[i], lengths[i]);
            to += lengths[i];
            if (hl_tail(map) != map->tail) break;
        }
        atomic_signal_fence(memory_order_seq_cst);
    }
    hl_escape = NULL;
    return i < count ? i : -1;
}

#endif
