"""Write unchanged arrays once a run: later checkpoints hold hard links to their files.

A manifest's "contents" has each file's size and its arrays' digests. Its "places" names the file of
each array that is not in the part of the rank that had it to write.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from hpcload.checkpoint.format import InPlace, Raw, checksum_of

_SHARED = "shared-"
WORTH_A_FILE = 1 << 16  # bytes
_MOST_STALE = 1 / 8  # of a linked file's bytes, which are of arrays that have changed since


class Digest(NamedTuple):
    """What tells whether an array has changed."""

    value: str
    nbytes: int


class Link(NamedTuple):
    """A file of the checkpoint before, of which `keys` are unchanged."""

    source: Path
    checksum: str
    nbytes: int
    keys: list[str]


class LinkAdvice(NamedTuple):
    """What one rank is to link, and which of its arrays the previous checkpoint had too."""

    linking: bool  # whether any rank has links to make
    links: list[Link]  # that this rank makes
    linked: dict[str, str]  # for its arrays that are in any rank's links, the file
    unchanged: dict[str, bool]  # for its arrays that the checkpoint before had


def digest(raw: Raw | InPlace) -> Digest:
    """Hash an array's dtype, shape and bytes."""
    hasher = xxhash.xxh3_128(f"{raw.dtype}{tuple(raw.shape)}".encode())
    for block in raw.blocks():
        hasher.update(block.data)  # unlike the one-shot functions, it lets other threads run
    return Digest(hasher.hexdigest(), raw.nbytes)


def shared_name(checksum: str) -> str:
    """Return the name of a file that several checkpoints may hold."""
    return f"{_SHARED}{checksum[:16]}.safetensors"


def make(link: Link, folder: Path) -> bool:
    """Link a file into `folder`. Return false if that cannot be done, or the file is damaged."""
    target = folder / shared_name(link.checksum)
    with contextlib.suppress(OSError):
        os.link(link.source, target)
        if checksum_of(target) == link.checksum:
            return True
    target.unlink(missing_ok=True)
    return False


class Earlier(NamedTuple):
    """The checkpoint that the next one may link to. It must be of the same run."""

    path: Path
    manifest: Mapping[str, Any]

    def _links(
        self, digests: Mapping[str, Digest], unchanged: Mapping[str, bool], completing: bool
    ) -> list[Link]:
        # An array counts as frozen once others have changed beside it. A state that is merely saved
        # twice gets a second copy to fall back on.
        parts_too = completing or not all(unchanged.values())
        links = []
        for file, contents in self.manifest["contents"].items():
            if not parts_too and not file.startswith(_SHARED):
                continue
            keys = [key for key in contents["digests"] if unchanged.get(key)]
            useful = sum(digests[key].nbytes for key in keys)
            # A completion lies in the folder of that file, so stale bytes take no more room.
            least = (1 - _MOST_STALE) * contents["nbytes"]
            if completing:
                least = 0
            if useful >= max(least, WORTH_A_FILE):
                checksum = self.manifest["parts"][file]
                links.append(Link(self.path / file, checksum, contents["nbytes"], keys))
        return links

    def advise(self, by_rank: list[dict[str, Digest]], completing: bool) -> list[LinkAdvice]:
        """Return each rank's advice, given the digests of what each has to write."""
        now = {key: each for digests in by_rank for key, each in digests.items()}
        then: dict[str, str] = {}
        for contents in self.manifest["contents"].values():
            then.update(contents["digests"])
        unchanged = {key: each.value == then[key] for key, each in now.items() if key in then}
        links = self._links(now, unchanged, completing)
        files = {key: shared_name(link.checksum) for link in links for key in link.keys}
        return [
            LinkAdvice(
                linking=bool(links),
                links=links[rank :: len(by_rank)],
                linked={key: files[key] for key in digests if key in files},
                unchanged={key: unchanged[key] for key in digests if key in unchanged},
            )
            for rank, digests in enumerate(by_rank)
        ]


NOTHING = Earlier(Path(), {"contents": {}})
