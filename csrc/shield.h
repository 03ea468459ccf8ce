/* Lets a rank's forked children outlive the signals that tell the whole job to stop.
 *
 * A scheduler signals every process, and the rank needs its workers to finish the step. So while
 * the rank is `guarding`, a child defers such a signal until the rank exits. One from the child's
 * parent, as in Pool.terminate, takes effect. That needs the sender's pid, which Python's handlers
 * do not get. And unlike a blocked or ignored signal, a handler is not inherited through exec.
 */
#pragma once

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "flags.h"

#define HL_SHIELD_TICK 100000000 /* ns between a child's checks of whether the rank has exited */
#define HL_SHIELD_HOLD (3 * HL_SHIELD_TICK)

/* A process's state, in memory that it shares with its children. */
typedef struct {
    atomic_bool guarding, exiting;
    _Atomic int64_t held_until; /* it has signalled itself, and perhaps its whole group */
} hl_board;

static hl_board *hl_own_board, *hl_rank_board;
static bool hl_has_guarded, hl_has_forked, hl_ends_itself;
static pid_t hl_parent;
static struct sigaction hl_previous[NSIG]; /* what each signal did before */

static bool hl_new_board(void) {
    int flags = MAP_SHARED | MAP_ANONYMOUS;
    void *memory = mmap(NULL, sizeof(hl_board), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory != MAP_FAILED) hl_own_board = memory;
    return memory != MAP_FAILED;
}

static void hl_call_previous(int number, siginfo_t *info, void *context) {
    struct sigaction *action = &hl_previous[number];
    if (action->sa_handler == SIG_DFL) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (action->sa_flags & SA_SIGINFO) {
        action->sa_sigaction(number, info, context);
    } else {
        action->sa_handler(number);
    }
}

static void hl_put_in_front(int number, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction action;
    sigaction(number, NULL, &action);
    if (action.sa_handler == SIG_IGN || action.sa_sigaction == handler) return;
    hl_previous[number] = action;
    if (action.sa_handler == SIG_DFL) action.sa_flags = SA_RESTART;
    action.sa_flags |= SA_SIGINFO;
    action.sa_sigaction = handler;
    sigaction(number, &action, NULL);
}

/* A child cannot tell its parent's killpg from its kill. So a rank that has signalled itself waits
 * here, where it ends no child, and its children put off what it has sent them meanwhile. */
static void hl_in_rank(int number, siginfo_t *info, void *context) {
    int error = errno;
    hl_call_previous(number, info, context);
    if (hl_has_forked && info->si_code == SI_USER && info->si_pid == getpid()) {
        hl_own_board->held_until = hl_now() + HL_SHIELD_HOLD;
        while (hl_now() < hl_own_board->held_until) hl_sleep(HL_SHIELD_TICK / 10);
    }
    errno = error;
}

static bool hl_rank_is_held(void) {
    int64_t until = hl_now() + HL_SHIELD_TICK; /* its own handler may have yet to run */
    do {
        if (hl_now() < hl_rank_board->held_until) return true;
        hl_sleep(HL_SHIELD_TICK / 100);
    } while (hl_now() < until);
    return false;
}

static bool hl_rank_has_gone(void) { return hl_rank_board->exiting || getppid() != hl_parent; }

static bool hl_is_for_the_job(siginfo_t *info) {
    if (!hl_rank_board->guarding || hl_rank_has_gone()) return false;
    if (info->si_code > 0 || info->si_pid == getpid()) return false; /* the kernel's, or its own */
    return info->si_pid != hl_parent || hl_rank_is_held();
}

/* Have the signal come again after a tick. The C library's calls are not safe in a handler. */
static void hl_defer(int number) {
    static int timers[NSIG];
    static pid_t owners[NSIG];
    if (owners[number] != getpid()) {
        struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
        if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timers[number])) return;
        owners[number] = getpid();
    }
    struct itimerspec once = {.it_value.tv_nsec = HL_SHIELD_TICK};
    syscall(SYS_timer_settime, timers[number], 0, &once, NULL);
}

static void hl_in_child(int number, siginfo_t *info, void *context) {
    int error = errno;
    bool early = info->si_code == SI_TIMER ? !hl_rank_has_gone() : hl_is_for_the_job(info);
    if (!early) {
        hl_call_previous(number, info, context);
    } else if (!hl_ends_itself) {
        hl_defer(number);
    }
    errno = error;
}

/* In a new child. It follows its parent's board, unless that is itself only a rank's child. */
static void hl_become_child(void) {
    if (hl_has_guarded || !hl_rank_board) hl_rank_board = hl_own_board;
    hl_parent = getppid();
    hl_has_guarded = hl_has_forked = false;
}
