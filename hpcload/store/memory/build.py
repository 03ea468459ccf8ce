"""Make a store's memory: measure the fields, choose the placement, allocate and fill.

`build` takes the `Inputs` that a source has described, and returns what `StoredRows` reads from.
"""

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
from hpcload.store.memory.placement import Layout, PlacementOptions, choose
from hpcload.store.memory.remote import check_windows
from hpcload.store.schema import LANES, FieldInfo, Indices, Name, Values
from hpcload.store.sources.inputs import InputField, Inputs, Neighbours, progress_bar
from hpcload.store.sources.spool import Spool


@dataclass
class Built:
    """A store's rows as this node holds them, once they are loaded."""

    placement: str
    shards: Shards  # which rank holds a row when sharded, and visits it in a shard-local epoch
    layout: Layout
    memory: NDArray[np.uint8]
    schema: dict[Name, FieldInfo]
    columns: dict[Name, Column]  # the fields in memory
    mapped: MappedFields | None  # the fields left on disk
    parts: dict[Name, Parts]  # of the fields that came from files
    constants: dict[Name, Values]  # the one row of each field that is the same in all
    neighbours: Neighbours
    parameters: str


class _SizedField:
    """A field and the memory that it needs.

    The size of ragged or compressed rows is only known once they have been read, so they are
    spooled to a temporary file first.
    """

    def __init__(self, name: Name, field: InputField, codec: Codec | None) -> None:
        form = field.form
        self.name = name
        self.field = field
        self.codec: Codec | None = None
        if form.ragged or form.width >= WORTH_COMPRESSING:
            self.codec = codec
        self.spool: Spool | None = None
        self.entry: FieldInfo = form  # one entry of its column's table
        if form.ragged or self.codec:
            self.spool = Spool()
            self.entry = SPAN
        self.mappable: Parts | None = None  # its files, if it can stay in them
        if field.parts and field.parts.seekable:
            self.mappable = field.parts

    def measure(self, channel: Channel, what: str, count: int) -> None:
        """Spool this rank's `count` rows, if their size varies. Collective."""
        if self.spool is None:
            return
        form = self.field.form
        room = node_room(channel.topology)
        with channel.together(what), progress_bar(channel, f"reading {self.name}", count) as bar:
            for piece in self.field.pieces(form.empty):
                packed = form.to_bytes(piece)
                if self.codec:
                    packed = self.codec.compress(packed)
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
                owners, _ = locate(shards, first_row + np.arange(len(lengths)))
                np.add.at(heaps, owners, lengths)
                first_row += len(lengths)
            channel.agree(what)
            with channel:
                channel.comm.Allreduce(MPI.IN_PLACE, heaps)
        return heaps


def _check_mapped(fields: list[_SizedField], compression: str | None) -> None:
    if compression:
        raise ArgumentError('placement="mapped" leaves the files as they are: drop compression.')
    for each in fields:
        if not each.mappable:
            where = each.field.parts.pattern if each.field.parts else "in memory"
            raise ArgumentError(
                f"field {each.name!r} ({where}) cannot be mapped: only files that can be read in "
                "pieces can stay on disk, which .npz, gzip and Zstandard files cannot."
            )


def _choose(
    channel: Channel, what: str, fields: list[_SizedField], shards: Shards, mine: range
) -> str:
    """Return the placement that "auto" means, reading no more than it takes to know. Collective.

    Unless that is "mapped", all fields have been measured when it returns.
    """
    counts = np.diff(bounds_of(shards))
    shard_bytes: dict[_SizedField, Indices] = {}

    def decide() -> str:
        total = np.sum([*shard_bytes.values()], 0)
        if not any(each.mappable for each in fields):
            return choose(channel, what, total, None)
        unmappable = sum(int(shard_bytes[each].sum()) for each in fields if not each.mappable)
        return choose(channel, what, total, unmappable)

    def measure(each: _SizedField) -> None:
        each.measure(channel, what, len(mine))
        heaps = each.heaps(channel, what, shards, mine.start)
        shard_bytes[each] = heaps + counts * each.entry.width

    estimated = []
    for each in fields:
        if not (each.mappable and each.spool):
            measure(each)
            continue
        # Half of what the files say, or less if it is compressed, so as to err towards memory.
        width = each.mappable.nbytes / max(shards.n, 1) / (16 if each.codec else 2)
        shard_bytes[each] = (counts * (width + each.entry.width)).astype(np.int64)
        estimated.append(each)
    if estimated and decide() == "mapped":
        return "mapped"
    try:
        for each in estimated:
            measure(each)
    except CapacityError:
        return "mapped"
    return decide()


def build(channel: Channel, inputs: Inputs, options: PlacementOptions) -> Built:
    """Load the fields, or leave them on disk, as checked `options` say. Collective.

    Raises CapacityError if they fit nowhere, and DataError if a file cannot be read.
    """
    with registry.loading(), storage.mounted(inputs.mount):
        built = _build(channel, inputs, options)
    if inputs.mount is not None and built.mapped is None:
        inputs.mount.supply.clear()
    return built


def _build(channel: Channel, inputs: Inputs, options: PlacementOptions) -> Built:
    what = inputs.what
    placement = options.placement
    if placement == "auto" and inputs.is_prepared and options.compression is None:
        placement = "mapped"
    with channel.together(what):
        codec = Codec(options.compression) if options.compression else None
        fields = [_SizedField(name, field, codec) for name, field in inputs.fields.items()]
        if placement == "mapped":
            _check_mapped(fields, options.compression)

    blocks = of_counts(inputs.counts)  # the rows that each rank reads
    shards = blocks
    if options.shards != "block":
        shards = Shards(blocks.n, channel.size, options.shards)
    first_row = int(bounds_of(blocks)[channel.rank])
    mine = range(first_row, first_row + blocks.count(channel.rank))

    is_automatic = placement == "auto"
    if is_automatic:
        placement = _choose(channel, what, fields, shards, mine)
    sharded = placement == "sharded"
    if sharded and channel.topology.num_nodes > 1:
        check_windows(channel, what)
    on_disk: list[Parts] = []
    if placement == "mapped":
        on_disk = [each.mappable for each in fields if each.mappable]
        fields = [each for each in fields if not each.mappable]
    elif not is_automatic:
        for each in fields:
            each.measure(channel, what, len(mine))

    layout = Layout(channel.topology, shards if sharded else blocks, sharded)
    memory, columns = _load_columns(channel, what, fields, layout, mine)
    mapped = None
    if on_disk:
        mapped = map_fields(channel, what, on_disk, options.cache_bytes)

    schema = {name: field.form for name, field in inputs.fields.items()}
    schema |= {name: form for name, (form, _) in inputs.constants.items()}
    parts = {name: field.parts for name, field in inputs.fields.items() if field.parts}
    return Built(
        placement=placement,
        shards=shards,
        layout=layout,
        memory=memory,
        schema={name: schema[name] for name in inputs.names or schema},
        columns=columns,
        mapped=mapped,
        parts=parts,
        constants={name: row for name, (_, row) in inputs.constants.items()},
        neighbours=_neighbours(inputs, parts, mapped),
        parameters=inputs.parameters,
    )


def _load_columns(
    channel: Channel, what: str, fields: list[_SizedField], layout: Layout, mine: range
) -> tuple[NDArray[np.uint8], dict[Name, Column]]:
    """Allocate each node's shared memory, and fill it with measured fields. Collective."""
    topology = channel.topology
    ends = np.zeros(topology.num_nodes, np.int64)  # of each node's memory, so far
    places = {}
    for each in fields:
        heaps = each.heaps(channel, what, layout.shards, mine.start)
        _, node_heaps = layout.arrange(heaps)
        heap_at = ends + _aligned(layout.node_rows * each.entry.width)
        places[each] = (ends, heap_at, heaps)
        ends = heap_at + _aligned(node_heaps)
    node = topology.node
    memory = allocate(channel, int(ends[node]), what)

    columns: dict[Name, Column] = {}
    for each in fields:
        table_at, heap_at, heaps = places[each]
        shape = (layout.node_rows[node], *each.entry.shape)
        table = np.ndarray(shape, each.entry.dtype, memory[table_at[node] :])
        heap = memory[heap_at[node] :] if each.spool else None
        column = Column(each.field.form, each.codec, table, heap, table_at, heap_at)
        columns[each.name] = column
        with progress_bar(channel, f"loading {each.name}", len(mine)) as bar:
            filler = Filler(channel, what, layout, column, heaps)
            filler.fill(each.spool or each.field, mine.start, bar)
    channel.agree(what)
    return memory, columns


def _neighbours(
    inputs: Inputs, parts: dict[Name, Parts], mapped: MappedFields | None
) -> Neighbours:
    """Return the blocks of a block shuffle: by default, the chunks of the largest field."""
    if inputs.neighbours is not None:
        if mapped:
            return inputs.neighbours
        return inputs.neighbours._replace(cached_blocks=None)
    if not parts:
        return Neighbours(None, 1, LANES, None)
    largest = max(parts.values(), key=lambda each: each.nbytes)
    cached_blocks = mapped.cached_blocks if mapped else None
    return Neighbours(largest.sources[0].tiling, largest.chunk_rows, LANES, cached_blocks)


def _aligned(nbytes: Indices) -> Indices:
    return np.array([aligned(each) for each in nbytes.tolist()])
