"""The members of a ustar, GNU or pax archive. `tarfile` takes minutes over a million of them."""

import os
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from hpcload.errors import DataError
from hpcload.store import progress

HEAD_BYTES = 64
_BLOCK = 512
_END = bytes(_BLOCK)
_CHECKSUM = slice(148, 156)
_BLANK_CHECKSUM = 8 * ord(" ")
_MOST_EXTENDED = 1 << 24  # bytes of a long name or of a member's attributes
_TAIL_BYTES = 1 << 20
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_LONG = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_NO_CONTENTS = (tarfile.DIRTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)


class Member(NamedTuple):
    """A file, where its contents lie, and their first `HEAD_BYTES`; or else a hard `link`."""

    name: bytes
    start: int
    stop: int
    head: bytes
    link: bytes | None = None


def _damaged(at: int) -> DataError:
    return DataError(f"it is truncated or damaged at byte {at:,}.")


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _size(header: bytes, at: int) -> int:
    """Return the size of a member. Raises DataError if its header is damaged."""
    stated = header[_CHECKSUM]
    try:
        size = int(header[124:136].rstrip(b"\0 "), 8)
        checksum = sum(header) - sum(stated) + _BLANK_CHECKSUM
        if int(stated.rstrip(b"\0 "), 8) == checksum and size >= 0 and len(header) == _BLOCK:
            return size
    except ValueError:
        pass
    try:  # sizes in base 256 and signed checksums
        size = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape").size
    except tarfile.HeaderError:
        raise _damaged(at) from None
    if size < 0:
        raise _damaged(at)
    return size


def following(header: bytes, at: int) -> int | None:
    """Return where the next header would lie, or None if these bytes are no header."""
    try:
        size = _size(header, at)
    except DataError:
        return None
    return at + _BLOCK + size + -size % _BLOCK


def _pax_records(data: bytes, at: int) -> dict[bytes, bytes]:
    """Parse records such as "12 path=a.b\\n", each of which begins with its length."""
    records = {}
    start = 0
    while start < len(data) and data[start]:
        digits = data[start : start + 21].partition(b" ")[0]
        if not digits.isdigit():
            raise _damaged(at)
        stop = start + int(digits)
        key, equals, value = data[start + len(digits) + 1 : stop].partition(b"=")
        if not equals or not value.endswith(b"\n"):
            raise _damaged(at)
        records[key] = value[:-1]
        start = stop
    return records


def _extension(file: IO[bytes], kind: bytes, size: int, at: int) -> dict[bytes, bytes]:
    """Return what an extended header says of the next member."""
    if size > _MOST_EXTENDED:
        raise _damaged(at)
    data = file.read(size)
    if kind in _LONG:
        return {_LONG[kind]: _text(data)}
    return _pax_records(data, at)


def _name(header: bytes, extended: dict[bytes, bytes]) -> bytes:
    if b"path" in extended:
        return extended[b"path"]
    name = _text(header[:100])
    if header[345] and header[257:265] != tarfile.GNU_MAGIC:  # GNU keeps times there
        return _text(header[345:500]) + b"/" + name
    return name


def _refuse_unreadable(name: bytes, kind: bytes, extended: dict[bytes, bytes]) -> None:
    is_sparse = bool(extended) and any(key.startswith(b"GNU.sparse.") for key in extended)
    if is_sparse or kind in (tarfile.SYMTYPE, tarfile.GNUTYPE_SPARSE):
        raise DataError(
            f"{os.fsdecode(name)} is a symbolic link or a sparse file. Make the archive "
            "with --dereference, and without --sparse."
        )


def _check_end(file: IO[bytes], at: int, compressed: bool) -> None:
    """Refuse members beyond an empty block, which other readers silently drop."""
    tail = file.read(_TAIL_BYTES)
    first = (len(tail) - len(tail.lstrip(b"\0"))) // _BLOCK * _BLOCK
    if any(tail[:_BLOCK]):
        raise _damaged(at)
    if tail[first + 257 : first + 262] == b"ustar":
        raise DataError(
            f"it has members beyond its end at byte {at:,}. It is damaged, or was joined with cat: "
            "open the archives as parts, or join them with `tar --concatenate`."
        )
    while compressed and file.read(_TAIL_BYTES):  # gzip tests its CRC at the very end
        pass


def _entries(file: IO[bytes], compressed: bool) -> Iterator[Member]:
    """Yield the files and hard links. The caller may move `file` in between."""
    extended: dict[bytes, bytes] = {}
    at = 0
    while True:
        progress.beat()
        file.seek(at)
        header = file.read(_BLOCK)
        if header == _END and not extended:
            _check_end(file, at, compressed)
            return
        size = _size(header, at)
        kind = header[156:157]
        start = at + _BLOCK
        if kind in _PAX or kind in _LONG:
            extended |= _extension(file, kind, size, at)
        else:
            name = _name(header, extended)
            _refuse_unreadable(name, kind, extended)
            if b"size" in extended:
                if not extended[b"size"].isdigit():
                    raise _damaged(at)
                size = int(extended[b"size"])
            if kind == tarfile.LNKTYPE:
                size = 0
                yield Member(name, 0, 0, b"", extended.get(b"linkpath") or _text(header[157:257]))
            elif kind in _NO_CONTENTS or (kind == tarfile.AREGTYPE and name.endswith(b"/")):
                size = 0
            elif kind in _FILES:
                yield Member(name, start, start + size, file.read(min(size, HEAD_BYTES)))
            extended = {}
        at = start + size + -size % _BLOCK


def members(file: IO[bytes], compressed: bool) -> Iterator[Member]:
    """Yield each file in order, a hard link with the contents of its target."""
    targets: dict[bytes, Member | None] | None = None  # found by a second pass, at the first link
    for count, member in enumerate(_entries(file, compressed)):
        if member.link is not None:
            if targets is None:
                targets = _link_targets(file, compressed, count)
            target = targets[member.link]
            if target is None:
                raise DataError(f"{os.fsdecode(member.name)} links to a file that it lacks.")
            member = target._replace(name=member.name)
        if targets is not None and member.name in targets:
            targets[member.name] = member
        yield member


def _link_targets(file: IO[bytes], compressed: bool, count: int) -> dict[bytes, Member | None]:
    """Return the names that links lead to, each with its member if among the first `count`."""
    targets: dict[bytes, Member | None] = {}
    for member in _entries(file, compressed):
        if member.link is not None:
            targets[member.link] = None
    for _, member in zip(range(count), _entries(file, compressed), strict=False):
        if member.name in targets:
            targets[member.name] = member
    return targets
