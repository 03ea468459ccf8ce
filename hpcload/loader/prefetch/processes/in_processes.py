"""A builder that has worker processes do another's work. Its callers only wait for them."""

import copy
from typing import Any

import xxhash

from hpcload.comm.world import World
from hpcload.errors import ArgumentTypeError, HpcloadError
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.from_samples import FromSamples
from hpcload.loader.prefetch.processes.node_rows import NodeRows, places_of
from hpcload.loader.prefetch.processes.pickling import mapped_files, pack
from hpcload.loader.prefetch.processes.pool import Pool
from hpcload.loader.prefetch.processes.rank_rows import RankRows
from hpcload.store.datasets.own_generators import global_generator, global_name
from hpcload.store.rows import Rows
from hpcload.store.schema import Name
from hpcload.store.store import Store


class _Substitutes:
    """Replaces the objects that must not be copied into a worker, and lists what those need."""

    def __init__(self) -> None:
        self.stores: list[Rows] = []  # that a worker may ask for, by their place here
        self.descriptors: set[int] = set()  # of the node's shared memory, which a worker maps

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """Do as `__reduce__` does, or return None to have the object pickled as usual."""
        name = global_name(value)
        if name is not None:  # the worker must use its own global generator, and not a copy
            return global_generator, (name,)
        if isinstance(value, Store):
            state = {k: None if isinstance(x, World) else x for k, x in vars(value).items()}
            return object.__new__, (type(value),), state
        if isinstance(value, Rows) and not isinstance(value, RankRows):
            return self._reduce_rows(value)
        return mapped_files(value)

    def _reduce_rows(self, rows: Rows) -> tuple[Any, ...] | None:
        places = places_of(rows)
        if places and not rows.whole:
            return None  # a subset is pickled as it is, and its parent comes here next
        number = len(self.stores)
        self.stores.append(rows)
        if not places:
            return RankRows, (number, len(rows))
        for arrays in places.values():
            self.descriptors.update(array.descriptor for array in arrays)
        return NodeRows, (number, len(rows), rows.schema, places)


class InProcesses(Builder):
    """The workers last from pass to pass, unless the data set has changed or one has died."""

    def __init__(self, builder: FromSamples, count: int) -> None:
        self.ragged = builder.ragged
        self.pads = builder.pads
        self._builder = builder
        self._count = count
        self._found_ragged: frozenset[Name] = frozenset()  # by any worker, which all must follow
        self._pool: Pool | None = None
        self._digest: object = None  # of the pickle that the pool's workers have
        self._pickle()  # so that a failure is raised now, on every rank

    def _pickle(self) -> tuple[list[memoryview], _Substitutes]:
        builder = copy.copy(self._builder)
        substitutes = _Substitutes()
        if isinstance(builder.data, Rows):  # whose rows come with each task
            substitutes.stores.append(builder.data)
            builder.data = RankRows(0, len(builder.data))
        try:
            return pack(builder, substitutes.reduce), substitutes
        except Exception as error:
            raise ArgumentTypeError(
                "processes= pickles the data set, the transforms and collate, with the global "
                f"variables that they use, and that failed: {type(error).__name__}: {error}. Open "
                "files on first use, and refer to no World."
            ) from error

    def prepare(self) -> None:
        buffers, substitutes = self._pickle()
        digest = [*map(xxhash.xxh3_128_digest, buffers), *map(id, substitutes.stores)]
        if self._pool is None or digest != self._digest or not self._pool.alive:
            descriptors = sorted(substitutes.descriptors)
            self._pool = Pool(self._count, buffers, substitutes.stores, descriptors)
            self._digest = digest

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        pool = self._pool
        if pool is None:
            raise HpcloadError("The loader was closed during this pass. Begin another.")
        task = self._builder.task(epoch, position, seed, number)

        def finish() -> Any:
            reply = pool.make(task, self._found_ragged)
            if reply.error is not None:
                raise reply.error
            self._found_ragged |= reply.ragged
            return reply.batch

        return Work(0, lambda start, stop: None, finish, divisible=False)

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool is not None:
            pool.close()
