"""The user's dict of state: reading it for a checkpoint, and checking that it would resume.

`Run` owns one `State`, and uses it on the program's thread.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from hpcload import replicas
from hpcload.checkpoint import encoding
from hpcload.checkpoint.fit import has_state, holds_references, is_object, parts
from hpcload.checkpoint.format import STATE
from hpcload.checkpoint.framework import Frameworks, Leaves
from hpcload.checkpoint.outline import Outline
from hpcload.checkpoint.ranks import stream_fingerprints
from hpcload.checkpoint.weights import Weights
from hpcload.comm.channel import Channel
from hpcload.comm.world import World, context_of
from hpcload.errors import ArgumentTypeError
from hpcload.gate import Gate, gate_of, reading
from hpcload.generators import generator_state, is_generator
from hpcload.trees import walk
from hpcload.trees.arrays import is_array, state_of
from hpcload.trees.trained import Trained

_WHAT = "checking the Run's state"
_RECHECKS = 3  # after a suspicion, since a step's check and a save's may both precede the next step


def _contents(_: walk.Path, value: Any) -> Any:
    if has_state(value):
        return state_of(value)
    if is_generator(value):
        return generator_state(value)
    return value


def contents_of(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain contents of each entry. Arrays are not copied. Collective."""
    with reading():
        return {k: walk.map_leaves(_contents, each, parts) for k, each in entries.items()}


def _arrays(leaves: Leaves) -> dict[walk.Path, Any]:
    return {path: each for path, each in leaves.items() if is_array(each)}


def _trainers(gate: Gate) -> list[object]:
    return [trainer for each in gate.family() for trainer in each.trainers]


def _can_be_restored_in_place(value: Any) -> bool:
    if parts(value) is not None or isinstance(value, set | bytearray):
        return True
    return holds_references(value) or hasattr(value, "dtype")


class State:
    """The user's dict `live`, read afresh at each save. Call `begin` on entering the Run.

    A model that is wholly in evaluation mode is saved with the modes of its last step, since a
    rerun goes on to train. Set `keep_modes` for a save at the very point where a rerun comes in.
    """

    outline: Outline
    first_streams: dict[walk.Path, int]

    def __init__(self, live: Any) -> None:
        if not isinstance(live, Mapping) or not all(isinstance(name, str) for name in live):
            raise ArgumentTypeError(f"state must be a dict by name, not {type(live).__name__}.")
        for name, value in live.items():
            if not _can_be_restored_in_place(value):
                raise ArgumentTypeError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in "
                    "place. Put it in a dict."
                )
        self.live = live
        self.frameworks = Frameworks()
        self.keep_modes = False
        self.updated_in_place: set[str] = set()  # as in `Weights.check`, over all jobs of the run
        self._declared = list(live)
        self._weights: weakref.WeakKeyDictionary[Trained, Weights] = weakref.WeakKeyDictionary()
        self._gate = Gate()  # the world's, while it is watched
        self._watches = contextlib.ExitStack()
        self._clock: Callable[[], int] = int
        self._rechecks = 0

    def begin(self) -> None:
        """Note what the job begins with, before any restore. Collective."""
        self._declared = [name for name in self.live if isinstance(name, str)]
        captured = self.capture()  # first, since reading a sharded model puts its shards in place
        leaves = self.leaves()
        self.frameworks.add_imported(leaves)
        self.outline = Outline(self.declared(), captured, self.frameworks)
        self.first_streams = stream_fingerprints(leaves)

    def declared(self) -> dict[str, Any]:
        """Return the entries that the Run began with, as they are now."""
        return {name: self.live[name] for name in self._declared if name in self.live}

    def leaves(self) -> dict[walk.Path, Any]:
        """Return the arrays and objects, at any depth."""
        found = walk.leaves(dict(self.live), parts)
        return {path: each for path, each in found if is_array(each) or is_object(each)}

    def objects(self) -> Iterator[Any]:
        """Yield the objects that have a state of their own, at any depth, the top level first."""
        declared = sorted(self.declared().values(), key=is_object, reverse=True)
        return (each for _, each in walk.leaves(declared, parts) if is_object(each))

    def capture(self) -> dict[str, Any]:
        """Return the plain contents of each entry. Arrays are not copied. Collective."""
        return contents_of(self.live)

    def layout(self) -> dict[str, Any]:
        """Return what a restore must know beside the contents."""
        leaves = self.leaves()
        frameworks = {k: x.layout(leaves, self.keep_modes) for k, x in self.frameworks.items()}
        return {
            "outline": self.outline.hash,
            "entry_outlines": self.outline.entry_hashes,
            "retyped": self.outline.retyped(self.live),
            "updated_in_place": sorted(self.updated_in_place),
            "frameworks": frameworks,
        }

    def models_digest(self) -> str:
        """Return a digest that is equal on ranks with the same models, and not on stages."""
        leaves = self.leaves()
        found = []
        for each in self.frameworks.values():
            found.append(self.outline.hash_of([k for k, x in leaves.items() if each.is_model(x)]))
            found.append(str(each.weights_digest(leaves)))
        return " ".join(found)

    def flags_digest(self) -> Hashable:
        """Summarise which parameters are frozen and which layers are in evaluation mode."""
        leaves = self.leaves()
        return tuple(each.flags(leaves) for each in self.frameworks.values())

    def frozen(self) -> set[str]:
        """Return the stored names of the models' parameters that are not trained."""
        leaves = self.leaves()
        return {STATE + name for each in self.frameworks.values() for name in each.frozen(leaves)}

    def is_accumulating(self) -> bool:
        """Tell whether the program is accumulating gradients by hand on this rank."""
        leaves = self.leaves()
        return any(each.is_accumulating(leaves) for each in self.frameworks.values())

    def adopt_flags(self) -> None:
        """Have a second restore give the present flags, as when a branch has set its own."""
        leaves = self.leaves()
        for each in self.frameworks.values():
            each.adopt_flags(leaves)

    def find_weights(self, gate: Gate) -> None:
        """Note where the arrays of each `Gradients` lie. Call it before a restore replaces them."""
        for trainer in _trainers(gate):
            if isinstance(trainer, Trained) and trainer not in self._weights:
                self._weights[trainer] = Weights(trainer, _arrays(self.leaves()))

    @contextlib.contextmanager
    def watching(self, world: World, clock: Callable[[], int]) -> Iterator[None]:
        """Record which trainers step within this block, for `check`. Enter after the restore."""
        gate = gate_of(context_of(world))
        self._gate = gate
        self._clock = clock
        self.find_weights(gate)
        with self._watches:
            for framework in self.frameworks.values():
                self._watches.enter_context(framework.watching(_trainers(gate), clock))
            for each in gate.family():
                self._watches.enter_context(self._hooking(each))
            yield

    @contextlib.contextmanager
    def _hooking(self, gate: Gate) -> Iterator[None]:
        outer = gate.on_training

        def on_training(trainer: object) -> None:
            self._on_training(trainer)
            outer(trainer)

        gate.on_training = on_training
        try:
            yield
        finally:
            gate.on_training = outer
            gate.unchecked = False

    def _on_training(self, trainer: object) -> None:
        if isinstance(trainer, Trained):
            self._on_mean(trainer)
            return
        if not self.frameworks:  # the program has imported one within the Run
            for framework in self.frameworks.add_imported(self.leaves()):
                self._watches.enter_context(framework.watching([], self._clock))
        for framework in self.frameworks.values():
            if framework.note_step(trainer):
                self._gate.unchecked = True

    def _on_mean(self, trained: Trained) -> None:
        weights = self._weights.get(trained)
        if weights is None:
            weights = Weights(trained, _arrays(self.leaves()))
            self._weights[trained] = weights
        weights.mean_at = self._clock()
        if not weights.started:
            weights.start(trained, _arrays(self.leaves()))
            self._gate.unchecked = True

    def check(self, channel: Channel) -> None:
        """Raise `CheckpointError` on every rank if a resume would go wrong. Collective.

        Call it before each save, now and then, and at a step at which `Gate.unchecked` is set. It
        clears that flag, unless a suspicion needs further steps to confirm.
        """
        self._gate.unchecked = False
        with channel.together(_WHAT):
            self.outline.check(self.live)
        with channel.together(_WHAT):
            with contextlib.ExitStack() as stack:
                for framework in self.frameworks.values():
                    stack.enter_context(framework.reading())
                stack.enter_context(reading())
                captured = self.capture()
            for name, contents in captured.items():
                encoding.encode(contents, STATE + name, encoding.Arrays())
            self.outline.check_classes(captured)
            leaves = self.leaves()
            arrays = _arrays(leaves)
            suspicions = [each.check(leaves, captured) for each in self.frameworks.values()]
            for trained, weights in list(self._weights.items()):
                suspicions.append(weights.check(trained, arrays, captured, self.updated_in_place))
        self._compare_weights(channel, self._gate, arrays)
        with channel.together(_WHAT):
            for part, gate in self._gate.of_parts():
                self._compare_weights(part, gate, arrays)
        _, is_suspect = channel.agree(_WHAT, any(suspicions))
        if is_suspect:
            self._rechecks = _RECHECKS
        elif self._rechecks:
            self._rechecks -= 1
        self._gate.unchecked = self._rechecks > 0

    def _compare_weights(self, channel: Channel, gate: Gate, arrays: dict[walk.Path, Any]) -> None:
        """Raise if weights that have just been updated by a mean differ. Collective."""
        if channel.size == 1:
            return
        groups: list[dict[Any, int]] = []
        for trained, weights in list(self._weights.items()):
            if trained not in gate.trainers:
                continue
            # Between two means, ranks may take steps of their own.
            if weights.mean_at >= self._clock() - 1 and not trained.are_buffers:
                groups += weights.candidates(arrays)
        digests = {name: each for group in groups for name, each in group.items()}
        differing = replicas.differing(channel, _WHAT, digests)
        names = {next(iter(group)) for group in groups if group.keys() <= differing.keys()}
        if differing:
            names = channel.merge(_WHAT, names, set.union)
        if names:
            name = min(names, key=str)
            raise replicas.weights_differ(
                channel, f"At step {self._clock():,}", name, differing[name]
            )
