"""Give each sample random numbers of its own, whichever generators its code draws from.

The loader uses a `Generators` around the user's code as it builds a batch, and so does a store that
is built from a data set. `store.map` uses one only to detect draws. A seed depends on the epoch and
the sample's index, and not on the rank. Nothing here is collective.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import xxhash

from hpcload.kernels.keyed_random import keys
from hpcload.store.datasets.own_generators import own_generators
from hpcload.store.schema import Indices
from hpcload.streams import watching
from hpcload.streams.purposes import Purpose, of_own_generator

T = TypeVar("T")
Marks = dict[str, watching.Mark]
Seeds = list[int]  # one for each generator

_PURPOSES = {
    watching.PYTHON: Purpose.PYTHON_GENERATOR,
    watching.NUMPY: Purpose.ARRAY_GENERATORS,
    watching.TORCH: Purpose.ARRAY_GENERATORS,
}


def _purpose(name: str) -> int:
    if name in _PURPOSES:
        return _PURPOSES[name]
    return of_own_generator(name)


def changed(before: Marks, after: Marks) -> set[str]:
    """Name the generators that have been drawn from between two calls of `Generators.look`."""
    return {k for k, mark in before.items() if k in after and after[k].changes != mark.changes}


class Generators:
    """The global generators, and those that `roots` reach.

    `drawn` names those that the roots' code has been seen to draw from. On any thread but the one
    that made it, it leaves the global generators alone, since that one may be drawing from them.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._own: dict[str, watching.Watched] = {}
        self._objects: dict[str, Any] = {}
        self._with_globals: dict[str, watching.Watched] = {}
        self._thread = threading.get_ident()
        self._is_fresh = False
        self.drawn: set[str] = set()
        self.search()

    def search(self) -> None:
        """Find the generators anew, now and after the next batch, which may make some."""
        self._find()
        self._is_fresh = True

    def _find(self) -> None:
        found = own_generators(self._roots)
        kept = {k: self._own[k] for k, each in found.items() if each is self._objects.get(k)}
        self._own = {k: kept.get(k) or watching.watched(each) for k, each in found.items()}
        self._objects = found
        self._with_globals = watching.watched_globals() | self._own

    @property
    def _all(self) -> dict[str, watching.Watched]:
        if threading.get_ident() == self._thread:
            return self._with_globals
        return self._own

    def has_grown(self) -> bool:
        """Tell whether the last batch has made a generator, or imported PyTorch."""
        known = set(self._with_globals)
        if self._is_fresh or not known.issuperset(watching.watched_globals()):
            self._is_fresh = False
            self._find()
        return not known.issuperset(self._with_globals)

    def look(self) -> Marks:
        """Return a snapshot of each generator's state."""
        return {name: each.look() for name, each in self._all.items()}

    def restore(self, marks: Marks) -> None:
        """Put the generators back in the states of a snapshot."""
        for name in marks.keys() & self._all.keys():
            self._all[name].restore(marks[name])

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Restore the generators' states when the block ends."""
        marks = self.look()
        try:
            yield
        finally:
            self.restore(marks)

    def seeds(self, seed: int | dict[str, int], epoch: int, drawn: Indices) -> list[Seeds]:
        """Return the seeds of each draw. `seed` may have a number for each generator."""
        origins = seed if isinstance(seed, dict) else dict.fromkeys(self._all, seed)
        columns = [keys(origins.get(k, 0), epoch, _purpose(k), drawn) for k in self._all]
        rows: list[Seeds] = np.reshape(columns, (len(columns), len(drawn))).T.tolist()
        return rows

    def seed(self, seeds: Seeds) -> None:
        """Seed all generators for one draw."""
        for generator, seed in zip(self._all.values(), seeds, strict=True):
            generator.seed(seed)

    def digests(self) -> dict[str, int]:
        """Return a number for each generator's state."""
        marks = self.look()
        return {k: xxhash.xxh3_64_intdigest(repr(mark.state).encode()) for k, mark in marks.items()}

    def run(self, plain: Callable[[], T], seeded: Callable[[], T]) -> T:
        """Return what `seeded` makes, and leave the generators as they were.

        Seeding costs more than a simple sample does, so the unseeded `plain` is used until it is
        seen to draw random numbers.
        """
        while not self.drawn:
            before = self.look()
            try:
                made = plain()
            except Exception:  # which may be owed to numbers that a seed would not have given
                if not self._note_draws(before):
                    raise
            else:
                if not self._note_draws(before):
                    return made
        with self.borrowed():
            return self.with_all(seeded)

    def with_all(self, seeded: Callable[[], T]) -> T:
        """Return the result of `seeded`, called again for as long as it makes new generators."""
        while True:
            made = seeded()
            if not self.has_grown():
                return made

    def _note_draws(self, before: Marks) -> bool:
        """Undo any draws, and tell whether the batch must be made again."""
        self.drawn = changed(before, self.look())
        self.restore({name: before[name] for name in self.drawn})
        return self.has_grown() or bool(self.drawn)
