"""Parameters that a node's ranks keep in one shared-memory window, under `shard=True`.

A program's own write to them would race with other ranks' reads. Version counters and fingerprints
detect such writes, and `private` gives a safe way to make them.
"""

import contextlib
import ctypes
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.shared import aligned, allocate
from hpcload.errors import HpcloadError
from hpcload.gate import Participant
from hpcload.kernels.mapping import Mapping
from hpcload.kernels.shards import block
from hpcload.replicas import is_time_to_compare
from hpcload.torch import refusals
from hpcload.torch.compat import writes
from hpcload.torch.fingerprints import Fingerprint
from hpcload.torch.optimizer_state import axes_of
from hpcload.trees.arrays import Bytes, describe
from hpcload.trees.torch_tensors import SHARED_STORAGES, empty

Named = dict[str, torch.Tensor]


@dataclasses.dataclass
class _Record:
    memory: Bytes  # the whole allocation that holds it
    data: torch.Tensor
    fingerprint: Fingerprint
    writes: int = 0
    accepted: int = 0  # how many legitimate writes it has had
    checks: int = 0  # since then
    holder: object = None  # the last optimizer to train it, or else to share it
    trained: bool = False

    def accept(self, param: torch.Tensor) -> None:
        """Record the present values as legitimate."""
        self.writes = writes(param)
        self.accepted += 1
        self.checks = 0
        self.fingerprint.take(whole=not self.trained or is_time_to_compare(self.accepted))

    def has_changed(self, param: torch.Tensor, thorough: bool) -> bool:
        """Tell whether `param` has been written to since `accept`."""
        if self.writes != writes(param) or self.data.data_ptr() != param.data_ptr():
            return True
        self.checks += 1
        return self.fingerprint.has_changed(whole=thorough or is_time_to_compare(self.checks))


def trim_heap() -> None:
    """Return freed memory to the system, which glibc would keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def _refuse_overlaps(params: Named) -> None:
    """Separate copies would untie parameters that are views of one tensor."""
    end = 0
    last = ""
    for name, param in sorted(params.items(), key=lambda item: item[1].data_ptr()):
        if not param.numel():
            continue
        if param.data_ptr() < end:
            raise refusals.SHARED_MEMORY(one=last, other=name)
        axes = zip(param.shape, param.stride(), strict=True)
        extent = 1 + sum((length - 1) * stride for length, stride in axes)
        end = param.data_ptr() + extent * param.itemsize
        last = name


class SharedParameters(Participant):
    """All shared parameters of one world, whichever of its optimizers has shared them."""

    def __init__(self) -> None:
        self._records: Any = WeakIdKeyDictionary()
        self.additions = 0
        self.editing = False

    def _holds(self, param: torch.Tensor) -> bool:
        record = self._records.get(param)
        return record is not None and record.data.data_ptr() == param.data_ptr()

    def add(
        self, channel: Channel, what: str, params: Named, holder: object, trained: Named
    ) -> None:
        """Move parameters, which all ranks have alike, to the node's memory. Collective."""
        # Ranks may differ in which dropped optimizers the collector has freed.
        names = channel.merge(what, {k for k in params if not self._holds(params[k])}, set.union)
        new = {name: p for name, p in params.items() if name in names}
        with channel.together(what):
            _refuse_overlaps(new)
        starts = [0, *itertools.accumulate(aligned(p.nbytes) for p in new.values())]
        if new:
            memory = allocate(channel, starts[-1], what)
        for k, (start, param) in enumerate(zip(starts, new.values(), strict=False)):
            axes = axes_of(param)
            shape = tuple(param.shape[axis] for axis in axes)
            place = memory[start : start + param.nbytes]
            data = empty(shape, param.dtype, place)
            data = data.permute([axes.index(axis) for axis in range(param.ndim)])
            if k % channel.topology.local_size == channel.topology.local_rank:
                data.copy_(param.detach())
            param.data = data
            SHARED_STORAGES.add(data.untyped_storage())
            self._records[param] = _Record(memory, data, Fingerprint(place, param.itemsize))
        trim_heap()  # of the ranks' old copies
        for name, param in params.items():
            if name in trained or not self._records[param].trained:
                self._records[param].holder = holder
                self._records[param].trained = name in trained
        self.additions += 1
        channel.agree(what)
        self.accept(new.values())

    def release(self, params: Iterable[torch.Tensor], holder: object = None) -> None:
        """Give this rank private copies again. With `holder`, only of those that it holds."""
        for param in params:
            record = self._records.get(param)
            if record and holder in (None, record.holder):
                del self._records[param]
                param.data = param.data.clone()

    def accept(self, params: Iterable[torch.Tensor]) -> None:
        """Record the writes so far as legitimate. The node's other ranks must have made theirs."""
        for param in params:
            record = self._records.get(param)
            if record:
                record.accept(param)

    def after_restore(self) -> None:
        self.accept(list(self._records))

    def _problem(self, params: Named, trained: Any, thorough: bool) -> str:
        for name, param in params.items():
            record = self._records.get(param)
            if record is None:
                if param in trained:
                    return str(refusals.ALSO_UNSHARDED(name=name))
            elif record.has_changed(param, thorough):
                return str(refusals.WRITTEN(name=name))
        return ""

    def check(self, channel: Channel, what: str, params: Named, trained: Any) -> None:
        """Raise if any rank has written to the parameters. Collective."""
        problem = ""
        if not self.editing:
            problem = self._problem(params, trained, thorough=what != "opt.step")
        if channel.agree(what, bool(problem))[1]:
            self.accept(params.values())
            raise shared_by_all(HpcloadError(channel.merge(what, problem, max)))

    @contextlib.contextmanager
    def private(self, channel: Channel, what: str, params: Named) -> Iterator[None]:
        """Let each rank edit its own copy. Afterwards they must be alike. Collective."""
        records = {name: self._records[p] for name, p in params.items() if p in self._records}
        blocks = {id(record.memory): record.memory for record in records.values()}
        mappings = [_mapping_of(memory) for memory in blocks.values()]
        topology = channel.topology
        try:
            self.editing = True
            with channel.together(what):
                for mapping in mappings:
                    mapping.make_private()
            yield
            with channel.together(what):
                for name, record in records.items():
                    _move_back(name, params[name], record.data)
            for mapping, memory in zip(mappings, blocks.values(), strict=True):
                mapping.make_shared(*block(len(memory), topology.local_size, topology.local_rank))
            channel.agree(what)
        finally:
            self.editing = False
            for mapping in mappings:
                mapping.make_shared()
            for name, record in records.items():
                params[name].data = record.data
            self.accept(p for p, each in self._records.items() if id(each.memory) in blocks)


def _mapping_of(memory: Any) -> Mapping:
    while not isinstance(memory, Mapping):
        if isinstance(memory, memoryview):
            memory = memory.obj
        else:
            memory = memory.base
    return memory


def _move_back(name: str, param: torch.Tensor, data: torch.Tensor) -> None:
    """Copy into shared memory the values that the program assigned by `param.data = new`."""
    if describe(param) != describe(data):
        raise refusals.RETYPED_IN_EDIT(name=name, now=describe(param), before=describe(data))
    if param.data_ptr() != data.data_ptr():
        data.copy_(param.detach())
