"""Read a rank's block of rows into memory, from files that must stay as they were described."""

import dataclasses
from collections.abc import Iterator

from hpcload.comm.channel import Channel
from hpcload.store import progress, storage
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats import crashes, stamps
from hpcload.store.formats.source import File, Into, Source, blame
from hpcload.store.schema import Values
from hpcload.store.storage import PathKind


@dataclasses.dataclass(frozen=True)
class Loading:
    """Reads rows `start` to `stop` of files that were first listed at the time `began`, in ns."""

    channel: Channel
    began: int
    start: int
    stop: int

    def pieces(self, parts: Parts, into: Into) -> Iterator[Values]:
        """Yield the rows of one field in order, and then check the files that they came from."""
        pieces = parts.pieces(self.start, self.stop, into)
        read: dict[Source, None] = {}
        row = self.start
        while row < self.stop:
            part = parts.sources[int(parts.bounds.searchsorted(row, "right")) - 1]
            read[part] = None
            with progress.reported_to(self.channel):
                piece = crashes.reading(part.path, next, pieces, None)
            if piece is None:
                raise stamps.changed(part.path, "has lost rows")
            row += len(piece)
            yield piece
        yield from pieces  # the last reader ends, and may test a checksum
        for part in read:
            check_unchanged(self.channel, self.began, part)


def check_unchanged(channel: Channel, began: int, part: Source | File) -> None:
    """Raise DataError if a file has changed since it was described, from the time `began` on."""
    # A folder's files are checked as they are read, and each read of an object names its version.
    if storage.kind_of(part.path, part.stamp) is not PathKind.FILE:
        return
    channel.beats += 1
    with blame(part.path):
        now = storage.stamp_of(part.path)
        if now == part.stamp:
            return
        # Nodes may have copies of their own, whose times and inodes differ.
        may_be_copy = not channel.one_node and now.size == part.stamp.size
        if may_be_copy and storage.touched(part.path) < began:
            return
    raise stamps.changed(part.path)
