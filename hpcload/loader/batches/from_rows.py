"""Batches gathered from a store's arrays, with no Python for each sample."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels.buffers import Buffers
from hpcload.kernels.gather import gather
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.faults import sample_failure
from hpcload.loader.transforms.chains import Chain
from hpcload.loader.transforms.normalize import Normalizer, Tables, gather_for
from hpcload.loader.transforms.ranges import RangeTransform, RowError
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values

# Bytes of a batch below which handing it over costs more than gathering it.
WORTH_SHARING = 1 << 21  # to threads that run Python
WORTH_QUEUEING = 1 << 17  # to threads that do not


class _Field:
    """How one field of fixed shape gets from a table into a batch."""

    def __init__(
        self, name: Name, chain: Chain | None, normalizer: Normalizer | None, keep: int
    ) -> None:
        self.name, self.chain, self.normalizer, self._keep = name, chain, normalizer, keep
        self.transform = RangeTransform(chain) if chain else None
        self.gather: Callable[..., NDArray[Any]] = gather
        self.tables: Tables | None = None  # gather's last argument
        self.form: FieldInfo | None = None  # after the transforms

    def settle(self, form: FieldInfo) -> None:
        if self.normalizer:
            self.tables = self.normalizer.tables(form.shape, form.dtype)
            self.gather = gather_for(form.dtype)
        self.buffers = Buffers(
            form.shape, np.float32 if self.normalizer else form.dtype, self._keep
        )
        self.form = form


class FromRows(Builder):
    """Gathers whole fields. `keep` is how many batches may be alive at once and still recycled."""

    def __init__(
        self,
        rows: Rows,
        chains: Sequence[Chain],
        normalizers: dict[Name, Normalizer],
        keep: int,
    ) -> None:
        self._rows, self._normalizers = rows, normalizers
        self._fields: dict[Name, _Field] = {}
        self._plain = not chains
        self.may_fail = bool(chains)
        by_field = {chain.field: chain for chain in chains}
        self.ragged = [k for k, form in rows.schema.items() if form.ragged and k not in by_field]
        self.row_bytes, self.even = 0, not self.ragged
        for name, form in rows.schema.items():
            if name not in self.ragged:
                field = _Field(name, by_field.get(name), normalizers.get(name), keep)
                self._fields[name] = field
                if field.chain is None:
                    field.settle(form)
            elif name in normalizers:
                normalizers[name].tables(form.shape, form.dtype)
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

    def _probe(self, field: _Field, table: Values, row: int, index: int, key: np.uint64) -> None:
        assert field.chain is not None and field.transform is not None
        try:
            field.transform.probe(table, row, key)
        except Exception as error:
            raise sample_failure(self._rows, field.name, index, error) from error
        field.settle(field.transform.form)

    def _check_masks(self, sizes: dict[Chain, Indices], indices: Indices) -> None:
        for chain, own in sizes.items():
            if chain.image and len(odd := np.flatnonzero((own != sizes[chain.image]).any(1))):
                error = chain.misfit(own[odd[0]].tolist(), sizes[chain.image][odd[0]].tolist())
                raise sample_failure(self._rows, chain.field, indices[odd[0]], error)

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        indices = epoch.samples_of(drawn := epoch.draws(position))
        slots = self._rows.slots(indices)
        tables: Any = self._rows.take(indices) if slots is None else self._rows.tables()
        rows = np.arange(len(indices)) if slots is None else slots
        batch, todo = dict(tables), []
        for name, field in self._fields.items():
            if field.form is None and field.chain and len(rows):
                key = field.chain.keys(seed, number, drawn[:1])[0]
                self._probe(field, tables[name], rows[0], indices[0], key)
            elif field.form is None and field.chain:
                first = np.array([epoch.first_sample(position)])
                example: Any = self._rows.take(first, False)
                key = field.chain.keys(seed, number, first)[0]
                self._probe(field, example[name], 0, first[0], key)
            if slots is not None or field.chain or field.normalizer:
                batch[name] = field.buffers.take(len(rows))
                todo.append(field)

        def run(start: int, stop: int) -> None:
            sizes, some = {}, rows[start:stop]
            for field in todo:
                table, out = tables[field.name], batch[field.name][start:stop]
                if field.chain is None or field.transform is None:
                    field.gather(table, some, out, field.tables)
                    continue
                keys = field.chain.keys(seed, number, drawn[start:stop])
                try:
                    sizes[field.chain] = field.transform.run(table, some, keys, out, field.tables)
                except RowError as at:
                    error, index = at.__cause__ or at, indices[start + at.row]
                    raise sample_failure(self._rows, field.name, index, error) from error
            self._check_masks(sizes, indices[start:stop])

        def finish() -> Any:
            for name in self._normalizers.keys() - self._fields.keys():
                batch[name] = self._normalizers[name](batch[name])
            return batch

        heavy = not self._plain or len(rows) * self.row_bytes >= WORTH_SHARING
        return Work(len(rows), run, finish, heavy)
