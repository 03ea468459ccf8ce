"""`hpcload inspect`: list the fields in some files, and print the code that opens them. No MPI."""

import numpy as np

from hpcload.errors import DataError, printable, size_text
from hpcload.store import storage
from hpcload.store.discovery.finder import Finder
from hpcload.store.discovery.parts import Parts
from hpcload.store.discovery.stream import Stream, is_stream
from hpcload.store.formats.crashes import report_crashes
from hpcload.store.formats.field import Field
from hpcload.store.formats.source import listed
from hpcload.store.schema import Name
from hpcload.store.sources.mounting import CacheOptions, call_each, mount_for


def _notes(parts: Parts) -> list[str]:
    notes = []
    categories = parts.form.categories
    if categories:
        notes.append(f"{len(categories):,} categories: {listed(categories, 5)}")
    first = parts.sources[0]
    if first.text:
        notes.append("text or bytes")
    if first.grids and any(first.grids[0].names):
        notes.append(f"over {', '.join(dim or '?' for dim in first.grids[0].names)}")
    if "calendar" in first.meaning:
        notes.append('times, which Field(..., dtype="datetime64[s]") gives as dates')
    elif first.meaning.get("units"):
        notes.append(f"units {first.meaning['units']}")
    return notes


def _cells(parts: Parts) -> list[str]:
    """Return a field's row of the table."""
    form = parts.form
    axes = [f"{parts.rows:_}"]
    size = size_text(parts.nbytes)
    if form.ragged:
        axes.append("any")
        size = f"about {size}"
    axes += map(str, form.shape)
    if not parts.seekable:
        chunks = "none"
    elif parts.chunk_rows > 1:
        chunks = f"{parts.chunk_rows:,} rows"
    else:
        chunks = "by row"
    cells = parts.name, form.dtype, f"({', '.join(axes)})", chunks, size, "; ".join(_notes(parts))
    return list(map(printable, cells))


def _as_python(field: Field) -> str:
    """Return the shortest Python expression for a field that `Store.open` takes."""
    if field.raw is not None or len(field.paths) > 1:
        return f"hpcload.{field!r}"
    if field.key is None:
        return repr(field.paths[0])
    return repr((field.paths[0], field.key))


def _stream_lines(path: str, finder: Finder) -> list[str]:
    stream = Stream(Field(path), finder, call_each)
    count = len(stream.files)
    size = size_text(sum(file.stamp.size for file in stream.files))
    what = ", ".join(f"{name!r}: {_as_python(head.field)}" for name, head in stream.heads.items())
    return [
        f"{printable(path)}: compressed {stream.files[0].format} in {count:,} "
        f"part{'s' * (count > 1)}, {size} packed. The first rows have:",
        "",
        *(printable(f"{name}: {head.form}") for name, head in stream.heads.items()),
        "",
        *(f"Note: {printable(text)}" for text in finder.warnings),
        "If it is larger than memory, prepare it with store.map(function, to=folder).",
        f"store = hpcload.Store.open(world, {{{what}}})",
    ]


def inspect(path: str, raw: str | None) -> list[str]:
    """Return the lines to print."""
    report_crashes()
    whole = Field(path, raw=raw)
    with storage.mounted(mount_for([whole], CacheOptions())):
        if storage.is_url(whole.paths[0]):
            path = whole.paths[0]
        return _lines(path, whole)


def _lines(path: str, whole: Field) -> list[str]:
    finder = Finder(call_each)
    if is_stream(whole, finder, call_each):
        return _stream_lines(path, finder)
    fields = finder.fields(whole)
    found: dict[Name, Parts] = {}
    for name, field in fields.items():
        try:
            found[name] = finder.parts(name, field)
        except DataError as error:
            if not found and name == list(fields)[-1]:
                raise
            finder.warnings.append(str(error))
    largest = max(found.values(), key=lambda parts: parts.nbytes)
    files = len({part.path for part in largest.sources})
    table = [["field", "dtype", "shape", "chunks", "size", ""], *map(_cells, found.values())]
    widths = np.vectorize(len)(table).max(0)
    lines = [
        f"{printable(path)}: {largest.format}, {largest.rows:,} samples in {files:,} "
        f"part{'s' * (files > 1)}, {size_text(sum(parts.nbytes for parts in found.values()))}",
        "",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table),
        "",
        *(f"Note: {printable(text)}" for text in finder.warnings),
    ]
    for grid in largest.sources[0].grids[:1]:
        times = [axis.name for axis in grid.axes if axis.is_time] + list(grid.moments)
        if times and not grid.axes[0].is_time:
            lines.append(
                printable(f"For a sample at each time, give Field(..., along={times[0]!r}).")
            )
    if not all(parts.seekable for parts in found.values()):
        lines.append("It cannot be read in parts, so it must fit in the job's memory.")
    elif largest.chunk_rows > 1:
        lines.append('If it is larger than memory, give the Loader shuffle="blocks".')
    chosen = [name for name, parts in found.items() if parts.rows == largest.rows]
    what = ", ".join(f"{name!r}: {_as_python(fields[name])}" for name in chosen)
    argument = f"{{{what}}}"
    # A folder's fields may have too many files to list.
    if len(chosen) == len(fields) and (len(what) > 300 or not finder.warnings):
        argument = _as_python(whole)
    return [*lines, f"store = hpcload.Store.open(world, {argument})"]
