"""Describe a function, so that a later job can tell whether it has the same one.

The description has the user's own code that the function reaches by name, and the plain values that
this code names. Of a library's objects it has only a model's weights and a tokenizer's settings, so
making batches again must show the rest.

`FolderMap` calls `describe` on rank 0 for the recipe. If the folder holds earlier rows, every rank
compares the two descriptions.
"""

import argparse
import enum
import functools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from hpcload.store.mapping import code, tokenizers
from hpcload.store.schema import raw
from hpcload.trees.arrays import kind_of

Description = dict[str, Any]

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_DEEPEST = 16
_SAMPLED = 4096  # elements of a tensor, or of an array that is too large to hash whole
_LARGEST_ARRAY = 1 << 28
_ENTRIES = {"__call__", "__getitem__", "forward"}  # methods that are called without their names
_STANDARD = os.path.join(sysconfig.get_path("stdlib"), "")


def _is_users(module_name: str | None) -> bool:
    """Tell whether a module is the program's own. A library's code changes with each release."""
    if (module_name or "").partition(".")[0] in ("hpcload", *sys.stdlib_module_names):
        return False
    path = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD)
    return module_name == "__main__" or not is_installed


def _array_hash(values: Any) -> str:
    if isinstance(values, np.ndarray) and values.nbytes <= _LARGEST_ARRAY:
        data = raw(np.ascontiguousarray(values))
    elif isinstance(values, np.ndarray):
        data = raw(values.flat[:_SAMPLED])
    else:
        flat = values.detach().reshape(-1)
        data = kind_of(values).bits(flat[:: len(flat) // _SAMPLED + 1])
    return f"{values.dtype}{tuple(values.shape)}{xxhash.xxh3_64_hexdigest(data.data)}"


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return bool(value.layout == torch.strided and not value.is_meta and not value.is_quantized)


def _settings_of(tokenizer: Any) -> dict[str, str]:
    """Return each setting as one text. A vocabulary is too large to be walked."""
    texts = {}
    for name, value in tokenizers.settings(tokenizer).items():
        texts[name] = ascii(sorted(value.items()) if isinstance(value, dict) else value)
    return texts


def _shortened(text: str, noun: str) -> str:
    if len(text) <= 60:
        return text
    return f"a {noun} with the hash {xxhash.xxh3_64_hexdigest(ascii(text).encode())}"


class _Walk:
    """Follows names from a function. An attribute counts if any code that is reached names it."""

    def __init__(self, names: code.Names, sources: code.Sources) -> None:
        self.names = names  # it grows, and the next walk begins with it
        self.code: dict[str, list[str | None]] = {}
        self.values: dict[str, str] = {}
        self._sources = sources
        self._seen: dict[int, Any] = {}
        self.tokenizers: dict[str, Any] = {}

    def add(self, path: str, value: Any, depth: int = 0) -> None:
        """Describe a value under the name by which it was reached."""
        text = self._spell(path, value, depth + 1)
        self.values[path] = _shortened(text, type(value).__name__)

    def _spell(self, path: str, value: Any, depth: int) -> str:
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, _PLAIN):
            return ascii(value.item() if isinstance(value, np.number) else value)
        if isinstance(value, re.Pattern):
            return ascii((value.pattern, value.flags))
        if (isinstance(value, np.ndarray) and not value.dtype.hasobject) or _is_tensor(value):
            return _array_hash(value)
        if type(value) is tuple and set(map(type, value)) <= {str, int, bytes}:  # as an n-gram is
            return f"[{', '.join(map(ascii, value))}]"
        if depth > _DEEPEST or id(value) in self._seen:
            return "an object"
        if isinstance(value, list | tuple | set | frozenset | dict):
            self._seen[id(value)] = value
            text = self._spell_items(path, value, depth)
            del self._seen[id(value)]
            return text
        if isinstance(value, types.FunctionType) and _is_users(value.__globals__.get("__name__")):
            self._seen[id(value)] = value
            self._add_function(path, value, depth)
            return "an object"
        return self._spell_object(path, value, depth)

    def _spell_items(self, path: str, items: Any, depth: int) -> str:
        if not isinstance(items, dict) and set(map(type, items)) <= {str, int}:  # perhaps millions
            texts = list(map(ascii, items))
            spelled = sorted(texts) if isinstance(items, set | frozenset) else texts
        elif isinstance(items, dict):
            spelled = []
            for key in self._keys(path, items):
                name = self._spell(path, key, _DEEPEST + 1)
                spelled.append(f"{name}: {self._spell(f'{path}[{name}]', items[key], depth + 1)}")
            spelled.sort()
        elif isinstance(items, set | frozenset):
            spelled = sorted(self._spell(path, each, _DEEPEST + 1) for each in items)
        else:
            spelled = [self._spell(f"{path}[{k}]", each, depth + 1) for k, each in enumerate(items)]
        return f"[{', '.join(spelled)}]"

    def _keys(self, path: str, items: dict[Any, Any]) -> Iterable[Any]:
        """Of a dict that is only used as in `settings["length"]`, the other keys do not count."""
        name = re.findall(r"\w+", path)[-1]
        if name in self.names.subscripted and name not in self.names.used_whole:
            return [key for key in items if key in self.names.texts]
        return items

    def _add_function(self, path: str, function: types.FunctionType, depth: int) -> None:
        compiled = function.__code__
        self.code[path] = [code.bytecode_hash(compiled), self._sources.hash(function)]
        names = code.names_in(compiled)
        for known, more in zip(self.names, names, strict=True):
            known.update(more)
        reached = {
            name: function.__globals__[name] for name in names.globals & function.__globals__.keys()
        }
        for name, cell in zip(compiled.co_freevars, function.__closure__ or (), strict=True):
            try:
                reached[name] = cell.cell_contents
            except ValueError:  # it has no value yet
                continue
        for name in names.assigned:
            reached.pop(name, None)
        arguments = reversed(compiled.co_varnames[: compiled.co_argcount])
        reached.update(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        reached.update(function.__kwdefaults__ or {})
        for name in sorted(reached):
            self.add(f"{path} > {name}", reached[name], depth)

    def _members(self, value: Any) -> Mapping[str, Any]:
        """Return what to follow from an object, without running any code of its own."""
        if isinstance(value, functools.partial):
            given = {"func": value.func, "args": value.args, "keywords": sorted(value.keywords)}
            return {**value.keywords, **given}
        if isinstance(value, types.BuiltinMethodType) and tokenizers.is_one(value.__self__):
            return {"__self__": value.__self__}
        if isinstance(value, types.MethodType):
            return {"__func__": value.__func__, "__self__": value.__self__}
        if isinstance(value, staticmethod | classmethod):
            return {"__func__": value.__func__}
        if isinstance(value, property):
            return {"fget": value.fget}
        if isinstance(value, functools.cached_property):
            return {"func": value.func}
        if isinstance(value, types.ModuleType):
            if _is_users(value.__name__):
                return self._named(vars(value))
            return {}
        kind = value if isinstance(value, type) else type(value)
        try:
            own = dict(object.__getattribute__(value, "__dict__"))
        except AttributeError:
            own = {}
        members = {}
        if _is_users(kind.__module__) or isinstance(
            value, argparse.Namespace | types.SimpleNamespace
        ):
            members = self._named(own)
            for base in reversed(kind.__mro__):
                if _is_users(base.__module__):
                    members |= self._class_members(base, value)
        if "__wrapped__" in own:  # by a library's decorator
            members["__wrapped__"] = own["__wrapped__"]
        return members

    def _class_members(self, kind: type, value: Any) -> dict[str, Any]:
        members = {}
        for name, member in self._named(vars(kind)).items():
            if isinstance(member, types.MemberDescriptorType) and not isinstance(value, type):
                members[name] = getattr(value, name, None)  # a slot
            else:
                members[f"class.{name}"] = member
        return members

    def _named(self, members: Mapping[str, Any]) -> dict[str, Any]:
        return {k: members[k] for k in (self.names.attributes | _ENTRIES) & members.keys()}

    def _spell_object(self, path: str, value: Any, depth: int) -> str:
        self._seen[id(value)] = value
        members = self._members(value)
        for name in sorted(members):
            self.add(f"{path}.{name}", members[name], depth)
        if tokenizers.is_one(value):
            self.tokenizers[path] = value
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.nn.Module):
            self.add(f"{path}.parameters()", list(value.parameters()), depth)
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | np.ufunc | type):
            del self._seen[id(value)]
            return str(value.__name__)
        return "an object"


def describe(function: Any) -> Description:
    """Return JSON for `code_difference` and `value_difference`."""
    sources = code.Sources()
    names = code.Names.empty()
    while True:
        known = sum(map(len, names))
        walk = _Walk(names, sources)
        walk.add("function", function)
        if known == sum(map(len, names)):
            break
    for path, tokenizer in walk.tokenizers.items():
        for name, text in _settings_of(tokenizer).items():
            walk.values[f"{path}.{name}"] = _shortened(text, "value")
    return {"python": code.PYTHON, "code": walk.code, "values": walk.values, "state": []}


def noting_state(before: Description, function: Any) -> Description:
    """Mark the values that calls have changed since `before`, such as counters and caches."""
    now = describe(function)["values"]
    changed = {path for path, text in before["values"].items() if now.get(path) != text}
    return {**before, "state": sorted(changed | set(before["state"]))}


def joined(old: Description, new: Description) -> Description:
    """Return the later description of one function, with the state that either has noted."""
    return {**new, "state": sorted({*old["state"], *new["state"]})}


def _name(path: str) -> str:
    if path == "function":
        return "it"
    return f"`{path.removeprefix('function > ')}`"


def code_difference(old: Description, new: Description) -> str | None:
    """Return the cause of a refusal, if the code is not the same."""
    is_same_python = old["python"] == new["python"]
    for path in sorted(old["code"].keys() & new["code"].keys()):
        old_bytecode, old_syntax = old["code"][path]
        new_bytecode, new_syntax = new["code"][path]
        if old_syntax and new_syntax:
            differs = old_syntax != new_syntax
        else:
            differs = is_same_python and old_bytecode != new_bytecode
        if differs:
            whose = "its code" if path == "function" else f"the code of {_name(path)}"
            return f"by another function: {whose} differs."
    if old["code"] and new["code"] and not old["code"].keys() & new["code"].keys():
        return "by another function: its code differs."
    return None


def value_difference(old: Description, new: Description) -> str | None:
    """Return the cause of a refusal, if the code names a value that is not the same."""
    state = {*old["state"], *new["state"]}
    for path in sorted(old["values"].keys() & new["values"].keys() - state):
        if old["values"][path] != new["values"][path]:
            return (
                f"by another function: {_name(path)} was {old['values'][path]}, and is "
                f"{new['values'][path]} now."
            )
    return None
