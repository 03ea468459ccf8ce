"""Has worker processes do a builder's work. The loader's threads only wait for them."""

import copy
from typing import Any

import xxhash

from hpcload.comm.world import World
from hpcload.errors import ArgumentTypeError, HpcloadError
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.from_samples import FromSamples
from hpcload.loader.prefetch.processes.node_rows import NodeRows, places_of
from hpcload.loader.prefetch.processes.pickling import Part, mapped_files, pack
from hpcload.loader.prefetch.processes.pool import Pool
from hpcload.loader.prefetch.processes.rank_rows import RankRows
from hpcload.store.datasets.own_generators import global_generator, global_name
from hpcload.store.rows import Rows
from hpcload.store.schema import Name
from hpcload.store.store import Store


class InProcesses(Builder):
    """The workers last from pass to pass, unless the data set has changed or one has died."""

    def __init__(self, builder: FromSamples, count: int) -> None:
        self._builder, self._count, self.ragged = builder, count, builder.ragged
        self.pads = builder.pads
        self._found: frozenset[Name] = frozenset()
        self._pool: Pool | None = None
        self._digest: object = None
        self._pack()  # to refuse it now, on every rank

    def _pack(self) -> tuple[list[Part], list[Rows], list[int]]:
        """Return the builder, the rows that it may ask for, and the node memory that it maps."""
        stores: list[Rows] = []
        descriptors: set[int] = set()
        builder = copy.copy(self._builder)
        if isinstance(builder.data, Rows):  # whose rows come with each task
            stores.append(builder.data)
            builder.data = RankRows(0, len(builder.data))

        def special(value: Any) -> tuple[Any, ...] | None:
            name = global_name(value)
            if name is not None:  # a worker has its own, which a copy would not be
                return global_generator, (name,)
            if isinstance(value, Store):  # a worker has its rows, and no world
                state = {k: None if isinstance(x, World) else x for k, x in vars(value).items()}
                return object.__new__, (type(value),), state
            if not isinstance(value, Rows) or isinstance(value, RankRows):
                return mapped_files(value)
            if (places := places_of(value)) and not value.whole:
                return None  # a subset goes as it is, and its parent comes here next
            stores.append(value)
            if places:
                descriptors.update(at.descriptor for each in places.values() for at in each)
                return NodeRows, (len(stores) - 1, len(value), value.schema, places)
            return RankRows, (len(stores) - 1, len(value))

        try:
            return pack(builder, special), stores, sorted(descriptors)
        except Exception as error:
            raise ArgumentTypeError(
                "processes= pickles the data set, the transforms and collate, with the global "
                f"variables that they use, and that failed: {type(error).__name__}: {error}. Open "
                "files on first use, and refer to no World."
            ) from error

    def prepare(self) -> None:
        parts, stores, descriptors = self._pack()
        digest = [*map(xxhash.xxh3_128_digest, parts), *map(id, stores)]
        if self._pool is None or digest != self._digest or not self._pool.alive:
            self._pool, self._digest = Pool(self._count, parts, stores, descriptors), digest

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        if (pool := self._pool) is None:
            raise HpcloadError("The loader was closed during this pass. Begin another.")
        task = self._builder.task(epoch, position, seed, number)

        def finish() -> Any:
            reply = pool.make(task, self._found)
            if reply.error is not None:
                raise reply.error
            self._found |= reply.ragged
            return reply.batch

        return Work(0, lambda start, stop: None, finish, divisible=False)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()
