"""`world.allreduce`: check the arguments, convert the array if need be, and pick the algorithm.

On one node it runs in shared memory. Between nodes a small array is reduced along with the sync
point ("carried"), and a large one after it: hierarchically, round a ring, or by MPI_Allreduce.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from hpcload.comm.call import Call
from hpcload.comm.channel import Channel, Tag
from hpcload.comm.group import Group
from hpcload.comm.hierarchy import Hierarchy
from hpcload.comm.mpi import MAX_COUNT, MPI
from hpcload.comm.schedules import carried_bytes
from hpcload.comm.shared import allocate_rows
from hpcload.errors import ArgumentError, ArgumentTypeError, choice
from hpcload.kernels.combine import Op
from hpcload.kernels.shortcut import Shortcut

ALGORITHMS = ("auto", "mpi", "ring", "hierarchical")
_OPS = {"sum": Op.SUM, "mean": Op.SUM, "min": Op.MIN, "max": Op.MAX}
_STAGE_BYTES = 1 << 24
_WHAT = "world.allreduce"


class _Reduction(NamedTuple):
    """How to reduce arrays of one shape and dtype."""

    call: Call
    op: Op
    mean: bool
    working: np.dtype[Any]  # native byte order, and float32 for float16
    scalar: np.dtype[Any]  # the same bytes as the kernels take them: real, and not boolean


@functools.lru_cache(1024)
def _reduction(shape: tuple[int, ...], dtype: np.dtype[Any], op: str, algorithm: str) -> _Reduction:
    fold = _OPS[op]
    if dtype.kind not in "biufc":
        raise ArgumentTypeError(f"allreduce takes numbers, not an array of {dtype}.")
    if op == "mean" and dtype.kind in "biu":
        raise ArgumentTypeError(f"An array of {dtype} cannot hold a mean. Convert it to float.")
    if dtype.kind == "c" and fold != Op.SUM:
        raise ArgumentTypeError(f"Complex numbers have no {op}.")
    native = np.dtype(dtype.newbyteorder("=").name)
    working = native
    if native == np.float16:
        working = np.dtype(np.float32)
    scalar = working
    if dtype.kind == "c":
        scalar = np.finfo(working).dtype
    elif dtype.kind == "b":
        scalar = np.dtype(np.uint8)
        if fold == Op.SUM:  # a sum of booleans is their logical or
            fold = Op.MAX
    call = Call(_WHAT, {"shape": shape, "dtype": native.name, "op": op, "algorithm": algorithm})
    return _Reduction(call, fold, op == "mean", working, scalar)


class Allreducer:
    """A channel's allreduce algorithms and shared buffers. For that channel's thread."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.hierarchy = Hierarchy(channel)
        self._shortcut = Shortcut()
        self._most_carried = carried_bytes(channel.topology.num_nodes, channel.topology.lanes)
        self._stage: NDArray[np.uint8] | None = None

    @functools.cached_property
    def _all_ranks(self) -> Group:
        channel = self.channel
        return Group(channel, range(channel.size), channel.rank, Tag.ALL_RANKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Allocate this rank's array in memory that its node's ranks share. Collective."""
        nbytes = math.prod(shape) * dtype.itemsize
        rows = allocate_rows(self.channel, nbytes, "world.empty")
        mine = rows[self.channel.topology.local_rank, :nbytes]
        self._shortcut.add(mine, rows.strides[0], rows.base)
        return np.ndarray(shape, dtype, mine)

    def allreduce(self, array: NDArray[Any], op: str, algorithm: str) -> None:
        """Reduce `array` in place. Collective."""
        if self._shortcut.take(array, op, algorithm):
            return
        channel = self.channel
        try:
            if not isinstance(array, np.ndarray):
                raise ArgumentTypeError(
                    f"allreduce works in place on a NumPy array, not a {type(array).__name__}."
                )
            choice("op", op, _OPS)  # before the cached call, which cannot hash a list
            choice("algorithm", algorithm, ALGORITHMS)
            call, fold, mean, working, scalar = _reduction(array.shape, array.dtype, op, algorithm)
            flags = array.flags
            if not flags.writeable:
                raise ArgumentError("allreduce works in place, but the array is read-only.")
            in_place = flags.carray and array.dtype == working
            contiguous = array
            if not in_place:
                contiguous = np.array(array, working, order="C")
        except Exception as error:
            channel.fail(_WHAT, error)
        flat = contiguous
        if flat.ndim != 1:
            flat = np.asarray(flat).reshape(-1)
        if scalar is not working:
            flat = flat.view(scalar)
        divisor = channel.size if mean else 1
        uses_shared_memory = algorithm in ("auto", "hierarchical")
        place = pitch = 0
        if uses_shared_memory:
            place, pitch = self._shortcut.find(flat)
        reduce = self._route(algorithm, flat.nbytes)
        if uses_shared_memory and in_place and scalar is working:
            self._shortcut.learn(array, op, algorithm, reduce, call, fold, divisor)
        reduce(call, flat, fold, divisor, place, pitch)
        if not in_place:
            array[...] = contiguous

    def _route(self, algorithm: str, nbytes: int) -> Callable[..., None]:
        """Return the sync point's own `reduce` if that can do the work, or else its stand-in."""
        if self.channel.one_node:
            if algorithm in ("auto", "hierarchical"):
                return self.channel.reduce
        elif algorithm == "auto" and nbytes <= self._most_carried:
            return self.channel.reduce
        return functools.partial(self._after_sync_point, algorithm)

    def add_up(self, call: Call, flat: NDArray[Any]) -> None:
        """Sum a private, contiguous array of floats in place, as the collective `call`."""
        if self.channel.one_node or flat.nbytes <= self._most_carried:
            self.channel.reduce(call, flat, Op.SUM, 1, 0, 0)
        else:
            self._after_sync_point("auto", call, flat, Op.SUM, 1, 0, 0)

    def _after_sync_point(
        self,
        algorithm: str,
        call: Call,
        array: NDArray[Any],
        op: Op,
        divisor: int,
        place: int,
        pitch: int,
    ) -> None:
        least, most = self.channel.synchronize(call, place)
        if least != most:  # the ranks have passed different parts of their shared buffers
            pitch = 0
        flat = array if array.ndim == 1 else array.reshape(-1)
        with self.channel:
            self._run(flat, pitch, op, divisor, algorithm)

    def _run(self, flat: NDArray[Any], pitch: int, op: Op, divisor: int, algorithm: str) -> None:
        channel = self.channel
        if channel.size == 1 or not len(flat):
            return
        if algorithm == "mpi":
            self._by_mpi(flat, op, divisor)
        elif algorithm == "ring" or channel.topology.lanes == 1:
            self._all_ranks.allreduce(flat, op, divisor, algorithm)
        elif pitch:
            self.hierarchy.reduce(self._node_rows(flat, pitch), op, divisor, algorithm)
        else:
            self._staged(flat, op, divisor, algorithm)

    def _node_rows(self, flat: NDArray[Any], pitch: int) -> NDArray[Any]:
        """Return a view of the shared buffers of the node's ranks, one a row. `flat` is ours."""
        topology = self.channel.topology
        strides = (pitch, flat.itemsize)
        first = as_strided(flat, (topology.local_rank + 1, len(flat)), (-pitch, flat.itemsize))[-1]
        return as_strided(first, (topology.local_size, len(flat)), strides)

    def _by_mpi(self, flat: NDArray[Any], op: Op, divisor: int) -> None:
        comm = self.channel.comm
        how = (MPI.SUM, MPI.MIN, MPI.MAX)[op]
        for start in range(0, len(flat), MAX_COUNT):
            part = flat[start : start + MAX_COUNT]
            if op != Op.SUM and flat.dtype.kind == "f":
                # MPI leaves NaN and the sign of zero to the order, which differs between ranks.
                invalid = np.isnan(part)
                comm.Allreduce(MPI.IN_PLACE, invalid.view(np.uint8), MPI.BOR)
                comm.Allreduce(MPI.IN_PLACE, part, how)
                comm.Bcast(part)
                part[invalid] = np.nan
            elif op != Op.SUM and flat.dtype.kind == "u":
                # Some libraries compare unsigned integers as signed ones.
                top = flat.dtype.type(1 << (8 * flat.itemsize - 1))
                part ^= top
                comm.Allreduce(MPI.IN_PLACE, part.view(f"i{flat.itemsize}"), how)
                part ^= top
            elif op == Op.SUM and flat.itemsize < 4:
                # Some libraries saturate narrow sums in their vector loops, and wrap in the rest.
                wide = part.astype(np.uint32)
                comm.Allreduce(MPI.IN_PLACE, wide, how)
                part[:] = wide
            else:
                comm.Allreduce(MPI.IN_PLACE, part, how)
        if divisor > 1:
            flat /= divisor

    def _staged(self, flat: NDArray[Any], op: Op, divisor: int, algorithm: str) -> None:
        """Reduce a private array hierarchically, a piece at a time through shared memory."""
        if self._stage is None:
            self._stage = allocate_rows(self.channel, _STAGE_BYTES, _WHAT)[:, :_STAGE_BYTES]
        stage = self._stage.view(flat.dtype)
        local = self.channel.topology.local_rank
        for start in range(0, len(flat), stage.shape[1]):
            part = flat[start : start + stage.shape[1]]
            rows = stage[:, : len(part)]
            rows[local] = part
            self.channel.mailboxes.barrier()
            self.hierarchy.reduce(rows, op, divisor, algorithm)
            part[:] = rows[local]
