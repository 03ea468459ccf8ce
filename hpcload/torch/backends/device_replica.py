"""Broadcast each rank's updated parameter slices, in buckets, through a process group.

This is the `Replica` of `DeviceBackend` under `shard=True`. `Sharding` calls `gather` on every rank
after each update.
"""

from collections import deque
from typing import Any, NamedTuple

import torch

from hpcload.comm.channel import Channel
from hpcload.torch import compat
from hpcload.torch.backends import device_accumulator
from hpcload.torch.backends.backend import Owners
from hpcload.torch.ownership import flat
from hpcload.torch.process_group import Group
from hpcload.torch.shared_parameters import Named

_IN_FLIGHT = 4  # buckets, which bounds the memory of their copies


class _Bucket(NamedTuple):
    owner: int
    slices: list[torch.Tensor]
    lengths: list[int]


class DeviceReplica:
    """A `Replica` in which each rank has a private copy, updated by broadcasts."""

    def __init__(self, channel: Channel, group: Group) -> None:
        self._channel = channel
        self._group = group
        self.route({})

    def hold(self, trained: Named, frozen: Named) -> None:
        for param in trained.values():
            has_gaps = torch.empty_like(param, device="meta").stride() != param.stride()
            if has_gaps:
                param.data = param.data.clone()

    def route(self, owners: Owners) -> None:
        self._owners = owners
        self._addresses = [param.data_ptr() for param in owners]
        self._buckets: list[_Bucket] = []
        most = device_accumulator.BUCKET_BYTES
        filling: dict[tuple[int, torch.dtype], _Bucket] = {}
        for param, slices in owners.items():
            for owner, start, stop in slices:
                values = flat(param)[start:stop]
                if device_accumulator.is_large(values):  # it is sent where it lies
                    self._buckets.append(_Bucket(owner, [values], [len(values)]))
                    continue
                key = owner, param.dtype
                bucket = filling.setdefault(key, _Bucket(owner, [], []))
                bucket.slices.append(values)
                bucket.lengths.append(len(values))
                if sum(bucket.lengths) * values.itemsize >= most:
                    self._buckets.append(filling.pop(key))
        self._buckets += filling.values()

    def check(self, what: str) -> None:
        """Do nothing, since no other rank reads these parameters."""

    def gather(self) -> None:
        if self._addresses != [param.data_ptr() for param in self._owners]:  # `param.data = new`
            self.route(self._owners)
        under_way: deque[tuple[_Bucket, torch.Tensor, Any]] = deque()
        with self._channel:
            for bucket in self._buckets:
                if len(under_way) == _IN_FLIGHT:
                    self._finish_broadcast(*under_way.popleft())
                message = self._message(bucket)
                work = self._group.backend.broadcast(message, bucket.owner)
                under_way.append((bucket, message, work))
            while under_way:
                self._finish_broadcast(*under_way.popleft())

    def _message(self, bucket: _Bucket) -> torch.Tensor:
        if len(bucket.slices) == 1:
            return bucket.slices[0]
        if bucket.owner == self._channel.rank:
            return torch.cat(bucket.slices)
        return bucket.slices[0].new_empty(sum(bucket.lengths))

    def _finish_broadcast(self, bucket: _Bucket, message: torch.Tensor, work: Any) -> None:
        work.wait()
        if len(bucket.slices) > 1 and bucket.owner != self._channel.rank:
            compat.copy_each(bucket.slices, message.split_with_sizes(bucket.lengths))

    def close(self) -> None:
        self.route({})
