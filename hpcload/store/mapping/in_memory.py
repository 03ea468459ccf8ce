"""A map whose result goes into memory. Each rank takes consecutive stretches.

`from_map` calls `map_in_memory` on every rank when there is no `to=`.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.comm.shared import node_room
from hpcload.errors import CapacityError, DataError, size_text
from hpcload.store.coding import CodeWatch
from hpcload.store.mapping.batches import WHAT, Batch, Forms, Mapper, form_of, row_count
from hpcload.store.mapping.pulse import Pulse, Totals
from hpcload.store.mapping.trials import Trials
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Stretch
from hpcload.store.schema import Name
from hpcload.store.sources.inputs import InputField, Inputs
from hpcload.store.sources.spool import Spool

_MOST_DOUBT = 8.0  # the largest factor by which an estimate from the first rows may be off
_BEST_COMPRESSION = 16


def _block(stretches: Sequence[Stretch], channel: Channel) -> list[Stretch]:
    """Return the stretches whose middles lie in this rank's share of the size."""
    edges = offsets_of([stretch.size for stretch in stretches])
    ranks = (edges[:-1] + edges[1:]) / 2 / (edges[-1] + 1) * channel.size
    return [stretches[k] for k in np.flatnonzero(ranks.astype(int) == channel.rank).tolist()]


def _room(channel: Channel, placement: str) -> int:
    """Return the bytes that a store can have at most. Collective."""
    topology = channel.topology
    mine = node_room(topology).free if topology.local_rank == 0 else None
    nodes = [free for free in channel.gather(WHAT, mine) if free is not None]
    if placement == "replicated":
        return min(nodes)
    return sum(nodes)


def _check_fit(totals: Totals, size: int, room: int, compressed: bool) -> None:
    """Raise CapacityError if the result will not fit, by a margin that shrinks with progress."""
    seen = min(max(totals.size, 1) / max(size, 1), 1.0)
    expected = totals.nbytes / seen if totals.size else totals.nbytes
    margin = min(1 / math.sqrt(seen), _MOST_DOUBT)
    limit = room * (_BEST_COMPRESSION if compressed else 1)
    if totals.nbytes > limit or expected > limit * margin:
        raise CapacityError(
            f"The result of map will need about {size_text(int(expected))}, by the first "
            f"{seen:.1%} of the source, but the job has {size_text(room)} of memory free. Use more "
            "nodes or memory."
        )


class _Made:
    """The rows that this rank has made."""

    def __init__(self, mapper: Mapper) -> None:
        self.forms = Forms()
        self.watch = CodeWatch(mapper.rows.schema)
        self.spools: dict[Name, Spool] = {}
        self.rows = 0

    def add(self, made: Batch) -> int:
        """Keep the rows of one call, and return their bytes."""
        if not row_count(made):
            return 0
        self.rows += row_count(made)
        nbytes = 0
        for name, rows in made.items():
            packed = form_of(rows).to_bytes(rows)
            if name not in self.spools:
                self.spools[name] = Spool()
            self.spools[name].add(packed.values, packed.lengths)
            nbytes += len(packed.values)
        return nbytes


def _work(
    mapper: Mapper, stretches: list[Stretch], made: _Made, pulse: Pulse, room: int, compressed: bool
) -> None:
    for stretch in stretches:
        pulse.place = stretch.label
        first_row = 0
        counted = 0
        for batch in mapper.rows.scan(stretch, mapper.batch_size):
            count = row_count(batch)
            trials = Trials(made.watch, batch)
            result = mapper.call(batch, stretch, first_row, made.forms)
            if row_count(result):
                trials.see(result, mapper, stretch)
            nbytes = made.add(result)
            first_row += count
            covered = mapper.rows.covered(stretch, first_row)
            pulse.add(covered - counted, row_count(result), nbytes)
            counted = covered
            if pulse.stopping:
                return
            _check_fit(pulse.totals(), mapper.size, room, compressed)
        pulse.add(stretch.size - counted)


def map_in_memory(
    channel: Channel, mapper: Mapper, timeout: float, placement: str, compressed: bool
) -> Inputs:
    """Return what the function makes of this rank's block. Collective."""
    room = _room(channel, placement)
    made = _Made(mapper)
    with Pulse(channel, timeout, "map", 0, mapper.size).working() as pulse:
        _work(mapper, _block(mapper.stretches, channel), made, pulse, room, compressed)
    everyone = channel.gather(WHAT, (made.rows, made.forms, made.watch))
    forms = Forms()
    with channel.together(WHAT):
        for rank, (_, theirs, _) in enumerate(everyone):
            try:
                forms.add(theirs)
            except DataError as error:
                raise DataError(f"map failed on the rows of rank {rank}: {error}") from None
    coding = made.watch.conclude([watch for _, _, watch in everyone])
    fields = {}
    for name, bare in forms.settled(mapper.rows.schema).items():
        form = bare._replace(categories=coding.kept.get(name))
        spool = made.spools.get(name) or Spool()
        fields[name] = InputField(form, functools.partial(spool.rows, form))
    return Inputs(WHAT, fields, [rows for rows, _, _ in everyone], coding)
