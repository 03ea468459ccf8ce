"""Track what a program does to its state outside its loops: before, between and after them.

Every job runs that code, but an unbroken run runs it only once. So a run records what it changed
there. If a rerun makes the same change again, it is undone. Any other change is new, and stays.

`Loop` calls `begin` on entry and when a loop runs out, and `end` as a loop begins and on exit.
`Replay` asks `is_repeat`.
"""

from typing import NamedTuple

from hpcload.run import digests
from hpcload.run.saver import Saver
from hpcload.trees import walk

_WHAT = "a loop of a Run"
_MOST_ITEMS = 64  # of a list: further ones are data, and no settings


class Stretch(NamedTuple):
    """The effect of one section of code outside the loops."""

    after: digests.Digests
    changed: list[walk.Path]
    is_first: bool  # the job's first such section


class SetUp:
    """Keeps `saver.set_up`. `begin`, `end` and `record` are collective."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._before: digests.Digests | None = None
        self._step = 0
        self._stretches = 0

    def begin(self) -> digests.Digests:
        """Call as the job begins, and when a loop has run out. Return the state's digests."""
        self._before = digests.digests_of(self._saver.state)
        self._step = self._saver.step
        self._stretches += 1
        return self._before

    @property
    def has_steps(self) -> bool:
        """Whether the code since `begin` has trained, in a loop that cannot be told from it."""
        return self._before is not None and self._step != self._saver.step

    def record_all(self) -> None:
        """Note that the code before a loop may have changed anything."""
        self._saver.set_up = {**self._saver.set_up, "changed": [digests.name_of(())]}

    def forget(self) -> None:
        """Call if the code since `begin` turns out to be within an outer loop."""
        self._before = None

    def end(self) -> Stretch | None:
        """Call as a loop begins or the job ends. Return the section, if it took no step."""
        before = self._before
        self._before = None
        if before is None or self._step != self._saver.step:
            return None
        after = digests.digests_of(self._saver.state)
        return Stretch(after, digests.changed(before, after), self._stretches == 1)

    def record(self, stretch: Stretch) -> None:
        """Note a stretch that runs for the first time."""
        saver = self._saver
        names = {digests.name_of(path) for path in stretch.changed}
        names = saver.channel.merge(_WHAT, names, set.union)
        record = {**saver.set_up, "changed": sorted(names.union(saver.set_up.get("changed", ())))}
        if stretch.is_first:  # setting a value to what it is shows no change until a rerun
            settings = {k: each for k, each in stretch.after.items() if _is_setting(k)}
            results = " ".join(digests.name_of(*pair) for pair in settings.items())
            record["results"] = " ".join(saver.checkpointer.division.of_each_part(_WHAT, results))
        saver.set_up = record

    def is_repeat(self, path: walk.Path, stretch: Stretch) -> bool:
        """Tell whether a rerun's change was made by an earlier job too."""
        record = self._saver.set_up
        outer = (digests.name_of(path[:k]) for k in range(len(path) + 1))
        if not set(record.get("changed", ())).isdisjoint(outer):
            return True
        return digests.name_of(path, stretch.after[path]) in record.get("results", "")


def _is_setting(path: walk.Path) -> bool:
    return not any(isinstance(key, int) and key >= _MOST_ITEMS for key in path[-1:])
