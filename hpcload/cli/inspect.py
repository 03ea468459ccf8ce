"""Say what some files hold, and how to open them. It needs no MPI."""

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


def _cells(parts: Parts) -> list[str]:
    form, names = parts.form, parts.form.categories
    shape = ", ".join(
        [f"{parts.rows:,}".replace(",", "_"), *["any"] * form.ragged, *map(str, form.shape)]
    )
    chunks = f"{parts.chunk_rows:,} rows" if parts.chunk_rows > 1 else "by row"
    notes = [f"{len(names):,} categories: {listed(names, 5)}"] if names else []
    first = parts.sources[0]
    notes += ["text or bytes"] * first.text
    if first.grids and any(first.grids[0].names):
        notes.append(f"over {', '.join(dim or '?' for dim in first.grids[0].names)}")
    if "calendar" in first.meaning:
        notes.append('times, which Field(..., dtype="datetime64[s]") gives as dates')
    elif units := first.meaning.get("units"):
        notes.append(f"units {units}")
    size = "about " * form.ragged + size_text(parts.nbytes)
    cells = parts.name, form.dtype, f"({shape})", chunks if parts.seekable else "none", size
    return [*map(printable, cells), printable("; ".join(notes))]


def _spelled(field: Field) -> str:
    if field.raw is not None or len(field.paths) > 1:
        return f"hpcload.{field!r}"
    return repr(field.paths[0] if field.key is None else (field.paths[0], field.key))


def _stream_lines(path: str, finder: Finder) -> list[str]:
    stream = Stream(Field(path), finder, call_each)
    count = len(stream.files)
    size = size_text(sum(file.stamp.size for file in stream.files))
    what = ", ".join(f"{name!r}: {_spelled(head.field)}" for name, head in stream.heads.items())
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
        return _lines(whole.paths[0] if storage.is_url(whole.paths[0]) else path, whole)


def _lines(path: str, whole: Field) -> list[str]:
    finder = Finder(call_each)
    if is_stream(whole, finder, call_each):
        return _stream_lines(path, finder)
    fields, found = finder.fields(whole), dict[Name, Parts]()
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
    what = ", ".join(f"{name!r}: {_spelled(fields[name])}" for name in chosen)
    # Files that a folder's names part into fields may be too many to spell.
    brief = len(chosen) == len(fields) and (len(what) > 300 or not finder.warnings)
    return [
        *lines,
        f"store = hpcload.Store.open(world, {_spelled(whole) if brief else f'{{{what}}}'})",
    ]
