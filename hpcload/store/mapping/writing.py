"""One rank's work on the stretches of a result on disk.

`FolderMap` calls `Writing.go_through` for each stretch that this rank takes. It is not collective.
"""

import contextlib
import time

from hpcload.comm.preemption import Preemption
from hpcload.errors import DataError
from hpcload.store.datasets.seeding import Generators, changed
from hpcload.store.mapping import durable, reuse
from hpcload.store.mapping.batches import Batch, Forms, Mapper, row_count
from hpcload.store.mapping.folder import ResultFolder
from hpcload.store.mapping.part import Mark, PartWriter, hash_batch
from hpcload.store.mapping.pulse import Pulse
from hpcload.store.mapping.trials import Trials
from hpcload.store.rows import Stretch

# Saving a mark waits for fsync. That may take this share of the time, within these gaps in seconds.
_MARK_SHARE = 0.02
_SHORTEST_GAP = 0.2
_LONGEST_GAP = 60.0


class Writing:
    """Maps stretches and saves their marks, on the main thread.

    `forms` are those of the rows so far, so that a call that differs fails at once.
    """

    def __init__(
        self,
        mapper: Mapper,
        folder: ResultFolder,
        pulse: Pulse,
        preemption: Preemption,
        forms: Forms,
    ) -> None:
        self._mapper = mapper
        self._folder = folder
        self._pulse = pulse
        self._preemption = preemption
        self._forms = forms
        self._generators: Generators | None = Generators({"function": mapper.function})
        self._has_repeated = False
        self._mark_at = 0.0

    def _call(self, batch: Batch, stretch: Stretch, mark: Mark) -> Batch:
        """Call the function, and refuse it if a second call gives other rows.

        It is called twice for this rank's first rows, and when it first draws random numbers.
        """
        mapper = self._mapper
        tally = mark.tally
        generators = self._generators
        before = None if generators is None else generators.look()
        made = mapper.call(batch, stretch, tally.source_rows, self._forms)
        if generators is not None and before is not None and changed(before, generators.look()):
            self._generators = None  # it may have seeded them itself, or only have built a model
        elif self._has_repeated or not row_count(made):
            return made
        self._has_repeated |= row_count(made) > 0
        made = reuse.copy_of(made)
        again = reuse.make_again(mapper, stretch, tally.batches, tally.source_rows)
        if reuse.difference(made, again) is not None:
            raise DataError(f"map cannot write {self._folder.path}: the function {reuse.RANDOM}")
        return made

    def _save(self, writer: PartWriter, mark: Mark) -> None:
        began = time.monotonic()
        with durable.writing_to(self._folder.path):
            writer.sync()
            self._folder.write_mark(mark)
        now = time.monotonic()
        self._mark_at = now + min(max((now - began) / _MARK_SHARE, _SHORTEST_GAP), _LONGEST_GAP)

    def _add(self, batch: Batch, stretch: Stretch, mark: Mark, writer: PartWriter) -> None:
        tally = mark.tally
        count = row_count(batch)
        # Before the call, since the function may write to its rows.
        source_hash = hash_batch(batch, tally.source_hash)
        trials = Trials(mark.watch, batch)
        made = self._call(batch, stretch, mark)
        mark.forms.see(made)
        trials.see(made, self._mapper, stretch)
        with durable.writing_to(self._folder.path):
            nbytes = writer.add(made)
        if not tally.batches:
            tally.first_rows = tally.rows
        tally.batches += 1
        tally.source_rows += count
        tally.source_hash = source_hash
        covered = self._mapper.rows.covered(stretch, tally.source_rows)
        self._pulse.add(covered - mark.covered, row_count(made), nbytes)
        mark.covered = covered

    def _must_stop(self) -> bool:
        self._folder.check_held()
        if self._preemption.look(time.monotonic()):
            self._pulse.stopping = True
        return self._pulse.stopping

    def go_through(self, mark: Mark) -> None:
        """Map a stretch from its mark to its end, or until the pulse says to stop."""
        mapper = self._mapper
        stretch = mapper.stretches[mark.tally.number]
        self._pulse.place = stretch.label
        with contextlib.closing(PartWriter(self._folder.path, mark)) as writer:
            for batch in mapper.rows.scan(stretch, mapper.batch_size, mark.tally.batches):
                self._add(batch, stretch, mark, writer)
                if self._must_stop():
                    self._save(writer, mark)
                    return
                if time.monotonic() > self._mark_at:
                    self._save(writer, mark)
            self._pulse.add(stretch.size - mark.covered)
            mark.covered = stretch.size
            mark.finished = True
            self._save(writer, mark)
