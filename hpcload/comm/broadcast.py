"""Broadcast: arrays in place, anything else by value."""

from typing import Any

import numpy as np

from hpcload.comm.call import Call
from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, MismatchError, integer

_WHAT = "world.broadcast"


def _describe(form: tuple[tuple[int, ...], np.dtype[Any]] | None) -> str:
    if form is None:
        return "no array"
    shape, dtype = form
    return f"an array of shape {shape} and dtype {dtype}"


def broadcast(channel: Channel, value: Any, root: int) -> Any:
    """Give every rank the value of `root`. Collective."""
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    form = None
    form_hash = 0
    if is_array:
        form = value.shape, value.dtype
        form_hash = Call(_WHAT, {"form": form}).signature
    try:
        root = integer("root", root, 0, channel.size - 1)
        if is_array and channel.rank != root and not value.flags.writeable:
            raise ArgumentError("broadcast works in place, but the array is read-only.")
    except Exception as error:
        channel.fail(_WHAT, error)
    least, most = channel.synchronize(Call(_WHAT, {"root": root}), form_hash)
    if most == 0:  # no rank has passed an array
        return channel.share(_WHAT, lambda: value, root)
    if least != most:  # some rank has passed None, or an array that does not match
        sent = channel.share(_WHAT, lambda: form, root)
        with channel.together(_WHAT):
            if is_array and form != sent:
                raise MismatchError(
                    f"{channel.topology.name(root)} broadcasts {_describe(sent)}, but "
                    f"{channel.topology.name(channel.rank)} passed {_describe(form)}."
                )
            if sent and not is_array:
                value = np.empty(*sent)
    contiguous = np.asarray(value, order="C")
    channel.spread_bytes(contiguous.reshape(-1).view(np.uint8), root)
    if channel.rank != root and not value.flags.c_contiguous:
        value[...] = contiguous
    return value
