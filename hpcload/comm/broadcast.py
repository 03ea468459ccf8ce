"""Broadcast: arrays in place, anything else by value."""

from typing import Any

import numpy as np

from hpcload.comm.call import Call
from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, MismatchError, integer

_WHAT = "world.broadcast"


def _describe(form: tuple[tuple[int, ...], np.dtype[Any]] | None) -> str:
    return f"an array of shape {form[0]} and dtype {form[1]}" if form else "no array"


def broadcast(channel: Channel, value: Any, root: int) -> Any:
    """Give every rank the value of `root`. Collective."""
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    form = (value.shape, value.dtype) if is_array else None
    try:
        root = integer("root", root, 0, channel.size - 1)
        if is_array and channel.rank != root and not value.flags.writeable:
            raise ArgumentError("broadcast works in place, but the array is read-only.")
    except Exception as error:
        channel.fail(_WHAT, error)
    mark = Call(_WHAT, {"form": form}).signature if is_array else 0
    least, most = channel.synchronize(Call(_WHAT, {"root": root}), mark)
    if most == 0:
        return channel.share(_WHAT, lambda: value, root)
    if least != most:
        sent = channel.share(_WHAT, lambda: form, root)
        with channel.together(_WHAT):
            if is_array and form != sent:
                raise MismatchError(
                    f"{channel.topology.name(root)} broadcasts {_describe(sent)}, but "
                    f"{channel.topology.name(channel.rank)} passed {_describe(form)}."
                )
            if sent and not is_array:
                value = np.empty(*sent)
    plain = np.asarray(value, order="C")
    channel.spread_bytes(plain.reshape(-1).view(np.uint8), root)
    if channel.rank != root and not value.flags.c_contiguous:
        value[...] = plain
    return value
