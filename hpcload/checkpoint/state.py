"""Read the user's objects for a checkpoint, and restore them in place."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import xxhash

from hpcload.checkpoint import encoding, loading, modules
from hpcload.checkpoint.fit import compare, fits, has_state, holds_references, is_object, parts
from hpcload.checkpoint.stored import Stored
from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentTypeError, CheckpointError
from hpcload.trees import walk
from hpcload.trees.arrays import describe, digest, is_array, state_of
from hpcload.trees.trained import Staleness


def _contents(_: walk.Path, value: Any) -> Any:
    if has_state(value):
        return state_of(value)
    if is_object(value):
        return value.get_state() if hasattr(value, "get_state") else value.bit_generator.state
    return value


def _equal(one: Any, other: Any) -> bool:
    def summary(value: Any) -> Any:
        if isinstance(value, Stored):
            value = value.alone().whole()  # other ranks may have nothing to compare
        return digest(value) if is_array(value) else repr(value)

    def same(a: Any, b: Any) -> bool:
        tied = isinstance(a, Stored) and isinstance(b, Stored) and a.name == b.name
        return tied or summary(a) == summary(b)

    ours, theirs = dict(walk.leaves(one)), dict(walk.leaves(other))
    return list(ours) == list(theirs) and all(same(ours[path], theirs[path]) for path in ours)


class _Restoring:
    """Copies saved values into the program's arrays and containers, and lists its `objects`."""

    def __init__(self) -> None:
        self.objects: list[tuple[Any, Any, walk.Path]] = []
        self._done: dict[int, tuple[Any, Any, Any]] = {}  # by id: it, what it got, and the result

    def __call__(self, ours: Any, saved: Any, path: walk.Path, taken: bool = False) -> Any:
        """Return what belongs at `path`: `ours` itself, where that can take `saved`."""
        if is_object(ours):
            self.objects.append((ours, saved, path))
            return ours
        if done := self._done.get(id(ours)):  # two entries may begin as one object
            if _equal(done[1], saved):
                loading.skip(saved)
                return done[2]
            taken = True
        before, after = parts(ours), walk.children(saved)
        growing = any(isinstance(ours, k) and isinstance(saved, k) for k in (MutableMapping, list))
        read_only = isinstance(ours, np.ndarray) and not ours.flags.writeable
        if is_array(ours) and fits(ours, saved) and not (taken or read_only):
            result = loading.fill(ours, saved)
        elif before is None or after is None or not (growing or before.keys() == after.keys()):
            return loading.read(saved)
        else:
            items = {k: self(before.get(k), each, (*path, k), taken) for k, each in after.items()}
            # The saved class may be unknown here, and version 1 knew of none.
            model = saved if type(ours) is tuple and walk.is_named_tuple(saved) else ours
            result = (walk.rebuild if taken else walk.update)(model, items)
        self._done.setdefault(id(ours), (ours, saved, result))
        return result


class State:
    """The user's dict, read afresh at each save."""

    def __init__(self, live: Any) -> None:
        if not isinstance(live, Mapping) or not all(isinstance(name, str) for name in live):
            raise ArgumentTypeError(f"state must be a dict by name, not {type(live).__name__}.")
        for name, value in live.items():
            if parts(value) is None and not (holds_references(value) or hasattr(value, "dtype")):
                raise ArgumentTypeError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in "
                    "place. Put it in a dict."
                )
        self._live, self._declared = live, list(live)
        self._switched: list[str] = []
        self._left_eval: list[str] = []
        self._staleness = Staleness()
        self._warn = functools.cache(lambda text: warnings.warn(text, RuntimeWarning, stacklevel=2))

    def declared(self) -> dict[str, Any]:
        """Return the entries that the Run was made with, as they are now."""
        return {name: self._live[name] for name in self._declared if name in self._live}

    def _leaves(self) -> dict[walk.Path, Any]:
        found = walk.leaves(self.declared(), parts)
        return {path: each for path, each in found if is_array(each) or is_object(each)}

    def _entries(self) -> dict[str, Any]:
        """Return what is saved. An entry that was added later is, if it can come back."""
        live = self._live
        return {k: live[k] for k in live if k in self._declared or self._can_add(k, live[k])}

    def _can_add(self, name: Any, value: Any) -> bool:
        try:
            encoding.encode(value, name, encoding.Arrays())
        except CheckpointError:
            pass
        else:
            if isinstance(name, str):
                return True
        self._warn(f"state[{name!r}] is not saved. Put objects in the state before making the Run.")
        return False

    def objects(self) -> Iterator[Any]:
        """Yield all that has a state of its own, at any depth. The top level comes first."""
        declared = sorted(self.declared().values(), key=is_object, reverse=True)
        return (each for _, each in walk.leaves(declared, parts) if is_object(each))

    def _arrays(self) -> dict[walk.Path, Any]:
        return {path: each for path, each in self._leaves().items() if is_array(each)}

    def _check_replaced(self) -> None:
        if paths := self._staleness.unreplaced(arrays := self._arrays()):
            self._warn(
                f"state[{paths[0][0]!r}] has kept its JAX arrays while their gradients were "
                "reduced, so checkpoints hold old values. Put the new arrays into the dict before "
                "each run.step()."
            )
        if paths := self._staleness.set_back(arrays):
            self._warn(
                f"state[{paths[0][0]!r}] has gone back to near its first values since the resume. "
                "JAX's arrays are restored by replacing them, so read them from the dict after "
                "entering the Run."
            )

    def capture(self) -> dict[str, Any]:
        """Return the plain contents of each entry. Arrays are not copied."""
        self._check_replaced()
        for path, each in self._leaves().items():
            if is_object(each) and path not in self._objects_at:
                self._warn(
                    f"state has gained an object at {walk.name_of(path)!r}, of which a resume "
                    "gives only the contents. Put objects in the state before making the Run."
                )
        return {k: walk.map_leaves(_contents, each, parts) for k, each in self._entries().items()}

    def layout(self) -> dict[str, Any]:
        """Return what the state dicts of PyTorch's objects leave out."""
        return modules.layout(self._leaves(), self._first_groups)

    def check_trained(self) -> list[str]:
        """Name, once, the parameters that a resume has left frozen or unfrozen unlike before."""
        switched, self._switched = self._switched, []
        return [name for name in self._matching.switched() if name in switched] if switched else []

    def check_modes(self) -> list[str]:
        """Name, once, the layers that a resume has left in training mode unlike before."""
        left, self._left_eval = self._left_eval, []
        return [name for name in self._matching.left_eval() if name in left] if left else []

    def begin(self) -> None:
        """Note which arrays and objects the job begins with. `outline` is a hash of that."""
        self._first_groups = modules.group_counts(self._leaves())
        self._objects_at = {path for path, x in self._leaves().items() if is_object(x)}
        found = [(repr(k), describe(x) if is_array(x) else "") for k, x in self._leaves().items()]
        text = repr([sorted(self._declared), sorted(found)])
        self.outline = xxhash.xxh3_64_hexdigest(text.encode())

    def restore(
        self, channel: Channel, what: str, read: Callable[[], tuple[Any, Any, Any]]
    ) -> None:
        """Take the entries that `read` gives, beside their job's `outline` and `layout`.

        If this job begins alike, any other difference is the program's own doing. Collective.
        """
        with channel.together(what):
            (saved, outline, layout), ours = read(), self.declared()
            compare(ours, saved, strict=outline != self.outline)
            self._matching = modules.Matching(self._leaves(), layout)
            self._matching.check(saved)
            for text in self._matching.warnings if channel.rank == 0 else ():
                self._warn(text)
        with channel.together(what):
            self._matching.add_groups()
            self._switched, self._left_eval = self._matching.switched(), self._matching.left_eval()
            restoring, first = _Restoring(), self._arrays()
            values = {name: restoring(ours.get(name), saved[name], (name,)) for name in saved}
            if walk.update(self._live, ours | values) is not self._live:
                raise CheckpointError("state must be a dict, to take what is immutable within it.")
            self._staleness.note_resume(first, self._arrays())
            # Models first: a DistributedOptimizer notes their buffers as it is restored.
            for each in restoring.objects:
                if hasattr(each[0], "named_buffers"):
                    loading.load(*each)
        for name in self._declared:  # one at a time, since some are collective
            with channel.together(what):
                for each in restoring.objects:
                    if each[2][0] == name and not hasattr(each[0], "named_buffers"):
                        loading.load(*each)
