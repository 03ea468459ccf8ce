"""The files of the fields that have the same paths, as `pairing` and `joining` see them.

`Finder` makes a `Group` for each set of paths. It has nothing to do with `split(groups=)`.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from hpcload.store import storage
from hpcload.store.discovery.files import Found
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats import registry
from hpcload.store.formats.listing import natural
from hpcload.store.formats.samples.folder import SampleFolder, rearranged
from hpcload.store.formats.series import pick
from hpcload.store.formats.source import File
from hpcload.store.schema import Indices


class Group:
    """Files that pairing may put in another `order`: parts, or samples that are a file each.

    `parts` is the first of the fields that lie in them.
    """

    def __init__(self, parts: Parts, found: Found) -> None:
        self.parts = parts
        self.files = found.files
        self.order: Indices | None = None  # None keeps the order in which they were found
        self.samples = all(isinstance(file, SampleFolder) for file in found.files)
        self.count = parts.rows if self.samples else len(found.files)  # of files
        self.listed = found.listed and (self.samples or self.count > 1)  # the user named each one
        self.stated = parts.field.listed  # any list, even of globs, allows pairing by position
        self.settled = self.listed  # whether the order is known, and not just a folder's listing

    def __str__(self) -> str:
        return f"{self.parts.name!r} ({self.parts.pattern})"

    @property
    def _folders(self) -> list[SampleFolder]:
        return [file for file in self.files if isinstance(file, SampleFolder)]

    @functools.cached_property
    def paths(self) -> list[str]:
        """The files' names to pair by, in the order in which they were found."""
        if self.samples:
            return [storage.decoded(path) for folder in self._folders for path in folder.paths()]
        return [storage.decoded(registry.location(file)) for file in self.files]

    @functools.cached_property
    def rows(self) -> list[int]:
        """How many rows each file has."""
        if self.samples:
            return [1] * self.count
        rows = {source.path: source.rows for source in self.parts.sources}
        return [rows.get(file.path, 0) for file in self.files]

    @property
    def by_file(self) -> bool:
        """Whether each row is a file."""
        return self.samples or (self.count > 1 and set(self.rows) == {1})

    @property
    def has_times(self) -> bool:
        """Whether the rows have a time coordinate, which says more than the files' names."""
        axes = [grid.axes[0] for grid in self.parts.sources[0].grids]
        return bool(axes) and axes[0].is_time and axes[0].main is not None

    def is_natural(self) -> bool:
        """Tell whether the parts were found with part-2 before part-10."""
        keys = map(natural, self.paths)
        return all(one <= other for one, other in itertools.pairwise(keys))

    def arrange(self, order: Sequence[int] | Indices) -> None:
        """Fix the order of the files."""
        self.settled = True
        if not np.array_equal(order, np.arange(self.count)):
            self.order = np.asarray(order, np.int64)

    def arranged(self, order: Indices) -> Sequence[File]:
        """Return the files in an order."""
        if self.samples:
            return [rearranged(self._folders, order)]
        return pick(self.files, order)
