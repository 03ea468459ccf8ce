"""Time limits that need neither MPI nor the GIL: mpi4py holds that while MPI starts."""

from libc.stdint cimport int64_t
from libc.signal cimport sig_atomic_t
from libc.string cimport strlen
from posix.signal cimport sigaction, sigaction_t
from posix.unistd cimport _exit, write

from hpcload.kernels.native cimport hl_now, hl_publish, hl_reached, hl_sleep
from hpcload.kernels.timer cimport Timer

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **)

cdef extern from "<signal.h>" nogil:
    int raise_signal "raise"(int)

ctypedef struct Deadlines:  # first of the warning, then of the exit
    int64_t stopped
    double due[2]
    const char *text[2]


cdef void *_watch(void *given) noexcept nogil:
    cdef Deadlines *deadlines = <Deadlines *>given
    cdef int stage
    for stage in range(2):
        while hl_now() < deadlines.due[stage]:
            if hl_reached(&deadlines.stopped, 1):
                return NULL
            hl_sleep(10000000)
        if write(2, deadlines.text[stage], strlen(deadlines.text[stage])) > 0:
            hl_sleep(300000000 * stage)  # launchers drop the output that they have not forwarded
    _exit(1)
    return NULL


cdef class Alarm:
    """A context manager that writes `warning` after `soon` seconds, and exits after `late`.

    It writes `verdict` before it exits. Both go to standard error, from a native thread.
    """

    cdef Deadlines deadlines
    cdef pthread_t thread
    cdef tuple texts  # keeps the bytes alive

    def __init__(self, double soon, bytes warning, double late, bytes verdict):
        self.texts = warning, verdict
        self.deadlines.text[0] = warning
        self.deadlines.text[1] = verdict
        self.deadlines.due[0] = hl_now() + soon * 1e9
        self.deadlines.due[1] = hl_now() + late * 1e9

    def __enter__(self):
        cdef int error = pthread_create(&self.thread, NULL, _watch, &self.deadlines)
        if error:
            raise OSError(error, "A thread cannot be started")

    def __exit__(self, *_):
        hl_publish(&self.deadlines.stopped, 1)
        with nogil:
            pthread_join(self.thread, NULL)


ctypedef void (*Handler)(int) noexcept nogil
cdef volatile sig_atomic_t _noted = 0
cdef Handler _handlers[65]


cdef void _note(int number) noexcept nogil:
    global _noted
    _noted = number
    _handlers[number](number)


def note_signal(int number):
    """Record each arrival of a signal at once. Call it just after `signal.signal` for that signal.

    Python runs its own handler only once the main thread is back in Python code.
    """
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    _handlers[number] = <Handler><void *>action.sa_handler  # it takes no GIL
    action.sa_handler = _note
    sigaction(number, &action, NULL)


def noted_signal():
    """Return the number of the latest signal recorded through `note_signal`, or 0."""
    return _noted


def forget_signal():
    """Make `noted_signal` 0."""
    global _noted
    _noted = 0


ctypedef struct Guard:
    int64_t stopped, beats, ticks
    int64_t *waiting
    int dump
    const char *verdict[2]

cdef int64_t TICK = 50000000


cdef void *_guard(void *given) noexcept nogil:
    cdef Guard *guard = <Guard *>given
    cdef int64_t beats = 0, missed = 0  # in ticks, so that a suspended job's time does not count
    while missed < guard.ticks:
        hl_sleep(TICK)
        if hl_reached(&guard.stopped, 1):
            return NULL
        if _noted or hl_reached(guard.waiting, 1):
            missed += 1
        else:
            missed = 0
        while hl_reached(&guard.beats, beats + 1):
            beats += 1
            missed = 0
    cdef const char *verdict = guard.verdict[_noted != 0]
    if write(2, verdict, strlen(verdict)) > 0:
        raise_signal(guard.dump)
        hl_sleep(300000000)
    _exit(1)
    return NULL


cdef class Backstop:
    """A native thread that ends the process when the watchdog thread cannot get the GIL.

    It fires after `limit` seconds with no `beat`, counted while the rank is in one of the timer's
    waits or has had a stop signal. It writes `waiting` or `signalled` to standard error, and raises
    the signal `dump` so that the stacks are printed. Use it as a context manager.
    """

    cdef Guard guard
    cdef pthread_t thread
    cdef tuple kept

    def __init__(self, Timer timer, double limit, bytes waiting, bytes signalled, int dump):
        self.kept = timer, waiting, signalled
        self.guard.verdict[0] = waiting
        self.guard.verdict[1] = signalled
        self.guard.ticks = <int64_t>min(limit * 1e9 / TICK, 1e18)
        self.guard.waiting = &timer.waiting
        self.guard.dump = dump

    def beat(self):
        """Restart the count. The watchdog thread calls this at every tick."""
        hl_publish(&self.guard.beats, self.guard.beats + 1)

    def __enter__(self):
        cdef int error = pthread_create(&self.thread, NULL, _guard, &self.guard)
        if error:
            raise OSError(error, "A thread cannot be started")

    def __exit__(self, *_):
        hl_publish(&self.guard.stopped, 1)
        with nogil:
            pthread_join(self.thread, NULL)
