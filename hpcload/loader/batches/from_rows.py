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

# The bytes of a batch below which handing it to other threads costs more than gathering it.
WORTH_SHARING = 1 << 21  # for Python threads
WORTH_QUEUEING = 1 << 17  # for the native threads of a `GatherQueue`


class _FieldGatherer:
    """Gathers one field of fixed shape into a batch, with its transforms and normalisation."""

    def __init__(
        self, name: Name, chain: Chain | None, normalizer: Normalizer | None, keep: int
    ) -> None:
        self.name = name
        self.chain = chain
        self.normalizer = normalizer
        self._keep = keep
        self.transform = None
        if chain:
            self.transform = RangeTransform(chain)
        self.gather: Callable[..., NDArray[Any]] = gather
        self.tables: Tables | None = None  # gather's last argument
        self.form: FieldInfo | None = None  # after the transforms

    def set_form(self, form: FieldInfo) -> None:
        """Prepare for rows of this shape and dtype, as they are after any transforms."""
        dtype = form.dtype
        if self.normalizer:
            self.tables = self.normalizer.tables(form.shape, form.dtype)
            self.gather = gather_for(form.dtype)
            dtype = np.dtype(np.float32)
        self.buffers = Buffers(form.shape, dtype, self._keep)
        self.form = form


class FromRows(Builder):
    """Gathers a field at a time. Each field reuses the buffers of up to `keep` batches."""

    def __init__(
        self,
        rows: Rows,
        chains: Sequence[Chain],
        normalizers: dict[Name, Normalizer],
        keep: int,
    ) -> None:
        self._rows = rows
        self._normalizers = normalizers
        self._fields: dict[Name, _FieldGatherer] = {}
        self._untransformed = not chains
        self.may_fail = bool(chains)
        by_field = {chain.field: chain for chain in chains}
        self.ragged = [k for k, form in rows.schema.items() if form.ragged and k not in by_field]
        self.row_bytes = 0
        self.even = not self.ragged
        for name, form in rows.schema.items():
            if name not in self.ragged:
                field = _FieldGatherer(name, by_field.get(name), normalizers.get(name), keep)
                self._fields[name] = field
                if field.chain is None:
                    field.set_form(form)
            elif name in normalizers:
                normalizers[name].tables(form.shape, form.dtype)  # to refuse a bad shape now
            if name in normalizers:
                self.row_bytes += 4 * math.prod(form.shape)
            else:
                self.row_bytes += form.width

    @property
    def only_copies(self) -> bool:
        """Whether the gather kernel alone can make a whole batch, from this node's memory."""
        is_local = self._rows.tables() is not None and not self._rows.remote
        return (
            is_local
            and self._untransformed
            and all(f.gather is gather for f in self._fields.values())
        )

    def copies(self) -> list[tuple[Any, ...]]:
        """Return the fields as a `GatherQueue` takes them."""
        tables: Any = self._rows.tables()
        return [(name, tables[name], f.buffers.take, f.tables) for name, f in self._fields.items()]

    def slots(self, epoch: Epoch, position: int) -> Any:
        """Return where a step's rows lie in this node's tables."""
        return self._rows.slots(epoch.share(position))

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        tables = self._rows.tables()
        if tables is None and self._untransformed and not self._normalizers:
            return self._rows.take(epoch.share(position))
        if tables is None or not self._untransformed or self._rows.remote:
            return super().build(epoch, position, seed, number)
        rows = self.slots(epoch, position)
        batch = {}
        count = len(rows)
        for name, field in self._fields.items():
            batch[name] = field.gather(tables[name], rows, field.buffers.take(count), field.tables)
        return batch

    def _probe(
        self, field: _FieldGatherer, table: Values, row: int, index: int, key: np.uint64
    ) -> None:
        """Learn a transformed field's shape and dtype from one sample."""
        assert field.transform is not None
        try:
            field.transform.probe(table, row, key)
        except Exception as error:
            raise sample_failure(self._rows, field.name, index, error) from error
        field.set_form(field.transform.form)

    def _check_masks(self, sizes: dict[Chain, Indices], indices: Indices) -> None:
        """Raise for the first mask whose height and width are not its image's."""
        for chain, mask_sizes in sizes.items():
            if chain.image is None:
                continue
            image_sizes = sizes[chain.image]
            different = np.flatnonzero((mask_sizes != image_sizes).any(1))
            if len(different):
                row = different[0]
                error = chain.misfit(mask_sizes[row].tolist(), image_sizes[row].tolist())
                raise sample_failure(self._rows, chain.field, indices[row], error)

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        drawn = epoch.draws(position)
        indices = epoch.samples_of(drawn)
        slots = self._rows.slots(indices)
        tables: Any
        if slots is None:  # the rows are not in this node's tables, so they are fetched first
            tables = self._rows.take(indices)
            rows = np.arange(len(indices))
        else:
            tables = self._rows.tables()
            rows = slots
        batch = dict(tables)
        todo = []
        for name, field in self._fields.items():
            if field.form is None and field.chain:
                if len(rows):
                    key = field.chain.keys(seed, number, drawn[:1])[0]
                    self._probe(field, tables[name], rows[0], indices[0], key)
                else:  # an empty share uses a sample of the global batch as its example
                    first = np.array([epoch.first_sample(position)])
                    example: Any = self._rows.take(first, False)
                    key = field.chain.keys(seed, number, first)[0]
                    self._probe(field, example[name], 0, first[0], key)
            if slots is not None or field.chain or field.normalizer:
                batch[name] = field.buffers.take(len(rows))
                todo.append(field)

        def run(start: int, stop: int) -> None:
            sizes = {}
            some = rows[start:stop]
            for field in todo:
                table = tables[field.name]
                out = batch[field.name][start:stop]
                if field.chain is None or field.transform is None:
                    field.gather(table, some, out, field.tables)
                    continue
                keys = field.chain.keys(seed, number, drawn[start:stop])
                try:
                    sizes[field.chain] = field.transform.run(table, some, keys, out, field.tables)
                except RowError as failure:
                    error = failure.__cause__ or failure
                    index = indices[start + failure.row]
                    raise sample_failure(self._rows, field.name, index, error) from error
            self._check_masks(sizes, indices[start:stop])

        def finish() -> Any:
            for name in self._normalizers.keys() - self._fields.keys():
                batch[name] = self._normalizers[name](batch[name])
            return batch

        divisible = not self._untransformed or len(rows) * self.row_bytes >= WORTH_SHARING
        return Work(len(rows), run, finish, divisible)
