"""Write a checkpoint: snapshot the state on all ranks, then write it in a background thread.

Files go to a `.partial` folder, which rank 0 renames once the manifest is on disk.
"""

import contextlib
import functools
import operator
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hpcload.checkpoint import folders, links
from hpcload.checkpoint import format as checkpoint
from hpcload.checkpoint.claim import Claim
from hpcload.checkpoint.division import Division
from hpcload.checkpoint.retention import Reason, Retention
from hpcload.checkpoint.shares import WHAT, WriteShare, divide
from hpcload.checkpoint.snapshot import Snapshots
from hpcload.comm.background import Background
from hpcload.comm.world import World, channel_of
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import bits, dtype_name

_SMALL_BYTES = 1 << 20  # a smaller share is sent to another rank, not written to its own file


class _File(NamedTuple):
    """A file of a checkpoint, as its manifest lists it."""

    name: str
    checksum: str
    nbytes: int  # of its arrays, also of stale ones
    keys: list[str]  # of the arrays that are read from it


class Writer:
    """Writes rank 0's state once, divided among the ranks. The others add what differs in theirs.

    Collective to make. Call it on the program's thread. `_write` and `_confirm` run on the
    background thread, which has its own communicator. Only rank 0 has the `claim`, and only its
    `earlier` is used.
    """

    def __init__(
        self,
        world: World,
        division: Division,
        directory: Path,
        keep: int | None,
        claim: Claim | None,
        earlier: links.Earlier,
    ) -> None:
        self._channel = channel_of(world)
        self._division = division
        self._directory = directory
        self._retention = Retention(directory, keep)
        self._claim = claim
        self._earlier = earlier
        self.snapshots = Snapshots(self._channel)
        self.background = Background(world, "checkpoints")
        self._side = self.background.channel
        self._group = self._side.comm.Split(world.rank // checkpoint.GROUP)
        self.longest = 0.0  # seconds that writing has taken

    def save(
        self,
        path: Path,
        entries: Callable[[], dict[str, Any]],
        frozen: set[str],
        facts: dict[str, Any],
        logs: list[Path],
        waited_for: bool,
    ) -> None:
        """Start to write what `entries()` gives, as a checkpoint or a completion. Collective.

        Unless it is `waited_for`, it writes a copy. Without room for one, it writes at once.
        `frozen` names arrays that will hardly change. It is a hint: digests show what has.
        """
        share, contents = divide(self._division, entries)
        manifest = {**facts, "ranks": self._channel.size, **contents}
        arrays: dict[str, Any] | None = share.arrays
        if not waited_for:
            arrays = self.snapshots.take(share.arrays)
        in_place = arrays is None
        if in_place or facts["reason"] == Reason.TIMED.value:
            self.snapshots.release_if_large()
        with self._channel.together(WHAT):
            if arrays is None:
                share = share._replace(arrays={k: _in_place(x) for k, x in share.arrays.items()})
            else:
                share = share._replace(arrays={k: _raw(x) for k, x in arrays.items()})
        if in_place:  # in this thread, whose stream the arrays of a device are on
            self._write(path, share, frozen, manifest, logs)
        else:
            self.background.submit(
                functools.partial(self._write, path, share, frozen, manifest, logs)
            )

    def confirm(self, folder: Path) -> None:
        """Make a checkpoint resumable, once it is written. Collective, and it does not wait."""
        self.background.submit(functools.partial(self._confirm, folder))

    def _confirm(self, folder: Path) -> None:
        with self._writing(folder):
            if self._claim is not None:
                self._claim.check()
                with contextlib.suppress(FileNotFoundError):  # the user has moved it away
                    checkpoint.confirm(folder)
                self._retention.prune(folders.folder_of(folder))

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        """Make any failure in the block a `CheckpointError` of all ranks. Collective."""
        with self._side.together(WHAT):
            try:
                yield
            except Exception as error:
                raise CheckpointError(
                    f"{path} cannot be written: {str(error).rstrip('.')}. The earlier checkpoints "
                    "are intact."
                ) from error

    def _write(
        self,
        path: Path,
        share: WriteShare,
        frozen: set[str],
        manifest: dict[str, Any],
        logs: list[Path],
    ) -> None:
        side = self._side
        partial = folders.partial_of(path)
        began = time.monotonic()
        try:
            self._gather_small(share, side.rank in manifest["homes"].values())
            with self._writing(path):
                if self._claim is not None:
                    self._claim.check()
                    partial.mkdir(parents=True, exist_ok=True)
                digests = {key: links.digest(raw) for key, raw in share.arrays.items()}
            with side:
                all_digests = side.comm.gather(digests)
            advice, files = self._link(path, all_digests)
            with self._writing(path):
                files += _write_files(partial, side.rank, share, frozen, advice)
            with side:
                written = side.comm.gather((files, list(share.pieces.values())))
            with self._writing(path):
                if written is not None and all_digests is not None:
                    _list_files(manifest, written, all_digests)
                    self._publish(path, manifest, logs)
            self.longest = max(self.longest, time.monotonic() - began)
        finally:
            # The job that has taken over may be writing under the same name.
            if self._claim is not None and not self._claim.lost:
                shutil.rmtree(partial, ignore_errors=True)

    def _gather_small(self, share: WriteShare, writer: bool) -> None:
        """Send small shares to the group's first rank. Every rank has one, of generator states."""
        nbytes = sum(x.nbytes for x in share.arrays.values())
        hands_over = self._group.rank > 0 and not writer and nbytes <= _SMALL_BYTES
        self._side.agree(WHAT)
        outgoing = WriteShare({}, {}, {})
        if hands_over:
            outgoing = share
        with self._side:
            received = self._group.gather(outgoing)
        if hands_over:
            share.arrays.clear()
            share.pieces.clear()
            share.changes.clear()
        for theirs in received or ():
            share.arrays.update(theirs.arrays)
            share.pieces.update(theirs.pieces)
            share.changes.update(theirs.changes)

    def _link(
        self, path: Path, all_digests: list[dict[str, links.Digest]] | None
    ) -> tuple[links.LinkAdvice, list[_File]]:
        """Hard-link unchanged files. Return this rank's advice, and the files that it linked."""
        side = self._side
        everyones = None
        with self._writing(path):
            if all_digests is not None:
                everyones = self._earlier.advise(all_digests, folders.folder_of(path) != path)
        with side:
            advice: links.LinkAdvice = side.comm.scatter(everyones)
        files: list[_File] = []
        if not advice.linking:
            return advice, files
        failed = set()
        with self._writing(path):
            for link in advice.links:
                name = links.shared_name(link.checksum)
                if links.make(link, folders.partial_of(path)):
                    files.append(_File(name, link.checksum, link.nbytes, link.keys))
                else:
                    failed.add(name)
        failed = side.merge(WHAT, failed, operator.or_)
        linked = {key: name for key, name in advice.linked.items() if name not in failed}
        return advice._replace(linked=linked), files

    def _publish(self, path: Path, manifest: dict[str, Any], logs: list[Path]) -> None:
        assert self._claim is not None
        partial = folders.partial_of(path)
        for log in logs:
            checkpoint.sync(log)
        self._claim.check()
        checkpoint.write_manifest(partial, manifest)
        partial.rename(path)
        checkpoint.sync(path.parent)
        checkpoint.sync(self._directory)
        self._earlier = links.Earlier(path, manifest)
        self._claim.check()
        self._retention.prune(folders.folder_of(path))

    def close(self) -> None:
        """Finish writing. Collective."""
        self.background.close()
        self._group.free()
        self.snapshots.release()


def _raw(array: Any) -> checkpoint.Raw:
    return checkpoint.Raw(dtype_name(array), tuple(array.shape), array.nbytes, bits(array))


def _in_place(array: Any) -> checkpoint.Raw | checkpoint.InPlace:
    if array.nbytes <= _SMALL_BYTES:  # it may be sent to another rank
        return _raw(array)
    return checkpoint.InPlace(dtype_name(array), tuple(array.shape), array.nbytes, array)


def _write_files(
    folder: Path, rank: int, share: WriteShare, frozen: set[str], advice: links.LinkAdvice
) -> list[_File]:
    """Write a rank's file, and separate ones for arrays that later checkpoints may link to."""
    arrays = {key: raw for key, raw in share.arrays.items() if key not in advice.linked}
    known_frozen = []
    seen_unchanged = []
    for key in arrays:
        name = key
        if key in share.pieces:
            name, _ = share.pieces[key]
        if name in frozen and advice.unchanged.get(key, True):
            known_frozen.append(key)
        elif advice.unchanged.get(key, False):
            seen_unchanged.append(key)
    if arrays or share.changes:
        folder.mkdir(exist_ok=True)  # this node may have it cached as missing
    files = []
    for keys in known_frozen, seen_unchanged:
        nbytes = sum(arrays[key].nbytes for key in keys)
        if nbytes >= links.WORTH_A_FILE:
            unnamed = folder / f"shared-by-{rank}"
            checksum = checkpoint.write_part(unnamed, {key: arrays.pop(key) for key in keys}, {})
            path = unnamed.rename(folder / links.shared_name(checksum))
            files.append(_File(path.name, checksum, nbytes, keys))
    if arrays or share.changes or rank == 0:
        path = folder / checkpoint.part_name(rank)
        checksum = checkpoint.write_part(path, arrays, share.changes)
        nbytes = sum(raw.nbytes for raw in arrays.values())
        files.append(_File(path.name, checksum, nbytes, list(arrays)))
    return files


def _list_files(
    manifest: dict[str, Any],
    written: list[tuple[list[_File], list[Any]]],
    all_digests: list[dict[str, links.Digest]],
) -> None:
    """Add to the manifest each rank's files and pieces."""
    digests = {key: each.value for ranks in all_digests for key, each in ranks.items()}
    manifest.update(parts={}, places={}, contents={})
    for rank, (files, pieces) in enumerate(written):
        for file in files:
            manifest["parts"][file.name] = file.checksum
            if file.name != checkpoint.part_name(rank):
                manifest["places"].update(dict.fromkeys(file.keys, file.name))
            held = {key: digests[key] for key in file.keys}
            manifest["contents"][file.name] = {"nbytes": file.nbytes, "digests": held}
        for array, box in pieces:
            manifest["sharded"][array]["pieces"].append([rank, *box])
