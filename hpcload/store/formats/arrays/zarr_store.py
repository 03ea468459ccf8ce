"""A store for the `zarr` library over a mount. Importing this imports that library."""

import asyncio
import builtins
import contextlib
import os
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from hpcload.store import storage
from hpcload.store.formats.listing import ZARR_MARKS
from hpcload.store.storage.threads import Threads

_METADATA = (*ZARR_MARKS, ".zattrs", ".zmetadata")
_AT_ONCE = 64


def _span(request: ByteRequest | None, size: int) -> tuple[int, int]:
    if request is None:
        return 0, size
    if isinstance(request, RangeByteRequest):
        return request.start, request.end
    if isinstance(request, OffsetByteRequest):
        return request.offset, size
    return max(size - request.suffix, 0), size


class SuppliedStore(Store):
    """A folder to read. The library calls it from the thread of its event loop."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, folder: str) -> None:
        super().__init__(read_only=True)
        self._folder = folder
        self._mount = storage.mount()
        self._threads = Threads("hpcload-zarr", _AT_ONCE)

    def __eq__(self, other: object) -> bool:
        return self is other

    def _read(self, key: str, request: ByteRequest | None) -> bytes | None:
        path = storage.join(self._folder, key)
        is_metadata = os.path.basename(key) in _METADATA
        if is_metadata and not storage.is_file(path):
            if path.endswith("/.zattrs") and storage.is_file(f"{os.path.dirname(path)}/.zarray"):
                storage.check_allowed(path)  # without its attributes, an array has other values
            return None
        try:
            version = storage.whole(path).version
        except (FileNotFoundError, NotADirectoryError):
            return None
        start, stop = _span(request, version.size)
        if not is_metadata:
            return bytes(self._mount.supply.read(storage.Extent(version, start, stop)))
        with storage.open_ranges(path) as file:
            return file.read()[start:stop]

    def _names(self, prefix: str) -> builtins.list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return [entry.name for entry in storage.entries(os.path.join(self._folder, prefix))]
        return []

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        with storage.mounted(self._mount):
            reading: Future[bytes | None] = self._threads.begin(self._read, key, byte_range)
        data = await asyncio.wrap_future(reading)
        if data is None:
            return None
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        with storage.mounted(self._mount):
            asking = self._threads.begin(storage.is_file, storage.join(self._folder, key))
        return await asyncio.wrap_future(asking)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        with storage.mounted(self._mount):
            listing = self._threads.begin(self._names, prefix)
        for name in await asyncio.wrap_future(listing):
            yield name

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError("Reading arrays lists one folder at a time.")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()
