"""Several stores end to end, and the shares in which a loader is to draw on them."""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from hpcload.errors import ArgumentError, ArgumentTypeError, amount, integer
from hpcload.store.mixed_rows import SOURCE, MixedRows, hashed_rows
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Blend, Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values, runs_of
from hpcload.store.views.common_fields import CommonFields

_MOST_SAMPLES = 2**48  # an epoch: the interleaving counts in float64
# Mixtures whose source codes no resume has set: see `MixedRows.code_sources`.
_unresumed: "weakref.WeakSet[Mixture]" = weakref.WeakSet()


def _shares(sources: Mapping[str, Rows], weights: Any) -> tuple[float, ...]:
    """Check the weights, and return them in the order of `sources`, with a sum of 1."""
    if not isinstance(weights, Mapping):
        raise ArgumentTypeError(f"weights must be a dict by source, not {type(weights).__name__}.")
    odd = [name for name in (*sources, *weights) if (name in sources) != (name in weights)]
    if odd:
        raise ArgumentError(
            f"sources and weights need the same names, but only one has {odd[0]!r}. To leave a "
            "source out, give it the weight 0."
        )
    given = [amount(f"The weight of {name!r}", weights[name], zero=True) for name in sources]
    most = max(given)
    if not most:
        raise ArgumentError("The weights are all 0. Some source needs one above 0.")
    for (name, rows), weight in zip(sources.items(), given, strict=True):
        if weight and not len(rows):
            raise ArgumentError(f"Source {name!r} is empty, so its weight must be 0, not {weight}.")
    total = math.fsum(weight / most for weight in given)
    return tuple(weight / most / total for weight in given)


class Mixture(MixedRows):
    """The rows of `sources` in turn, each with the code of its source."""

    def __init__(self, sources: Mapping[str, Rows], weights: Any, samples: int | None) -> None:
        for rows in sources.values():
            rows.check_unmixed()
        self._common = CommonFields(sources)
        if SOURCE in self._common.schema:
            raise ArgumentError(
                f"mix adds the field {SOURCE!r}, which {next(iter(sources))!r} has. Leave it out."
            )
        self._sources = tuple(sources.values())
        self._bounds = offsets_of([len(rows) for rows in self._sources])
        shares = _shares(sources, weights)
        if samples is None:
            samples = len(self)
        samples = integer("samples", samples, 1, _MOST_SAMPLES)
        self.blend = Blend(tuple(sources), self._sources, shares, samples)
        self.schema = {
            **self._common.schema,
            SOURCE: FieldInfo(np.dtype(np.int64), (), categories=tuple(sources)),
        }
        self._codes = np.arange(len(self._sources))
        _unresumed.add(self)
        self.shards = self._sources[0].shards
        self.remote = any(rows.remote for rows in self._sources)
        self._name = xxhash.xxh3_64_hexdigest(repr((self.blend, self._bounds.tolist())).encode())

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __repr__(self) -> str:
        return f"a mixture of {len(self._sources):,} sources, with names and weights {self._name}"

    def _numbers(self, indices: Indices) -> Indices:
        """Return the number of each row's source."""
        return self._bounds.searchsorted(indices, "right") - 1

    def _parts(self, indices: Indices) -> Iterator[tuple[Rows, Indices, Indices]]:
        """Yield each source that has some of `indices`, with their positions and its own rows."""
        for k, chosen in runs_of(self._numbers(indices)):
            yield self._sources[k], chosen, indices[chosen] - self._bounds[k]

    @property
    def ahead_bytes(self) -> int:
        """The smallest budget above 0 among the sources, since one may get nearly all rows."""
        return min(filter(None, (rows.ahead_bytes for rows in self._sources)), default=0)

    def expect(self, indices: Indices, names: Sequence[Name] | None = None) -> int:
        if names is None:
            names = list(self.schema)
        own = [name for name in names if name != SOURCE]
        parts = self._parts(indices)
        return sum(rows.expect(some, own) for rows, _, some in parts if rows.ahead_bytes)

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        if names is None:
            names = list(self.schema)
        own = [name for name in names if name != SOURCE]
        numbers = self._numbers(indices)
        runs = list(runs_of(numbers))
        if len(runs) > 1 and not any(self.schema[name].ragged for name in own):
            taken = self._take_in_place(indices, runs, own, counted)
        else:
            taken = self._take_and_merge(indices, runs, own, counted)
        taken[SOURCE] = self._codes[numbers]
        return {name: taken[name] for name in names}

    def _take_in_place(
        self, indices: Indices, runs: list[tuple[int, Indices]], names: list[Name], counted: bool
    ) -> dict[Name, Values]:
        out = {name: self.schema[name].empty(len(indices)) for name in names}
        for number, chosen in runs:
            own = indices[chosen] - self._bounds[number]
            self._sources[number].take_into(out, chosen, own, counted)
            for name in out.keys() & self._common.renumbered_fields(number):
                out[name][chosen] = self._common.renumber(number, name, out[name][chosen])
        return dict(out)

    def _take_and_merge(
        self, indices: Indices, runs: list[tuple[int, Indices]], names: list[Name], counted: bool
    ) -> dict[Name, Values]:
        pieces: dict[Name, list[tuple[Indices, Values]]] = {name: [] for name in names}
        for number, chosen in runs:
            own = indices[chosen] - self._bounds[number]
            for name, rows in self._sources[number].take(own, counted, names).items():
                pieces[name].append((chosen, self._common.renumber(number, name, rows)))
        return {name: self.schema[name].merge(pieces[name], len(indices)) for name in names}

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        if indices is None:
            return np.concatenate([rows.lengths(name) for rows in self._sources])
        lengths = np.empty_like(indices)
        for rows, chosen, some in self._parts(indices):
            lengths[chosen] = rows.lengths(name, some)
        return lengths

    def owners(self, indices: Indices) -> Indices:
        owners = np.empty_like(indices)
        for rows, chosen, some in self._parts(indices):
            owners[chosen] = rows.owners(some)
        return owners

    def sample_name(self, name: Name, index: int) -> str | None:
        if name == SOURCE:
            return None
        rows, _, some = next(self._parts(np.array([index])))
        return rows.sample_name(name, int(some[0]))

    def code_sources(self, names: tuple[str, ...]) -> bool:
        _unresumed.discard(self)
        for other in list(_unresumed):
            if other.blend.names == self.blend.names:
                other._take_codes(names)  # noqa: SLF001 - of this class
        return self._take_codes(names)

    def _take_codes(self, names: tuple[str, ...]) -> bool:
        code_of = {name: code for code, name in enumerate(names)}
        codes = np.array([code_of[name] for name in self.blend.names])
        has_moved = not np.array_equal(codes, self._codes)
        self._codes = codes
        self.schema = {**self.schema, SOURCE: self.schema[SOURCE]._replace(categories=names)}
        return has_moved

    def renumbered_fields(self, number: int) -> list[Name]:
        return self._common.renumbered_fields(number)

    def source_fingerprints(self) -> list[str]:
        levels = hashed_rows(len(self._sources)).bit_length()
        return [self._source_fingerprint(k, levels) for k in range(len(self._sources))]

    def _source_fingerprint(self, number: int, levels: int) -> str:
        rows = self._sources[number]
        names = sorted(rows.schema, key=str)
        digest = xxhash.xxh32(rows.parameters.encode())
        for name in names:
            info = rows.schema[name]
            digest.update(f"{name}:{info.dtype.str}:{info.shape}:{info.ragged};".encode())
        if not len(rows):
            return digest.hexdigest()
        chain = ""
        for level in range(levels):
            parts = 2**level
            steps = range(1, parts, 2) if level else range(2)
            indices = np.array([step * (len(rows) - 1) // parts for step in steps])
            # With the mixture's codes, which stay when a source is given a longer list of names.
            taken = self.take(self._bounds[number] + indices, counted=False, names=names)
            for name in names:
                encoded = rows.schema[name].to_bytes(taken[name])
                digest.update(np.diff(encoded.offsets).astype("<i8").data)
                digest.update(encoded.values.data)
            chain += digest.hexdigest()
        return chain
