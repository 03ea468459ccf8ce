"""Find the lists, arrays and frames in a data set that may decide which sample an index means.

`agreement.check_same` calls `tables` on each rank. It walks the attributes, and never indexes the
user's own class.
"""

import collections
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcload.kernels.permutation import Permutation
from hpcload.store.datasets.excerpt import Excerpt, excerpt
from hpcload.store.rows import Rows
from hpcload.trees import arrays
from hpcload.trees.objects import attributes, package_of

_ROWS = 32  # of a table
_MOST_TABLES = 128
_MOST_OBJECTS = 2048
_MOST_PARTS = 64  # of a ConcatDataset or a dict
_MACHINERY = {"logging", "mpi4py", "multiprocessing", "threading"}


class Table(NamedTuple):
    """A sequence, known by a `digest` of all of it or by some `rows`."""

    length: int
    is_data: bool  # whether the samples surely follow it: no code of the user's lies between
    digest: str | None = None
    rows: Excerpt | None = None


class _Found(NamedTuple):
    path: str
    value: Any
    is_data: bool


def probes(length: int, count: int) -> list[int]:
    """Return `count` places in a sequence, in no pattern that a data set might share."""
    if not length:
        return []
    return sorted(Permutation(length)[: min(count, length)].tolist())


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _rows(value: Any) -> dict[int, Any] | None:
    """Return some rows, if `value` is a sequence that gives them without the user's code."""
    if type(value) in (list, tuple, range) or (arrays.is_array(value) and value.ndim):
        return {k: value[k] for k in probes(len(value), _ROWS)}
    is_pandas = _is(value, "pandas", "DataFrame") or _is(value, "pandas", "Series")
    is_arrow = _is(value, "pyarrow", "Table") or _is(value, "pyarrow", "ChunkedArray")
    if not (is_pandas or is_arrow or _is(value, "datasets", "Dataset")):
        return None
    places = probes(len(value), _ROWS)
    if is_pandas:
        rows = value.iloc[places].to_numpy(object).tolist()
    elif is_arrow:
        rows = [value.slice(k, 1).to_pylist() for k in places]
    else:
        rows = value.with_format("arrow")[places].to_pylist()  # undecoded, and untransformed
    return dict(zip(places, rows, strict=True))


def _indices(indices: Any, is_data: bool) -> Table:
    if isinstance(indices, list | tuple) or arrays.is_array(indices):
        values = np.ascontiguousarray(arrays.numbers(indices), np.int64)
        return Table(len(indices), is_data, xxhash.xxh3_64_hexdigest(values.data))
    return Table(len(indices), is_data, rows=excerpt(_rows(indices) or {}))


def _parts(found: _Found) -> Iterator[_Found]:
    path, value, is_data = found
    if _is(value, "torch.utils.data", "Subset"):
        yield _Found(f"{path}.dataset", value.dataset, is_data)
    elif _is(value, "torch.utils.data", "ConcatDataset"):
        yield _Found(f"{path}.cumulative_sizes", value.cumulative_sizes, is_data)
        for k in probes(len(value.datasets), _MOST_PARTS):
            yield _Found(f"{path}.datasets[{k}]", value.datasets[k], is_data)
    elif _is(value, "torch.utils.data", "TensorDataset"):
        for k, tensor in enumerate(value.tensors):
            yield _Found(f"{path}.tensors[{k}]", tensor, is_data)
    elif package_of(value) == "hpcload":
        rows = [each for each in attributes(value).values() if isinstance(each, Rows)]
        yield from (_Found(path, each, is_data) for each in rows)
    elif package_of(value) not in _MACHINERY and not isinstance(value, type):
        yield from (_Found(f"{path}.{k}", each, False) for k, each in attributes(value).items())
    items: Any = ()
    if isinstance(value, dict):
        items = value.items()
    elif type(value) in (list, tuple) and len(value) <= _ROWS and not is_data:
        items = enumerate(value)  # of data sets or of columns, maybe
    for key, item in itertools.islice(items, _MOST_PARTS):
        yield _Found(f"{path}[{key!r}]", item, False)


def tables(data: Any) -> dict[str, Table]:
    """Return the tables of a data set by their attribute paths, breadth first."""
    result: dict[str, Table] = {}
    waiting = collections.deque([_Found("data", data, True)])
    seen: dict[int, Any] = {}
    while waiting and len(result) < _MOST_TABLES and len(seen) < _MOST_OBJECTS:
        found = waiting.popleft()
        path, value, is_data = found
        if id(value) in seen or isinstance(value, str | int | float | None):
            continue
        seen[id(value)] = value
        try:
            if isinstance(value, Rows):
                result[path] = Table(len(value), is_data, repr(value))
                continue
            if _is(value, "torch.utils.data", "Subset"):
                result[f"{path}.indices"] = _indices(value.indices, is_data)
            rows = _rows(value)
            if rows is not None:
                result[path] = Table(len(value), is_data, rows=excerpt(rows))
            if rows is None or isinstance(value, list | tuple):
                waiting.extend(_parts(found))
        except Exception:  # a part that cannot be read, as a sparse tensor, tells nothing
            continue
    return result
