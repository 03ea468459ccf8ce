"""Find out whether a function that drops or repeats rows leaves their category codes alone.

Its result cannot tell, since swapped codes look like a choice of other rows. So it is called once
more for each code, with only the rows that have it.

Both kinds of map make a `Trials` for each batch. The `CodeWatch` that it reports to decides which
output fields keep their category names.
"""

import contextlib

import numpy as np

from hpcload.errors import DataError
from hpcload.store.coding import CodeWatch
from hpcload.store.mapping import reuse
from hpcload.store.mapping.batches import Batch, Forms, Mapper, form_of, readable, row_count
from hpcload.store.rows import Stretch


class Trials:
    """The trial calls for one batch. Make it before the real call, which may write to the rows."""

    def __init__(self, watch: CodeWatch, batch: Batch) -> None:
        self._watch = watch
        self._count = row_count(batch)
        self._codes = watch.codes_of(batch)
        single = {name: codes for name, codes in self._codes.items() if len(codes) == self._count}
        self._untried = watch.untried(single)
        self._rows = reuse.copy_of(readable(batch)) if self._untried else {}

    def see(self, made: Batch, mapper: Mapper, stretch: Stretch) -> None:
        """Show the watch what the call has made."""
        self._watch.see_batch(self._codes, self._count, made)
        if row_count(made) in (0, self._count):
            return
        for name, code in self._untried:
            if name not in made:
                continue
            places = np.flatnonzero(self._codes[name] == code)
            some = {key: form_of(rows).select(rows, places) for key, rows in self._rows.items()}
            again: Batch = {}
            with contextlib.suppress(DataError):  # it may need rows of several kinds
                again = mapper.call(some, stretch, 0, Forms())
            self._watch.see_trial(name, code, again)
