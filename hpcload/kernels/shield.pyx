"""Signal handlers that let a rank's forked children outlive a stop signal. See csrc/shield.h."""

from posix.signal cimport siginfo_t

cdef extern from "shield.h" nogil:
    ctypedef struct hl_board:
        bint guarding, exiting
    ctypedef void (*Handler)(int, siginfo_t *, void *) noexcept nogil
    hl_board *hl_own_board
    bint hl_has_guarded, hl_has_forked, hl_ends_itself
    bint hl_new_board()
    void hl_become_child()
    void hl_put_in_front(int number, Handler handler)
    void hl_in_rank(int, siginfo_t *, void *) noexcept
    void hl_in_child(int, siginfo_t *, void *) noexcept


cdef _new_board():
    if not hl_new_board():
        raise MemoryError("A page for signals cannot be mapped.")


_new_board()


def guard(numbers):
    """Make children defer these signals. Call it after this process has set handlers for them."""
    global hl_has_guarded
    for number in numbers:
        hl_put_in_front(number, hl_in_rank)
    hl_has_guarded = True
    hl_own_board.guarding = True


def stop_guarding():
    """Let further signals take effect in children."""
    hl_own_board.guarding = False


def note_exit():
    """Note that this process is exiting, so that the signals its children deferred take effect."""
    hl_own_board.exiting = True


def note_fork():
    """Note that this process has children. Call it in the parent after a fork."""
    global hl_has_forked
    hl_has_forked = True


def become_child():
    """Start to follow the parent's state. Call it first of all in the child after a fork."""
    hl_become_child()
    _new_board()


def shield(numbers, bint ends_itself):
    """Handle these signals in a child. One that `ends_itself` with its parent just drops them."""
    global hl_ends_itself
    hl_ends_itself = ends_itself
    for number in numbers:
        hl_put_in_front(number, hl_in_child)
