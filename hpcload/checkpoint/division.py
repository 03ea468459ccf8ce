"""How a run's ranks are split into parts, as for pipeline or tensor parallelism.

A part is a world from `world.split`. Its loaders feed it whole global batches, and it may hold one
stage of the model.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from hpcload.comm.context import Context

T = TypeVar("T")
_WHAT = "entering a Run"
_SAVING = "saving a checkpoint"


class Division:
    """The `whole` world, and the `part` that its loaders are on. Collective to make if they differ.

    `groups` has the ranks of each part, in the order of their colors. This one is at `index`.
    """

    def __init__(self, whole: Context, part: Context) -> None:
        self.context = part
        self.whole = whole.channel
        self.part = part.channel
        self.is_split = part is not whole
        mine = part.colors_within(whole)
        colors = [mine] * self.whole.size
        if self.is_split:
            colors = self.whole.gather(_WHAT, mine)
        groups: dict[tuple[int, ...], list[int]] = {each: [] for each in sorted(colors)}
        for rank, color in enumerate(colors):
            groups[color].append(rank)
        self.groups = list(groups.values())
        self.index = list(groups).index(mine)

    def savers(self, saved: list[list[int]]) -> list[int]:
        """Return which of a checkpoint's groups this part takes over.

        With another number of parts, the saved ones must be alike.
        """
        if len(saved) == len(self.groups):
            return saved[self.index]
        return saved[0]

    def of_each_part(self, what: str, value: T) -> list[T]:
        """Return the value of each part's first rank, or without parts this rank's. Collective."""
        if not self.is_split:
            return [value]
        mine = {}
        if self.part.rank == 0:
            mine[self.index] = value
        found = self.whole.merge(what, mine, lambda one, other: one | other)
        return [found[index] for index in sorted(found)]

    def describe(self, models: Callable[[], str]) -> dict[str, Any]:
        """Return what a manifest says of the ranks. `models` hashes theirs. Collective."""
        if len(self.groups) > 1:
            return {"groups": self.groups, "stages": [ranks[0] for ranks in self.groups]}
        with self.whole.together(_SAVING):
            digest = ""
            if self.whole.size > 1:
                digest = models()
        mine = {digest: self.whole.rank}
        firsts = self.whole.merge(_SAVING, mine, lambda one, other: other | one)
        if len(firsts) > 1:
            return {"stages": sorted(firsts.values())}
        return {}
