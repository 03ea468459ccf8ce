"""Run a field's chain over a range of rows, with no Python for each, and normalise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.kernels.gather import gather
from hpcload.loader.transforms.chains import Chain, draws
from hpcload.loader.transforms.normalize import Tables, gather_for
from hpcload.loader.transforms.steps import Step
from hpcload.store.ragged import Ragged
from hpcload.store.schema import FieldInfo, Indices, Values, cuts

_IN_CACHE = 1 << 20  # bytes between one stage and the next


class RowError(Exception):
    """Its cause arose at this one of the rows that were given."""

    def __init__(self, row: int) -> None:
        self.row = row


class OtherShapeError(Exception):
    """The cause of an error about a result whose shape is not that of the others."""


class RangeTransform:
    """A chain that `takes_whole`. It learns the `form` of its results from `probe`."""

    form: FieldInfo
    _planned: FieldInfo  # after the built-in steps that come first

    def __init__(self, chain: Chain) -> None:
        self._plan, self._kernels = chain.plan, None
        if chain.rest:
            from hpcload.loader.transforms.jit import compile_chain

            self._kernels = compile_chain(
                tuple(each.kernel if isinstance(each, Step) else each for each in chain.rest)
            )

    def probe(self, table: Values, row: int, key: np.uint64) -> None:
        """Transform one row."""
        draws.key[0] = key
        if self._plan:
            result = self._plan.run(table[row], draws.rng)[0]
            self._planned = FieldInfo.of(result.dtype, result.shape)
            table, row = result[None], 0
        if self._kernels:
            result = self._kernels[0](table, row, draws.rng)
        self.form = FieldInfo.of(result.dtype, result.shape)

    def run(
        self, table: Values, rows: Indices, keys: Any, out: NDArray[Any], tables: Tables | None
    ) -> Indices:
        """Fill `out`, normalised by `tables`. Return the heights and widths that the plan met."""
        sizes, normalize = np.zeros((len(rows), 2), np.int64), gather_for(self.form.dtype)
        if not self._kernels and (tables is None or normalize is gather):
            self._render(table, rows, keys, sizes, out, tables, 0)
            return sizes
        widest = max(self.form.width, self._planned.width if self._plan else 0, 1)
        step = max(_IN_CACHE // widest, 1)
        between = self._planned.empty(step) if self._plan else None
        last = self.form.empty(step) if self._kernels and tables else None
        for start, stop in cuts(0, len(rows), step):
            part, count = slice(start, stop), stop - start
            source, places = table, rows[part]
            if between is not None:
                self._render(table, places, keys[part], sizes[part], between[:count], None, start)
                source, places = between, np.arange(count)
            if self._kernels:
                made = out[part] if last is None else last[:count]
                self._compute(source, places, keys[part], made, start)
                source, places = made, np.arange(count)
            if tables:
                normalize(source, places, out[part], tables)
        return sizes

    def _render(
        self,
        table: Any,
        rows: Indices,
        keys: Any,
        sizes: Indices,
        out: NDArray[Any],
        tables: Tables | None,
        start: int,
    ) -> None:
        assert self._plan is not None
        if not len(rows):
            return
        renderer, offsets = self._plan.renderer(row := table[rows[0]], draws.rng), None
        if isinstance(table, Ragged):
            table, offsets = table.values, table.offsets
        elif self._plan.decodes(row.ndim):  # files that are all of one length
            table, rows = table[rows], np.arange(len(rows))
            offsets = np.arange(len(rows) + 1) * len(row)
        room = self._planned.empty(1)
        try:
            if not renderer.many(table, offsets, rows, keys, sizes, room, out, tables):
                raise _other_shape(self._planned)
        except Exception as error:
            raise RowError(start + renderer.row) from error

    def _compute(self, table: Any, rows: Indices, keys: Any, out: NDArray[Any], start: int) -> None:
        assert self._kernels is not None
        at = np.zeros(1, np.int64)
        try:
            if not self._kernels[1](table, rows, keys, draws.key, draws.rng, out, at):
                raise _other_shape(self.form)
        except Exception as error:
            raise RowError(start + int(at[0])) from error


def _other_shape(form: FieldInfo) -> DataError:
    error = DataError(f"its shape is not {form.shape}, as other samples' is.")
    error.__cause__ = OtherShapeError(form.shape)
    return error
