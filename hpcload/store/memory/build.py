"""Make a store's memory: measure the fields, choose the placement, allocate and fill."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MPI
from hpcload.comm.shared import aligned, allocate, node_room
from hpcload.errors import ArgumentError, CapacityError, size_text
from hpcload.kernels.shards import Shards, bounds_of, locate, of_counts
from hpcload.store import storage
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats import registry
from hpcload.store.memory.codec import WORTH_COMPRESSING, Codec
from hpcload.store.memory.columns import SPAN, Column
from hpcload.store.memory.fill import Filler
from hpcload.store.memory.mapped import MappedFields, map_fields
from hpcload.store.memory.placement import Layout, choose
from hpcload.store.memory.remote import check_windows
from hpcload.store.schema import LANES, FieldInfo, Indices, Name, Values
from hpcload.store.sources.inputs import InputField, Inputs, Neighbours, progress_bar
from hpcload.store.sources.spool import Spool


@dataclass
class Built:
    """A store's rows as this node holds them."""

    placement: str
    shards: Shards  # which rank holds a row when sharded, and visits it in a shard-local epoch
    layout: Layout
    memory: NDArray[np.uint8]
    schema: dict[Name, FieldInfo]
    columns: dict[Name, Column]  # the fields in memory
    mapped: MappedFields | None  # the others
    parts: dict[Name, Parts]  # of the fields that came from files
    constants: dict[Name, Values]  # the one row of each field that is the same in all
    neighbours: Neighbours
    parameters: str


class _Sized:
    """A field and the memory that it needs. Rows of varying size are spooled to find that out."""

    def __init__(self, name: Name, field: InputField, codec: Codec | None) -> None:
        form = field.form
        self.name, self.field = name, field
        self.codec = codec if form.ragged or form.width >= WORTH_COMPRESSING else None
        self.spool = Spool() if form.ragged or self.codec else None
        self.entry: FieldInfo = SPAN if self.spool else form
        self.on_disk = field.parts if field.parts and field.parts.seekable else None  # if it may be

    def measure(self, channel: Channel, what: str, count: int) -> None:
        if self.spool is None:
            return
        form, room = self.field.form, node_room(channel.topology)
        with channel.together(what), progress_bar(channel, f"reading {self.name}", count) as bar:
            for piece in self.field.pieces(form.empty):
                packed = form.to_bytes(piece)
                packed = self.codec.compress(packed) if self.codec else packed
                self.spool.add(packed.values, packed.lengths)
                channel.beats += 1
                bar.update(len(piece))
                if self.spool.nbytes > room.free:
                    raise CapacityError(
                        f"One rank's share of field {self.name!r} needs over "
                        f"{size_text(self.spool.nbytes)}, but {room.source} leaves "
                        f"{size_text(room.free)} free. Use more nodes or memory, or leave the rows "
                        "on disk with store.map(function, to=folder)."
                    )

    def heaps(self, channel: Channel, what: str, shards: Shards, first_row: int) -> Indices:
        """Return the heap bytes of each of `shards`. Collective."""
        heaps = np.zeros(channel.size, np.int64)
        if self.spool is not None:
            for lengths in self.spool.lengths():
                np.add.at(heaps, locate(shards, first_row + np.arange(len(lengths)))[0], lengths)
                first_row += len(lengths)
            channel.agree(what)
            with channel:
                channel.comm.Allreduce(MPI.IN_PLACE, heaps)
        return heaps


def _check_mapped(fields: list[_Sized], compression: str | None) -> None:
    if compression:
        raise ArgumentError('placement="mapped" leaves the files as they are: drop compression.')
    for each in fields:
        if not each.on_disk:
            where = each.field.parts.pattern if each.field.parts else "in memory"
            raise ArgumentError(
                f"field {each.name!r} ({where}) cannot be mapped: only files that can be read in "
                "pieces can stay on disk, which .npz, gzip and Zstandard files cannot."
            )


def _choose(channel: Channel, what: str, fields: list[_Sized], shards: Shards, mine: range) -> str:
    """Return the placement that "auto" means, reading no more than it takes to know. Collective."""
    counts, held = np.diff(bounds_of(shards)), dict[_Sized, Indices]()

    def decide() -> str:
        rest = [int(held[each].sum()) for each in fields if not each.on_disk]
        total = np.sum([*held.values()], 0)
        return choose(channel, what, total, sum(rest) if len(rest) < len(fields) else None)

    def measure(each: _Sized) -> None:
        each.measure(channel, what, len(mine))
        held[each] = each.heaps(channel, what, shards, mine.start) + counts * each.entry.width

    guessed = {each: each.on_disk for each in fields if each.on_disk and each.spool}
    for each in fields:
        if each not in guessed:
            measure(each)
            continue
        # Half of what the files say, or less if it is compressed, so as to err towards memory.
        width = guessed[each].nbytes / max(shards.n, 1) / (16 if each.codec else 2)
        held[each] = (counts * (width + each.entry.width)).astype(np.int64)
    if guessed and decide() == "mapped":
        return "mapped"
    try:
        for each in guessed:
            measure(each)
    except CapacityError:
        return "mapped"
    return decide()


def build(
    channel: Channel,
    inputs: Inputs,
    placement: str,
    kind: str,
    compression: str | None,
    cache_bytes: int,
) -> Built:
    """Load the fields. Collective."""
    with registry.loading(), storage.mounted(inputs.mount):
        built = _build(channel, inputs, placement, kind, compression, cache_bytes)
    if inputs.mount is not None and built.mapped is None:
        inputs.mount.supply.clear()
    return built


def _build(
    channel: Channel,
    inputs: Inputs,
    placement: str,
    kind: str,
    compression: str | None,
    cache_bytes: int,
) -> Built:
    what, topology = inputs.what, channel.topology
    if placement == "auto" and inputs.is_prepared and compression is None:
        placement = "mapped"
    with channel.together(what):
        codec = Codec(compression) if compression else None
        fields = [_Sized(name, field, codec) for name, field in inputs.fields.items()]
        if placement == "mapped":
            _check_mapped(fields, compression)
    brought = of_counts(inputs.counts)
    shards = brought if kind == "block" else Shards(brought.n, channel.size, kind)
    first_row, count = int(bounds_of(brought)[channel.rank]), brought.count(channel.rank)
    if measured := placement == "auto":
        placement = _choose(channel, what, fields, shards, range(first_row, first_row + count))
    if placement == "sharded" and topology.num_nodes > 1:
        check_windows(channel, what)
    if not measured and placement != "mapped":
        for each in fields:
            each.measure(channel, what, count)
    on_disk = [each.on_disk for each in fields if each.on_disk and placement == "mapped"]
    fields = [each for each in fields if each.on_disk not in on_disk]
    sharded = placement == "sharded"
    layout = Layout(topology, shards if sharded else brought, sharded)

    ends = np.zeros(topology.num_nodes, np.int64)  # of each node's memory, so far
    places = {}
    for each in fields:
        heaps = each.heaps(channel, what, layout.shards, first_row)
        heap_at = ends + _aligned(layout.node_rows * each.entry.width)
        places[each] = ends, heap_at, heaps
        ends = heap_at + _aligned(layout.arrange(heaps)[1])
    node = topology.node
    memory = allocate(channel, int(ends[node]), what)

    columns: dict[Name, Column] = {}
    for each in fields:
        table_at, heap_at, heaps = places[each]
        shape = (layout.node_rows[node], *each.entry.shape)
        table = np.ndarray(shape, each.entry.dtype, memory[table_at[node] :])
        heap = memory[heap_at[node] :] if each.spool else None
        columns[each.name] = column = Column(
            each.field.form, each.codec, table, heap, table_at, heap_at
        )
        with progress_bar(channel, f"loading {each.name}", count) as bar:
            filler = Filler(channel, what, layout, column, heaps)
            filler.fill(each.spool or each.field, first_row, bar)
    channel.agree(what)
    mapped = map_fields(channel, what, on_disk, cache_bytes) if on_disk else None
    schema = {name: field.form for name, field in inputs.fields.items()}
    parts = {name: field.parts for name, field in inputs.fields.items() if field.parts}
    schema |= {name: form for name, (form, _) in inputs.constants.items()}
    return Built(
        placement,
        shards,
        layout,
        memory,
        {name: schema[name] for name in inputs.names or schema},
        columns,
        mapped,
        parts,
        {name: row for name, (_, row) in inputs.constants.items()},
        _neighbours(inputs, parts, mapped),
        inputs.parameters,
    )


def _neighbours(
    inputs: Inputs, parts: dict[Name, Parts], mapped: MappedFields | None
) -> Neighbours:
    """Unless the inputs say otherwise, a block is a chunk of the largest field."""
    if inputs.neighbours is not None:
        return inputs.neighbours if mapped else inputs.neighbours._replace(cached_blocks=None)
    if not parts:
        return Neighbours(None, 1, LANES, None)
    largest = max(parts.values(), key=lambda each: each.nbytes)
    cached_blocks = mapped.cached_blocks if mapped else None
    return Neighbours(largest.sources[0].tiling, largest.chunk_rows, LANES, cached_blocks)


def _aligned(nbytes: Indices) -> Indices:
    return np.array([aligned(each) for each in nbytes.tolist()])
