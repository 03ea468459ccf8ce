"""The optimizer state of `shard=True`, which a rank holds only for its own slices."""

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
    """This rank's slice, and the tensor that is stepped: the parameter, or a flat view of it."""

    slice: Slice
    tensor: torch.Tensor


class ShardedState:
    """Takes over `optimizer.state_dict` and `load_state_dict`. Its groups stay whole.

    A parameter that has not been assigned, being frozen, keeps any state on every rank.
    """

    def __init__(self, channel: Channel, optimizer: Any) -> None:
        self._channel = channel
        self._optimizer = optimizer
        self.ownership = Ownership(channel.size)
        self.held: dict[torch.Tensor, Held] = {}
        self._cut: list[torch.Tensor] = []  # of which this rank holds only a part
        optimizer.__sharded__ = self
        optimizer.state_dict = self._whole_state
        optimizer.load_state_dict = self._load

    def assign(self, params: list[torch.Tensor], cut: bool) -> None:
        """Find owners for new parameters, and drop the state that is not this rank's."""
        self.ownership.add(params, cut)
        state = self._optimizer.state
        for param in params:
            slices = self.ownership.slices[param]
            for each in slices:
                if each.rank != self._channel.rank:
                    continue
                tensor = param
                if len(slices) > 1:
                    tensor = flat(param)[each.start : each.stop]
                    self._cut.append(param)
                self.held[param] = Held(each, tensor)
            found = state.pop(param, None)
            if found is not None and param in self.held:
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
        groups = self._optimizer.param_groups
        held = self.held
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
                if isinstance(value, Lazy):
                    return value.whole()
                return value
            own = empty(held.tensor.shape, dtype_name(value)).to(param.device)
            for offset, view in pieces(param, held.slice, own):
                if isinstance(value, Lazy):
                    value.read(offset, view)
                else:
                    view.copy_(value[Box(offset, view.shape).slices()])
            return own

        return walk.map_leaves(convert, state)

    def _rekey(self, to_params: bool) -> None:
        """Key the state by whole parameters, as a state dict needs, or by the stepped tensors."""
        state = self._optimizer.state
        for param, (_, tensor) in self.held.items():
            if to_params and tensor in state:
                state[param] = state.pop(tensor)
            elif not to_params and param in state:
                state[tensor] = state.pop(param)

    def _params_by_index(self, state_dict: Any) -> dict[Any, torch.Tensor]:
        params: dict[Any, torch.Tensor] = {}
        for ours, saved in zip(
            self._optimizer.param_groups, state_dict["param_groups"], strict=False
        ):
            params.update(zip(saved["params"], ours["params"], strict=False))
        return params

    def _load(self, state_dict: Any) -> None:
        """Keep this rank's part of a whole state."""
        params = self._params_by_index(state_dict)
        state = {}
        for number, each in state_dict["state"].items():
            param: Any = params.get(number)
            if param is None:
                state[number] = _read(each)
            elif param in self.held or param not in self.ownership.slices:
                state[number] = self._own_part(param, each)
        rest = _read({key: each for key, each in state_dict.items() if key != "state"})
        self._rekey(to_params=True)
        try:
            type(self._optimizer).load_state_dict(self._optimizer, {**rest, "state": state})
        finally:
            self._rekey(to_params=False)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as it would be unsharded, with `Sharded` for its tensors. Collective."""
        self._rekey(to_params=True)
        try:
            result: dict[str, Any] = type(self._optimizer).state_dict(self._optimizer)
        finally:
            self._rekey(to_params=False)
        params = self._params_by_index(result)
        own = result["state"]
        mine = {k: params[k] for k in own if params.get(k) in self.held}
        metadata = {k: self._metadata(p, own[k]) for k, p in mine.items() if self._is_first(p)}
        metadata = self._channel.merge(_WHAT, metadata, dict.__or__)
        for number, param in mine.items():
            held = self.held[param]
            values = dict(walk.leaves(own[number]))
            for path, each in walk.leaves(metadata[number]):
                if isinstance(each, Sharded) and held.tensor is not param:
                    each.pieces = list(pieces(param, held.slice, values[path]))
                elif isinstance(each, Sharded) and values[path].numel():
                    each.pieces = [Piece((0,) * len(each.shape), values[path])]
        return {**result, "state": dict(sorted((own | metadata).items(), key=_sort_key))}

    def _is_first(self, param: torch.Tensor) -> bool:
        return self.held[param].slice.start == 0

    def _metadata(self, param: torch.Tensor, state: Any) -> Any:
        """Return what all ranks must know of a parameter's state: all but its tensors' values."""

        def convert(_: walk.Path, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if not value.ndim:
                return value.detach().to("cpu", copy=True)
            shape = param.shape
            if self.held[param].tensor is param:
                shape = value.shape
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


def _sort_key(item: tuple[Any, Any]) -> tuple[bool, Any]:
    if isinstance(item[0], int):
        return (False, item[0])
    return (True, repr(item[0]))


def _read(tree: Any) -> Any:
    def read(_: walk.Path, value: Any) -> Any:
        if isinstance(value, Lazy):
            return value.whole()
        return value

    return walk.map_leaves(read, tree)
