"""The structure of the state as a job begins, which is what a rerun will restore into.

Whatever the program adds or replaces later must be something that a rerun can rebuild.
"""

import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from hpcload.checkpoint import classes
from hpcload.checkpoint.encoding import FACTORIES
from hpcload.checkpoint.fit import is_object, parts
from hpcload.checkpoint.framework import Frameworks
from hpcload.errors import CheckpointError
from hpcload.trees import walk
from hpcload.trees.arrays import describe, is_array

_STANDARD = dict, list, deque, OrderedDict, Counter, SimpleNamespace
_FIX = "Put it in the state before making the Run"


def _nodes(node: Any, path: walk.Path = ()) -> Iterator[tuple[walk.Path, Any]]:
    """Yield the containers and the leaves below `node`."""
    for key, each in (parts(node) or {}).items():
        yield (*path, key), each
        yield from _nodes(each, (*path, key))


def _classes_in(captured: Mapping[str, Any]) -> Iterator[tuple[walk.Path, type]]:
    """Yield the classes that a restore must find: of records, and of members of Enums."""
    for path, node in _nodes(captured):
        if walk.is_named_tuple(node) or dataclasses.is_dataclass(type(node)):
            yield path, type(node)
        members: Any = [node]
        if isinstance(node, dict | set | frozenset):
            members = node
        for each in members:
            if isinstance(each, enum.Enum):
                yield path, type(each)


def _form(container: Any) -> object:
    """Return a container's type and settings, which a restore in place leaves as they are."""
    if isinstance(container, deque):
        return type(container), container.maxlen
    if isinstance(container, defaultdict):
        factory = container.default_factory
        return type(container), getattr(factory, "__qualname__", type(factory))
    return type(container)


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def _refusal(path: walk.Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{walk.name_of(path)!r} in the Run's state {problem}.")


class Outline:
    """Made on entering a Run. Two jobs with equal `hash` begin with the same arrays and objects."""

    def __init__(
        self, live: Mapping[str, Any], captured: Mapping[str, Any], frameworks: Frameworks
    ) -> None:
        self._frameworks = frameworks
        self._signatures: dict[walk.Path, Mapping[str, str]] = {}
        self._forms: dict[walk.Path, object] = {}
        self.classes = {classes.name_of(kind): kind for _, kind in _classes_in(captured)}
        described: dict[str, list[tuple[str, str]]] = {name: [] for name in live}
        for path, node in _nodes(live):
            if is_array(node):
                described[path[0]].append((repr(path), describe(node)))
            elif is_object(node):
                described[path[0]].append((repr(path), ""))
                self._signatures[path] = self._signature(node)
            elif parts(node) is not None:
                self._forms[path] = _form(node)
        self.entry_hashes = {name: _hash(sorted(found)) for name, found in described.items()}
        everything = sorted(pair for found in described.values() for pair in found)
        self.hash = _hash([sorted(live), everything])

    def _signature(self, value: Any) -> Mapping[str, str]:
        for framework in self._frameworks.values():
            found = framework.signature(value)
            if found is not None:
                return found
        if isinstance(value, np.random.Generator):
            return {"class": type(value.bit_generator).__name__}
        return {"class": type(value).__name__}

    def hash_of(self, paths: list[walk.Path]) -> str:
        """Hash the signatures that the objects at `paths` began with."""
        return _hash(sorted(repr((path, self._signatures.get(path))) for path in paths))

    def retyped(self, live: Mapping[str, Any]) -> list[str]:
        """Name the containers that the program has replaced by ones of another kind."""
        return [
            str(walk.name_of(path))
            for path, node in _nodes(live)
            if path in self._forms and parts(node) is not None and self._forms[path] != _form(node)
        ]

    def check(self, live: Mapping[str, Any]) -> None:
        """Raise `CheckpointError` for what a rerun could not restore as it is now."""
        for name in live:
            if not isinstance(name, str):
                raise _refusal((name,), "is not named by a string. Give it such a key")
        for path, node in _nodes(live):
            if is_object(node) or path in self._signatures:
                self._check_object(path, node)
            elif parts(node) is not None and self._forms.get(path) != _form(node):
                self._check_new_container(path, node)

    def _check_object(self, path: walk.Path, value: Any) -> None:
        if path not in self._signatures:
            problem = (
                f"is a {type(value).__name__} that was added during the Run, so a rerun would "
                f"have no object to restore. {_FIX}"
            )
            raise _refusal(path, problem)
        first = self._signatures[path]
        now = self._signature(value)
        for part in (*first, *now):
            if part in first and part in now and first[part] in (now[part], ""):
                continue
            was = first.get(part, "absent") or "there"
            became = now.get(part, "absent") or "there"
            problem = (
                f"has changed during the Run: its {part} was {was}, and is {became}. A rerun could "
                f"not restore it into the first. {_FIX}, under a key of its own"
            )
            raise _refusal(path, problem)

    def _check_new_container(self, path: walk.Path, node: Any) -> None:
        kind = type(node)
        if kind in _STANDARD or (isinstance(node, tuple) and not walk.is_named_tuple(node)):
            return
        if kind is defaultdict:
            if node.default_factory not in FACTORIES.values():
                problem = (
                    f"is a new defaultdict whose factory no checkpoint can hold. {_FIX}, or use "
                    f"one of {', '.join(FACTORIES)}"
                )
                raise _refusal(path, problem)
            return
        is_record = walk.is_named_tuple(node) or dataclasses.is_dataclass(node)
        if not is_record or type(classes.make_record(kind, dict(parts(node) or {}))) is not kind:
            problem = f"is a new {kind.__name__}, which a rerun could not make again. {_FIX}"
            raise _refusal(path, problem)

    def check_classes(self, captured: Mapping[str, Any]) -> None:
        """Raise `CheckpointError` for a class in the state's contents that a rerun cannot find."""
        for path, kind in _classes_in(captured):
            if classes.find(*classes.name_of(kind), self.classes) is None:
                problem = (
                    f"has a new {kind.__name__}, whose class a rerun could not find. {_FIX}, or "
                    "define the class at the top of a module, under that name"
                )
                raise _refusal(path, problem)
