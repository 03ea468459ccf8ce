"""What the manual says of views and orders, in plain NumPy and with no import of hpcload."""

import collections
import itertools
from typing import NamedTuple

import numpy as np

LABEL_PAD = 99


class RefusedError(Exception):
    """The manual rules this out, and the library's error must match the pattern."""


class Table(NamedTuple):
    fields: dict  # of arrays, or of lists of arrays where ragged
    series: np.ndarray | None  # a window keeps to one number; None after a random split

    @property
    def n(self):
        return len(next(iter(self.fields.values())))

    @property
    def ragged(self):
        return [name for name, rows in self.fields.items() if isinstance(rows, list)]


def whole(fields):
    return Table(fields, np.zeros(len(next(iter(fields.values())))))


def pick(rows, at):
    return [rows[k] for k in at] if isinstance(rows, list) else rows[np.array(at, int)]


def take(table, at):
    return {name: pick(rows, at) for name, rows in table.fields.items()}


def _numbered(breaks, n):
    return np.cumsum([0, *breaks])[:n]


def subset(table, which):
    at = np.arange(table.n)[which]
    if table.series is None:
        return Table(take(table, at), None)
    step = which.step if isinstance(which, slice) else 1
    breaks = (np.diff(at) != step) | (np.diff(table.series[at]) != 0)
    return Table(take(table, at), _numbered(breaks, len(at)))


def check_split(table, parts, fractions, groups):
    """The parts are random, so the reference takes the library's if they are valid."""
    assert sorted(np.concatenate(parts)) == list(range(table.n))
    if groups is None:
        assert np.abs([len(part) for part in parts] - table.n * np.array(fractions)).max() <= 1
    else:
        assert not np.intersect1d(*(groups[part] for part in parts)).size
        assert all((np.diff(part) > 0).all() for part in parts)


def windows(table, fields, time, step, within, stride):
    if table.series is None:
        raise RefusedError("random split has no consecutive rows")
    groups = table.fields[within] if within else np.zeros(table.n)
    breaks = (np.diff(table.series) != 0) | (np.diff(groups) != 0)
    if time:
        if any((np.diff(table.fields[time][groups == each]) <= 0).any() for each in groups):
            raise RefusedError("times in 'time' must rise")
        breaks |= np.diff(table.fields[time]) > step
    series, anchors = _numbered(breaks, table.n), []
    reach = np.hstack([0, *(offsets for _, offsets in fields.values())])
    for number in np.unique(series):
        rows = np.flatnonzero(series == number)
        anchors += [row for row in rows if np.isin(row + reach, rows).all()][::stride]
    anchors = np.array(anchors, int)
    made = {
        name: pick(table.fields[source], np.add.outer(anchors, offsets))
        for name, (source, offsets) in fields.items()
    }
    return Table(made, series[anchors])


def _documents(table, name, separator):
    ending = [] if separator is None else [separator]
    if name in table.ragged or table.fields[name].ndim > 1:
        return [row.tolist() + ending for row in table.fields[name]]
    return [table.fields[name].tolist()]


def concatenated(table, name, length, overlap, separator):
    """Return each row's pieces."""
    documents = enumerate(_documents(table, name, separator))
    stream = [(k, token) for k, document in documents for token in document]
    starts = range(0, max(len(stream) - overlap, bool(stream)), length - overlap)
    rows = (itertools.groupby(stream[k : k + length], lambda pair: pair[0]) for k in starts)
    return [[[token for _, token in piece] for _, piece in row] for row in rows]


def best_fit(table, name, length, separator, found):
    """Return the pieces of the library's rows, if they are the documents, split only at need."""
    rows = [
        [tokens[segments == k].tolist() for k in range(1, segments.max() + 1)]
        for tokens, segments in zip(found[name], found["segments"], strict=True)
    ]
    documents = _documents(table, name, separator)
    due = [each[k : k + length] for each in documents for k in range(0, len(each), length)]
    assert all(rows) and sorted(itertools.chain(*rows)) == sorted(due)
    return rows


def packed(rows, name, dtype, length, pad):
    tokens = np.full((len(rows), length), pad, dtype)
    positions, segments = np.zeros((2, len(rows), length), np.int32)
    for k, pieces in enumerate(rows):
        used = sum(map(len, pieces))
        tokens[k, :used] = np.concatenate(pieces)
        positions[k, :used] = np.concatenate([np.arange(len(piece)) for piece in pieces])
        segments[k, :used] = np.repeat(1 + np.arange(len(pieces)), [*map(len, pieces)])
        positions[k, used:] = 0
    return whole({name: tokens, "positions": positions, "segments": segments})


def labels_of(tokens):
    return tokens ^ 32  # letters stay letters, which every format can hold


def with_labels(table):
    """Add what packing makes of the labels, which are cut as the tokens are."""
    fields = table.fields
    labels = np.where(fields["segments"] > 0, labels_of(fields["doc"]), LABEL_PAD)
    return whole(fields | {"labels": labels})


def mixed(tables):
    fields = {}
    for name in tables[0].fields:
        parts = [table.fields[name] for table in tables]
        fields[name] = [*itertools.chain(*parts)] if name in tables[0].ragged else np.concat(parts)
    return whole(fields | {"source": np.repeat(range(len(tables)), [t.n for t in tables])})


def check_options(table, options, is_mixture):
    shuffle, given = options["shuffle"], {k for k, value in options.items() if value is not None}
    causes = []
    if options["pad"] and "cost" in given:
        causes.append("pad=True gives all shares one size, and cost=")
    if is_mixture and "weights" in given:
        causes.append("mixture sets the order, so weights= cannot")
    if (is_mixture and shuffle == "local") or ("weights" in given and shuffle is not True):
        causes.append(f'sets the order, so shuffle="?{shuffle}"? cannot')
    if "cost" in given and shuffle == "local":
        causes.append('cost= moves samples between ranks, which shuffle="local"')
    if "weights" in given and not options["weights"].any():
        causes.append("weights are all 0")
    if options["pad"] and table.ragged:
        causes.append("pad=True.*ragged")
    if causes:
        raise RefusedError("|".join(causes))  # the manual does not say which comes first


def check_passes(drawn, n, shuffle):
    """No row comes again until all have come."""
    passes = [list(drawn[k : k + n]) for k in range(0, len(drawn), n or 1)]
    for rows in passes:
        assert len(set(rows)) == len(rows) and set(rows) <= set(range(n))
        assert len(rows) < 20 or (rows == sorted(rows)) != bool(shuffle)
        assert shuffle or rows == list(range(len(rows)))
    assert not shuffle or n < 20 or len(passes) < 2 or passes[0] != passes[1]


def check_mixture(drawn, sources, weights, shuffle):
    for k, weight in enumerate(weights):
        rows, chosen = np.flatnonzero(sources == k), sources[drawn] == k
        ahead = np.cumsum([0, *(chosen - weight / sum(weights))])
        assert np.ptp(ahead) < 4 and (weight or not chosen.any())
        check_passes(drawn[chosen] - np.sum(sources < k), len(rows), shuffle)


def global_batches(epochs, sizes, drop_last, is_mixture):
    """Cut the orders of an unbroken run into (epoch, samples), with each step's size in turn."""
    stream, size = collections.deque(np.concatenate(epochs).tolist()), next(sizes)
    for epoch, order in enumerate(epochs):
        left = len(order)
        if not is_mixture:  # whose next epoch begins with what drop_last has left
            stream = collections.deque(order.tolist())
        while left >= (size if drop_last else 1):
            yield epoch, sorted(stream.popleft() for _ in range(min(size, left)))
            left, size = max(left - size, 0), next(sizes)
