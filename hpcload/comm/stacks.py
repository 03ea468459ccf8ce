"""Where a rank's threads are, for the watchdog's reports."""

import queue
import sys
import threading
import traceback

_IDLE = threading.__file__, queue.__file__
_THREADS = 3


def stacks(main: int) -> str:
    """Return the stack of thread `main`, and those of a few of hpcload's threads that are busy."""
    frames = sys._current_frames()  # noqa: SLF001 - documented, despite its name
    found: dict[str, str] = {}
    for thread in threading.enumerate():
        ours = thread.name.startswith("hpcload-") and thread is not threading.current_thread()
        if thread.ident in frames and (ours or thread.ident == main):
            stack = traceback.extract_stack(frames[thread.ident])
            stack[:] = [each for each in stack if each.filename not in _IDLE]
            text = "".join(stack.format()[-6:])[-1500:]
            if thread.ident == main:
                found = {text: "", **found}
            elif len(stack) > 1 and len(found) <= _THREADS:
                found.setdefault(text, f"with its thread {thread.name.rstrip('-0123456789')} at\n")
    return "".join(head + text for text, head in found.items())
