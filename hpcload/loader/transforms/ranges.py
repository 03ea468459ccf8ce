"""Transform and normalise a range of a field's rows in compiled code, with no Python for each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.kernels.gather import gather
from hpcload.loader.transforms.chains import Chain, thread_generator
from hpcload.loader.transforms.normalize import Tables, gather_for
from hpcload.loader.transforms.steps import Step
from hpcload.store.ragged import Ragged
from hpcload.store.schema import FieldInfo, Indices, Values, cuts

_IN_CACHE = 1 << 20  # bytes of intermediate results, so that the next stage finds them in cache


class RowError(Exception):
    """A transform failed at position `row` among the rows given. Its `__cause__` says why."""

    def __init__(self, row: int) -> None:
        self.row = row


class OtherShapeError(Exception):
    """The cause of an error about a result whose shape is not that of the others."""


class RangeTransform:
    """Runs a chain that `takes_whole`: first its fused built-in steps, then its Numba kernels.

    Call `probe` once, to learn the `form` of the results. Several threads may then call `run`.
    """

    form: FieldInfo
    _fused_form: FieldInfo  # of the results of the fused steps

    def __init__(self, chain: Chain) -> None:
        self._fused = chain.fused
        self._kernels = None
        if chain.rest:
            from hpcload.loader.transforms.jit import compile_chain

            self._kernels = compile_chain(tuple(map(_as_kernel, chain.rest)))

    def probe(self, table: Values, row: int, key: np.uint64) -> None:
        """Transform one row, and set `form` from the result."""
        thread_generator.key[0] = key
        if self._fused:
            result = self._fused.run(table[row], thread_generator.rng)[0]
            self._fused_form = FieldInfo.of(result.dtype, result.shape)
            table = result[None]
            row = 0
        if self._kernels:
            result = self._kernels[0](table, row, thread_generator.rng)
        self.form = FieldInfo.of(result.dtype, result.shape)

    def run(
        self, table: Values, rows: Indices, keys: Any, out: NDArray[Any], tables: Tables | None
    ) -> Indices:
        """Fill `out`, normalised by `tables`. Return each image's original height and width.

        Raises `RowError` for a row that fails.
        """
        sizes = np.zeros((len(rows), 2), np.int64)
        normalize = gather_for(self.form.dtype)
        if not self._kernels and (tables is None or normalize is gather):
            self._render(table, rows, keys, sizes, out, tables, 0)
            return sizes
        widest = max(self.form.width, 1)
        if self._fused:
            widest = max(widest, self._fused_form.width)
        step = max(_IN_CACHE // widest, 1)
        between = None  # the output of the fused steps
        if self._fused:
            between = self._fused_form.empty(step)
        unnormalized = None  # the output of the kernels
        if self._kernels and tables:
            unnormalized = self.form.empty(step)
        for start, stop in cuts(0, len(rows), step):
            part = slice(start, stop)
            count = stop - start
            source = table
            places = rows[part]
            if between is not None:
                self._render(table, places, keys[part], sizes[part], between[:count], None, start)
                source = between
                places = np.arange(count)
            if self._kernels:
                made = out[part]
                if unnormalized is not None:
                    made = unnormalized[:count]
                self._run_kernels(source, places, keys[part], made, start)
                source = made
                places = np.arange(count)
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
        assert self._fused is not None
        if not len(rows):
            return
        row = table[rows[0]]
        renderer = self._fused.renderer(row, thread_generator.rng)
        offsets = None
        if isinstance(table, Ragged):
            offsets = table.offsets
            table = table.values
        elif self._fused.decodes(row.ndim):  # files that are all of one length
            table = table[rows]
            rows = np.arange(len(rows))
            offsets = np.arange(len(rows) + 1) * len(row)
        room = self._fused_form.empty(1)
        try:
            if not renderer.many(table, offsets, rows, keys, sizes, room, out, tables):
                raise _other_shape(self._fused_form)
        except Exception as error:
            raise RowError(start + renderer.row) from error

    def _run_kernels(
        self, table: Any, rows: Indices, keys: Any, out: NDArray[Any], start: int
    ) -> None:
        assert self._kernels is not None
        at = np.zeros(1, np.int64)
        try:
            if not self._kernels[1](
                table, rows, keys, thread_generator.key, thread_generator.rng, out, at
            ):
                raise _other_shape(self.form)
        except Exception as error:
            raise RowError(start + int(at[0])) from error


def _as_kernel(transform: Any) -> Any:
    if isinstance(transform, Step):
        return transform.kernel
    return transform


def _other_shape(form: FieldInfo) -> DataError:
    error = DataError(f"its shape is not {form.shape}, as other samples' is.")
    error.__cause__ = OtherShapeError(form.shape)
    return error
