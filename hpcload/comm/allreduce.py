"""Allreduce: check the arguments, bring the array into a plain form, and pick the algorithm."""

from __future__ import annotations

import functools
import math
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


class _Plan(NamedTuple):
    call: Call
    op: Op
    mean: bool
    exact: np.dtype[Any]  # holds the values while they are reduced
    scalar: np.dtype[Any]  # the same bytes, as the kernels take them


@functools.lru_cache(1024)
def _plan(shape: tuple[int, ...], dtype: np.dtype[Any], op: str, algorithm: str) -> _Plan:
    fold = _OPS[op]
    if dtype.kind not in "biufc":
        raise ArgumentTypeError(f"allreduce takes numbers, not an array of {dtype}.")
    if op == "mean" and dtype.kind in "biu":
        raise ArgumentTypeError(f"An array of {dtype} cannot hold a mean. Convert it to float.")
    if dtype.kind == "c" and fold != Op.SUM:
        raise ArgumentTypeError(f"Complex numbers have no {op}.")
    native = np.dtype(dtype.newbyteorder("=").name)
    exact = scalar = np.dtype(np.float32) if native == np.float16 else native
    if dtype.kind == "c":
        scalar = np.finfo(exact).dtype
    elif dtype.kind == "b":
        scalar, fold = np.dtype(np.uint8), Op.MIN if fold == Op.MIN else Op.MAX
    call = Call(_WHAT, {"shape": shape, "dtype": native.name, "op": op, "algorithm": algorithm})
    return _Plan(call, fold, op == "mean", exact, scalar)


class Allreducer:
    """The allreduce algorithms of one channel, and the shared buffers that it has handed out."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.hierarchy = channel, Hierarchy(channel)
        self._shortcut = Shortcut()
        self._carried = carried_bytes(channel.topology.num_nodes, channel.topology.lanes)
        self._stage: NDArray[np.uint8] | None = None

    @functools.cached_property
    def _everyone(self) -> Group:
        channel = self.channel
        return Group(channel, range(channel.size), channel.rank, Tag.ALL_RANKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return an array that the node's other ranks can reach. Collective."""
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
            choice("op", op, _OPS)  # here, since the cache of plans would fail on a list
            choice("algorithm", algorithm, ALGORITHMS)
            call, fold, mean, exact, scalar = _plan(array.shape, array.dtype, op, algorithm)
            flags = array.flags
            if not flags.writeable:
                raise ArgumentError("allreduce works in place, but the array is read-only.")
            direct = flags.carray and array.dtype == exact
            plain = array if direct else np.array(array, exact, order="C")
        except Exception as error:
            channel.fail(_WHAT, error)
        flat = plain if plain.ndim == 1 else np.asarray(plain).reshape(-1)
        flat = flat if scalar is exact else flat.view(scalar)
        divisor = channel.size if mean else 1
        ours = algorithm == "auto" or algorithm == "hierarchical"
        place, pitch = self._shortcut.find(flat) if ours else (0, 0)
        carried = ours if channel.one_node else algorithm == "auto" and flat.nbytes <= self._carried
        reduce = channel.reduce if carried else functools.partial(self._after_sync_point, algorithm)
        if ours and direct and scalar is exact:
            self._shortcut.learn(array, op, algorithm, reduce, call, fold, divisor)
        reduce(call, flat, fold, divisor, place, pitch)
        if not direct:
            array[...] = plain

    def add_up(self, call: Call, flat: NDArray[Any]) -> None:
        """Sum a private, contiguous array of floats in place, as the collective `call`."""
        if self.channel.one_node or flat.nbytes <= self._carried:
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
        flat = array if array.ndim == 1 else array.reshape(-1)
        with self.channel:
            self._run(flat, pitch * (least == most), op, divisor, algorithm)

    def _run(self, flat: NDArray[Any], pitch: int, op: Op, divisor: int, algorithm: str) -> None:
        channel = self.channel
        if channel.size == 1 or not len(flat):
            return
        if algorithm == "mpi":
            self._library(flat, op, divisor)
        elif algorithm == "ring" or channel.topology.lanes == 1:
            self._everyone.allreduce(flat, op, divisor, algorithm)
        elif pitch:
            self.hierarchy.reduce(self._twins(flat, pitch), op, divisor, algorithm)
        else:
            self._staged(flat, op, divisor, algorithm)

    def _twins(self, flat: NDArray[Any], pitch: int) -> NDArray[Any]:
        """Return a row for each rank of the node, of which `flat` is this rank's."""
        topology, strides = self.channel.topology, (pitch, flat.itemsize)
        first = as_strided(flat, (topology.local_rank + 1, len(flat)), (-pitch, flat.itemsize))[-1]
        return as_strided(first, (topology.local_size, len(flat)), strides)

    def _library(self, flat: NDArray[Any], op: Op, divisor: int) -> None:
        comm, how = self.channel.comm, (MPI.SUM, MPI.MIN, MPI.MAX)[op]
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
        if self._stage is None:
            self._stage = allocate_rows(self.channel, _STAGE_BYTES, _WHAT)[:, :_STAGE_BYTES]
        stage, local = self._stage.view(flat.dtype), self.channel.topology.local_rank
        for start in range(0, len(flat), stage.shape[1]):
            part = flat[start : start + stage.shape[1]]
            rows = stage[:, : len(part)]
            rows[local] = part
            self.channel.mailboxes.barrier()
            self.hierarchy.reduce(rows, op, divisor, algorithm)
            part[:] = rows[local]
