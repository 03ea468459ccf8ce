"""When `hpcload verify` replaces the program's random draws, and with which seed.

The wrappers of each library's random functions ask `DRAWS`, on whichever thread draws.

A rank draws for its own rows, so real draws change with the rank count. An *aligned* draw comes
from a seed that depends only on the step. The modes differ in how it is laid out:

- "rows": it varies along the last axis, and repeats along the others. Every sample then has the
  same dropout mask, on whichever rank it is. A draw with one axis is one number, repeated.
- "flat": every draw is one number, repeated, even a permutation. That holds for any layout.
- "free": nothing is aligned. Each draw has a seed of its own, which a rerun repeats.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import xxhash

from hpcload.probe.plan import DrawMode, Step

# A draw's *form* is how it was replaced: its `width`, or one of these. `verify` compares the forms
# of two launches, to tell whether the same numbers can have fallen on other samples.
ORDER = "an order"  # a permutation, whose use may depend on the rank
FREE = "free"  # a draw that was not aligned
_MOST_ALIGNED = 20_000  # between two batches: a loop that rejects draws would never end


def _hash(*parts: object) -> int:
    return xxhash.xxh32_intdigest(repr(parts).encode()) >> 1


class Draws:
    """A process has one. It replaces nothing until `is_open` is set."""

    def __init__(self) -> None:
        self.mode: DrawMode = "rows"
        self.rank = 0
        self.job = 0  # 1 in a launch that resumes from a checkpoint
        self.control = False  # whether this launch varies the unaligned draws, to measure noise
        self.is_open = False  # set when training begins
        self.clock: Callable[[], Step] = lambda: Step(0, 0)
        self.on_form: Callable[[str], None] = lambda form: None
        self._pid = os.getpid()
        self._thread = threading.get_ident()
        self._aside = threading.local()
        self._forms: set[str] = set()
        self._count = 0
        self._unseeded = 0
        self._digest = 0

    @property
    def is_aside(self) -> bool:
        """Whether this thread is within `aside`."""
        return getattr(self._aside, "depth", 0) > 0

    @property
    def applies(self) -> bool:
        """Whether a draw now is one of the training loop's. Other threads make batches."""
        return self.is_open and threading.get_ident() == self._thread and not self.is_aside

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Leave this thread's draws in this block as they are."""
        self._aside.depth = getattr(self._aside, "depth", 0) + 1
        try:
            yield
        finally:
            self._aside.depth -= 1

    def begin_batch(self) -> None:
        """Call this when a batch has been delivered, or a step has ended."""
        self._count = 0

    @property
    def aligns(self) -> bool:
        """Whether the next draw is to be aligned."""
        return self.mode != "free" and self._count < _MOST_ALIGNED

    def width(self, shape: Sequence[int]) -> int:
        """Return how many different numbers an aligned draw of this shape has."""
        if self.mode == "flat" or len(shape) < 2:
            return 1
        return int(shape[-1])

    def seed(self, can_align: bool = True) -> int:
        """Return the seed of the next draw, which has 31 bits."""
        aligned = can_align and self.aligns
        self._count += 1
        # A forked worker would keep the step at which it began.
        step = None
        if os.getpid() == self._pid:
            step = self.clock()
        if aligned:
            return _hash(step)
        self.note(FREE)
        return _hash(step, self.rank, self._count, self.control)

    def note(self, form: object) -> None:
        """Record a draw's form: its `width`, ORDER or FREE."""
        if str(form) not in self._forms:
            self._forms.add(str(form))
            self.on_form(str(form))

    def note_real(self, sample: object) -> None:
        """Record what the program's own generator would have given.

        `verify` compares the digests of a resumed launch and an unbroken one, which differ if the
        resume has not restored the generators.
        """
        self._digest += _hash(sample)

    def take_digest(self) -> int:
        """Return an order-independent hash of the `note_real` samples since the last call."""
        digest = self._digest
        self._digest = 0
        return digest

    def entropy(self) -> int:
        """Return a seed for a generator that the program gives none.

        As real entropy would, it differs between ranks and after a resume.
        """
        self._unseeded += 1
        return _hash(self.rank, self.job, self._unseeded, self.control and self.is_open)


DRAWS = Draws()
