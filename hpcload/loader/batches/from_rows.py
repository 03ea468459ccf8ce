"""Batches gathered from a store's arrays, with no Python for each sample."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.kernels.buffers import Buffers
from hpcload.kernels.gather import gather
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.order.epoch import Epoch
from hpcload.loader.transforms.chains import Chain, draws, keys_for
from hpcload.loader.transforms.normalize import Normalizer, Tables, gather_for
from hpcload.store.rows import Rows
from hpcload.store.samples import blame, failure
from hpcload.store.schema import FieldInfo, Indices, Name, cuts

# Bytes of a batch below which handing it over costs more than gathering it.
WORTH_SHARING = 1 << 21  # to threads that run Python
WORTH_QUEUEING = 1 << 17  # to threads that do not
_IN_CACHE = 1 << 20  # bytes between a transform and normalising


class _Field:
    """How one field of fixed shape gets from a table into a batch."""

    def __init__(self, name: Name, chain: Chain, normalizer: Normalizer | None, keep: int) -> None:
        self.name, self.normalizer, self._keep = name, normalizer, keep
        self.gather: Callable[..., NDArray[Any]] = gather
        self.tables: Tables | None = None  # gather's last argument
        self.form: FieldInfo | None = None  # after the transforms
        self.kernels = None
        if chain:
            from hpcload.loader.transforms.jit import compile_chain

            self.kernels = compile_chain(chain)

    def settle(self, form: FieldInfo) -> None:
        if self.normalizer:
            self.tables = self.normalizer.tables(form.shape, form.dtype)
            self.gather = gather_for(form.dtype)
        self.buffers = Buffers(
            form.shape, np.float32 if self.normalizer else form.dtype, self._keep
        )
        self.scratch = Buffers(form.shape, form.dtype, self._keep)
        self.form = form

    def probe(self, table: NDArray[Any], row: int, index: int, seed: int, number: int) -> None:
        assert self.kernels is not None
        draws.key[:] = keys_for(seed, number, self.name, np.array([index]))
        with blame(index):
            result = self.kernels[0](table, row, draws.rng)
        self.settle(FieldInfo.of(result.dtype, result.shape))

    def transform(
        self, table: NDArray[Any], rows: Indices, indices: Indices, keys: Any, out: NDArray[Any]
    ) -> None:
        assert self.kernels is not None and self.form is not None
        step, at = max(_IN_CACHE // max(self.form.width, 1), 1), np.zeros(1, np.int64)
        for start, stop in cuts(0, len(rows), step):
            part = slice(start, stop)
            made = self.scratch.take(stop - start) if self.normalizer else out[part]
            try:
                if not self.kernels[1](
                    table, rows[part], keys[part], draws.key, draws.rng, made, at
                ):
                    raise DataError(f"its shape is not {self.form.shape}, as other samples' is.")
            except Exception as error:
                raise failure(indices[start + at[0]], error) from error
            if self.normalizer:
                self.gather(made, np.arange(len(made)), out[part], self.tables)


class FromRows(Builder):
    """Gathers whole fields. `keep` is how many batches may be alive at once and still recycled."""

    def __init__(
        self,
        rows: Rows,
        chains: dict[Name | None, Chain],
        normalizers: dict[Name, Normalizer],
        keep: int,
    ) -> None:
        self._rows, self._normalizers = rows, normalizers
        self._fields: dict[Name, _Field] = {}
        self._plain = not chains
        self.row_bytes, self.even = 0, not any(f.ragged for f in rows.schema.values())
        for name, form in rows.schema.items():
            if name in normalizers and form.ragged:
                normalizers[name].tables(form.shape, form.dtype)
            if not form.ragged:
                field = _Field(name, chains.get(name, ()), normalizers.get(name), keep)
                self._fields[name] = field
                if field.kernels is None:
                    field.settle(form)
            self.row_bytes += 4 * math.prod(form.shape) if name in normalizers else form.width

    @property
    def only_copies(self) -> bool:
        """Whether the kernel makes a whole batch from this node's memory."""
        near = self._rows.tables() is not None and not self._rows.remote
        return near and self._plain and all(f.gather is gather for f in self._fields.values())

    def copies(self) -> list[tuple[Any, ...]]:
        """Return the fields as a `GatherQueue` takes them."""
        tables: Any = self._rows.tables()
        return [(name, tables[name], f.buffers.take, f.tables) for name, f in self._fields.items()]

    def slots(self, epoch: Epoch, position: int) -> Any:
        """Return where a step's rows lie in this node's tables."""
        return self._rows.slots(epoch.share(position))

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        if (tables := self._rows.tables()) is None or not self._plain or self._rows.remote:
            return super().build(epoch, position, seed, number)
        rows = self.slots(epoch, position)
        batch, count = {}, len(rows)
        for name, field in self._fields.items():
            batch[name] = field.gather(tables[name], rows, field.buffers.take(count), field.tables)
        return batch

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        indices = epoch.samples_of(drawn := epoch.draws(position))
        slots = self._rows.slots(indices)
        tables: Any = self._rows.take(indices) if slots is None else self._rows.tables()
        rows = np.arange(len(indices)) if slots is None else slots
        batch, todo = dict(tables), []
        for name, field in self._fields.items():
            if field.form is None and len(rows):
                field.probe(tables[name], rows[0], indices[0], seed, number)
            elif field.form is None:
                index = epoch.first_sample(position)
                example: Any = self._rows.take(np.array([index]), False)
                field.probe(example[name], 0, index, seed, number)
            if slots is not None or field.kernels or field.normalizer:
                batch[name] = field.buffers.take(len(rows))
                todo.append(field)

        def run(start: int, stop: int) -> None:
            for field in todo:
                table, out = tables[field.name], batch[field.name][start:stop]
                if field.kernels:
                    keys = keys_for(seed, number, field.name, drawn[start:stop])
                    field.transform(table, rows[start:stop], indices[start:stop], keys, out)
                else:
                    field.gather(table, rows[start:stop], out, field.tables)

        def finish() -> Any:
            for name in self._normalizers.keys() - self._fields.keys():
                batch[name] = self._normalizers[name](batch[name])
            return batch

        heavy = not self._plain or len(rows) * self.row_bytes >= WORTH_SHARING
        return Work(len(rows), run, finish, heavy)
