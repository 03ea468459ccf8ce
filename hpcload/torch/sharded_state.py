"""An optimizer that holds state for this rank's slices alone, and that state's way in and out."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hpcload.comm.channel import Channel
from hpcload.gradients.layout import Slice
from hpcload.torch.ownership import Ownership, flat, pieces
from hpcload.trees import walk
from hpcload.trees.arrays import dtype_name
from hpcload.trees.pieces import Box, Lazy, Piece, Sharded
from hpcload.trees.torch_tensors import NAME, empty

_WHAT = "opt.state_dict"


class Held(NamedTuple):
    """This rank's slice of a parameter, and what the optimizer steps: it, or a flat view."""

    slice: Slice
    tensor: torch.Tensor


class ShardedState:
    """Takes over `optimizer.state_dict` and `load_state_dict`. Its groups stay whole.

    A parameter that has not been assigned, being frozen, keeps any state on every rank.
    """

    def __init__(self, channel: Channel, optimizer: Any) -> None:
        self._channel, self._optimizer = channel, optimizer
        self.ownership = Ownership(channel.size)
        self.held: dict[torch.Tensor, Held] = {}
        self._cut: list[torch.Tensor] = []  # of which this rank holds only a part
        optimizer.__sharded__ = self
        optimizer.state_dict, optimizer.load_state_dict = self._whole_state, self._load

    def assign(self, params: list[torch.Tensor], cut: bool) -> None:
        """Find owners for new parameters, and drop the state that is not this rank's."""
        self.ownership.add(params, cut)
        state = self._optimizer.state
        for param in params:
            slices = self.ownership.slices[param]
            for each in (each for each in slices if each.rank == self._channel.rank):
                tensor = param if len(slices) == 1 else flat(param)[each.start : each.stop]
                self.held[param] = Held(each, tensor)
                if tensor is not param:
                    self._cut.append(param)
            if (found := state.pop(param, None)) is not None and param in self.held:
                state[self.held[param].tensor] = self._own_part(param, found)

    def follow(self) -> None:
        """Point the views at where the parameters now lie."""
        for param in self._cut:
            each, tensor = self.held[param]
            if tensor.data_ptr() != param.data_ptr() + each.start * param.itemsize:
                tensor.data = flat(param)[each.start : each.stop]

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Show the optimizer only what this rank steps."""
        groups, held = self._optimizer.param_groups, self.held
        whole = [group["params"] for group in groups]
        try:
            for group in groups:
                group["params"] = [held[p].tensor for p in group["params"] if p in held]
            yield
        finally:
            for group, params in zip(groups, whole, strict=True):
                group["params"] = params
            for each in held.values():
                each.tensor.grad = None

    def _own_part(self, param: torch.Tensor, state: Any) -> Any:
        """Cut a parameter's state, which may be yet to be read, to this rank's slice."""
        held = self.held.get(param)

        def convert(_: walk.Path, value: Any) -> Any:
            shaped = isinstance(value, Lazy | torch.Tensor) and value.shape == param.shape
            if not shaped or held is None or held.tensor is param:
                return value.whole() if isinstance(value, Lazy) else value
            own = empty(held.tensor.shape, dtype_name(value)).to(param.device)
            for offset, view in pieces(param, held.slice, own):
                if isinstance(value, Lazy):
                    value.read(offset, view)
                else:
                    view.copy_(value[Box(offset, view.shape).slices()])
            return own

        return walk.map_leaves(convert, state)

    def _rekey(self, to_params: bool) -> None:
        state = self._optimizer.state
        for param, (_, tensor) in self.held.items():
            old, new = (tensor, param) if to_params else (param, tensor)
            if old in state:
                state[new] = state.pop(old)

    def _by_number(self, state_dict: Any) -> dict[Any, torch.Tensor]:
        groups = zip(self._optimizer.param_groups, state_dict["param_groups"], strict=False)
        return {k: p for a, b in groups for p, k in zip(a["params"], b["params"], strict=False)}

    def _load(self, state_dict: Any) -> None:
        """Keep this rank's part of a whole state."""
        params, state = self._by_number(state_dict), {}
        for number, each in state_dict["state"].items():
            param: Any = params.get(number)
            if param in self.held or param not in self.ownership.slices:
                state[number] = _read(each) if param is None else self._own_part(param, each)
        rest = _read({key: each for key, each in state_dict.items() if key != "state"})
        self._rekey(True)
        try:
            type(self._optimizer).load_state_dict(self._optimizer, {**rest, "state": state})
        finally:
            self._rekey(False)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as it would be unsharded, with `Sharded` for its tensors. Collective."""
        self._rekey(True)
        try:
            result: dict[str, Any] = type(self._optimizer).state_dict(self._optimizer)
        finally:
            self._rekey(False)
        params, own = self._by_number(result), result["state"]
        mine = {k: params[k] for k in own if params.get(k) in self.held}
        outlines = {k: self._outline(p, own[k]) for k, p in mine.items() if self._is_first(p)}
        outlines = self._channel.merge(_WHAT, outlines, dict.__or__)
        for number, param in mine.items():
            held, values = self.held[param], dict(walk.leaves(own[number]))
            for path, each in walk.leaves(outlines[number]):
                if isinstance(each, Sharded) and held.tensor is not param:
                    each.pieces = list(pieces(param, held.slice, values[path]))
                elif isinstance(each, Sharded) and values[path].numel():
                    each.pieces = [Piece((0,) * len(each.shape), values[path])]
        return {**result, "state": dict(sorted((own | outlines).items(), key=_number))}

    def _is_first(self, param: torch.Tensor) -> bool:
        return self.held[param].slice.start == 0

    def _outline(self, param: torch.Tensor, state: Any) -> Any:
        """Return what all ranks must know of a parameter's state: all but its tensors' values."""

        def convert(_: walk.Path, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if not value.ndim:
                return value.detach().to("cpu", copy=True)
            shape = value.shape if self.held[param].tensor is param else param.shape
            return Sharded(NAME, dtype_name(value), tuple(shape), [])

        return walk.map_leaves(convert, state)

    def _whole_state(self) -> Any:
        """Gather the state on every rank, in host memory. Collective."""

        def gather(_: walk.Path, value: Any) -> Any:
            if not isinstance(value, Sharded):
                return value
            whole = empty(value.shape, value.dtype)
            mine = [(at, each.detach().to("cpu", copy=True)) for at, each in value.pieces]
            for theirs in self._channel.gather(_WHAT, mine):
                for offset, each in theirs:
                    whole[Box(offset, each.shape).slices()] = each
            return whole

        return walk.map_leaves(gather, self.state_dict())


def _number(item: tuple[Any, Any]) -> tuple[bool, Any]:
    return (False, item[0]) if isinstance(item[0], int) else (True, repr(item[0]))


def _read(tree: Any) -> Any:
    return walk.map_leaves(lambda _, x: x.whole() if isinstance(x, Lazy) else x, tree)
