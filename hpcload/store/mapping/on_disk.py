"""Map into a folder: reuse a finished result, resume an unfinished one, or start a new one.

`from_map` calls `FolderMap.run` on every rank when there is a `to=`. Rank 0 locks the folder. The
ranks check any earlier rows (`identity.py`, `reuse.py`), take stretches (`turns.py`) and map them
(`writing.py`). Rank 0 then writes the manifest.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from hpcload.comm import preemption as signals
from hpcload.comm.abort import say
from hpcload.comm.channel import shared_by_all
from hpcload.comm.context import Context
from hpcload.comm.preemption import Preemption, Stopped, Unhandled
from hpcload.errors import DataError
from hpcload.store import progress, storage
from hpcload.store.coding import CodeWatch
from hpcload.store.formats.manifest import Manifest, Recipe, Tally
from hpcload.store.mapping import durable, identity, reuse
from hpcload.store.mapping.batches import WHAT, Forms, Mapper
from hpcload.store.mapping.folder import ResultFolder
from hpcload.store.mapping.part import Mark
from hpcload.store.mapping.pulse import Pulse
from hpcload.store.mapping.reuse import Earlier
from hpcload.store.mapping.turns import shares_by_size, turns
from hpcload.store.mapping.writing import Writing


class FolderMap:
    """Runs a map into a folder, on the main thread. Methods are collective unless marked."""

    def __init__(self, context: Context, mapper: Mapper, path: str) -> None:
        self._context = context
        self._channel = context.channel
        self._mapper = mapper
        self._folder = ResultFolder(path)

    def run(self) -> None:
        """Return once the folder holds the whole result. A signal raises `Stopped`."""
        channel = self._channel
        try:
            whole = channel.share(WHAT, self._folder.claim)
            recipe = channel.share(WHAT, self._recipe)
            if whole is not None:
                earlier = [Earlier(tally, whole.forms, True) for tally in whole.parts]
                self._compare(whole.recipe, recipe, earlier, len(whole.parts))
                return
            with self._listening() as preemption:
                self._write(recipe, preemption)
        finally:
            if channel.rank == 0:
                self._folder.release()
        channel.agree(WHAT)

    def _recipe(self) -> Recipe:
        mapper = self._mapper
        function = identity.describe(mapper.function)
        return Recipe(mapper.batch_size, reuse.origin_key(mapper.rows), function)

    @contextlib.contextmanager
    def _listening(self) -> Iterator[Preemption]:
        """Catch the signals to stop, unless an open Run does."""
        theirs = signals.listener()
        if theirs is not None:
            yield theirs
            return
        unhandled = self._context.root.attribute(Unhandled)
        preemption = Preemption(self._context.began, None, unhandled.signal)
        preemption.listen(self._context.watchdog)
        leaving = False
        try:
            yield preemption
        except Stopped:
            leaving = True
            raise
        finally:
            unhandled.signal = "" if leaving else preemption.arrived()
            preemption.release(leaving)

    def _pulse(self, title: str, before: int, size: int) -> Pulse:
        return Pulse(self._channel, self._context.watchdog.timeout, title, before, size)

    def _refuse(self, cause: str | None) -> None:
        """Refuse the folder if any rank has a cause."""
        causes = list(filter(None, self._channel.gather(WHAT, cause)))
        if causes:
            raise shared_by_all(reuse.refusal(self._folder.path, causes[0]))

    def _compare(self, old: Recipe, new: Recipe, earlier: Sequence[Earlier], count: int) -> None:
        """Refuse a result of `count` stretches that was made otherwise. Cheap checks come first."""
        channel = self._channel
        mapper = self._mapper
        if old.batch_size != new.batch_size:
            self._refuse(f"with batch_size={old.batch_size}, not {new.batch_size}.")
        self._refuse(identity.code_difference(old.function, new.function))
        if count != len(mapper.stretches):
            self._refuse("from other data: the source has other files, or another number of rows.")
        key = f"{old.origin}:{new.origin}"
        known = channel.share(
            WHAT, lambda: old.origin == new.origin or key in self._folder.copies()
        )
        if new.origin is None or not known:
            self._compare_rows(earlier)
            # Only a whole result has all the rows to compare with.
            is_whole = len(earlier) == count and all(each.finished for each in earlier)
            if new.origin is not None and is_whole and channel.rank == 0:
                self._folder.note_copy(key)
        cause = None
        with self._pulse(f"checking {self._folder.path}", 0, 0).working() as pulse:
            for each in reuse.samples(earlier)[channel.rank :: channel.size]:
                pulse.place = mapper.stretches[each.tally.number].label
                cause = cause or reuse.compare_first_batch(mapper, self._folder.path, each)
        new.function = channel.share(
            WHAT, lambda: identity.noting_state(new.function, mapper.function)
        )
        self._refuse(identity.value_difference(old.function, new.function) or cause)

    def _compare_rows(self, earlier: Sequence[Earlier]) -> None:
        """Compare the source's rows by hash: copied files have new stamps, and arrays have none."""
        stretches = self._mapper.stretches
        sizes = {k: stretches[each.tally.number].size for k, each in enumerate(earlier)}
        cause = None
        title = f"comparing the source with that of {self._folder.path}"
        with self._pulse(title, 0, sum(sizes.values())).working() as pulse:
            for k in shares_by_size(sizes, self._channel.size)[self._channel.rank]:
                pulse.place = stretches[earlier[k].tally.number].label
                if not reuse.has_same_rows(self._mapper, earlier[k]):
                    cause = f"from other data: the source differs in {pulse.place}."
                    pulse.stopping = True
                pulse.add(sizes[k])
                if pulse.stopping:
                    break
        self._refuse(cause)

    def _read_marks(self) -> dict[int, Mark]:
        channel = self._channel
        numbers = channel.share(WHAT, self._folder.marked)
        mine = []
        with channel.together(WHAT), self._folder.seen_by_all():
            for number in numbers[channel.rank :: channel.size]:
                mine.append(self._folder.read_mark(number, self._mapper.rows.schema))
                channel.beats += 1
        marks = [mark for theirs in channel.gather(WHAT, mine) for mark in theirs]
        return {mark.tally.number: mark for mark in sorted(marks, key=lambda m: m.tally.number)}

    def _write(self, recipe: Recipe, preemption: Preemption) -> None:
        channel = self._channel
        stretches = self._mapper.stretches
        marks = self._read_marks()
        if marks:
            old = channel.share(WHAT, self._folder.recipe)
            earlier = [Earlier(m.tally, m.forms.forms, m.finished) for m in marks.values()]
            self._compare(old, recipe, earlier, max(max(marks) + 1, len(stretches)))
            recipe = dataclasses.replace(
                recipe, function=identity.joined(old.function, recipe.function)
            )
        taken = channel.share(WHAT, lambda: self._folder.begin(recipe))
        with channel.together(WHAT), self._folder.seen_by_all():
            storage.folder_stamp(taken)
        for stretch in stretches:
            if stretch.number not in marks:
                watch = CodeWatch(self._mapper.rows.schema)
                marks[stretch.number] = Mark(Tally(stretch.number), Forms(), watch)
        mine = self._work(marks, taken, preemption)
        for theirs in channel.gather(WHAT, mine):
            marks.update({mark.tally.number: mark for mark in theirs})
        ordered = [marks[stretch.number] for stretch in stretches]
        is_whole = all(mark.finished for mark in ordered)
        if is_whole:
            with channel.together(WHAT), progress.reported_to(channel):
                if channel.rank == 0:
                    self._folder.publish(self._manifest(ordered, recipe))
        self._stop_if_told(preemption, sum(mark.covered for mark in ordered))

    def _forms(self, marks: Sequence[Mark]) -> Forms:
        """Return the forms of all parts, if they agree. Not collective."""
        forms = Forms()
        for mark in marks:
            try:
                forms.add(mark.forms)
            except DataError as error:
                label = self._mapper.stretches[mark.tally.number].label
                raise DataError(f"map failed on {label}: {error}") from None
        return forms

    def _work(self, marks: dict[int, Mark], taken: str, preemption: Preemption) -> list[Mark]:
        """Map stretches until none is left or the job stops. Return the marks of this rank's."""
        mapper = self._mapper
        path = self._folder.path
        left = {k: mapper.stretches[k].size - m.covered for k, m in marks.items() if not m.finished}
        before = mapper.size - sum(left.values())
        if before and self._channel.rank == 0:
            say(f"map to {path} goes on from {before / mapper.size:.1%}.")
        numbers = turns(shares_by_size(left, self._channel.size), self._channel.rank, taken)
        mine = []
        with self._pulse(f"map to {path}", before, mapper.size).working() as pulse:
            forms = self._forms(list(marks.values()))
            writing = Writing(mapper, self._folder, pulse, preemption, forms)
            while not pulse.stopping:
                with durable.writing_to(path):
                    number = next(numbers, None)
                if number is None:
                    break
                writing.go_through(marks[number])
                mine.append(marks[number])
        return mine

    def _manifest(self, marks: Sequence[Mark], recipe: Recipe) -> Manifest:
        """Return the manifest of a finished result. Not collective."""
        coding = marks[0].watch.conclude([mark.watch for mark in marks])
        forms = {
            name: form._replace(categories=coding.kept.get(name))
            for name, form in self._forms(marks).settled(self._mapper.rows.schema).items()
        }
        function = identity.noting_state(recipe.function, self._mapper.function)
        recipe = dataclasses.replace(recipe, function=function)
        return Manifest(forms, [mark.tally for mark in marks], coding, recipe)

    def _stop_if_told(self, preemption: Preemption, covered: int) -> None:
        """Stop even if the result is whole, since what follows may not listen for signals."""
        reason = self._channel.merge(WHAT, preemption.reason or preemption.arrived(), max)
        if not reason:
            return
        if self._channel.rank == 0:
            done = f"{covered / max(self._mapper.size, 1):.1%}"
            say(f"stopping for {reason}: {self._folder.path} is {done} written. Rerun to resume.")
        raise Stopped(reason)
