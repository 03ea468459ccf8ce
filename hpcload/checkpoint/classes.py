"""Find the program's classes by the names that a checkpoint has. Nothing is imported for that."""

import dataclasses
import enum
import sys
from collections.abc import Mapping
from typing import Any

# The classes that the state began with, by module and name. Only so can a local one be found.
Known = Mapping[tuple[str, str], type]


def name_of(kind: type) -> tuple[str, str]:
    """Return the module and the name under which a class is stored."""
    return kind.__module__, kind.__qualname__


def find(module: str, name: str, known: Known) -> Any:
    """Return the class of that name, or None."""
    if (module, name) in known:
        return known[module, name]
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type):
        return found
    return None


def make_record(kind: Any, items: dict[Any, Any]) -> Any:
    """Return a named tuple or dataclass if `kind` is one with these fields, else a tuple or dict.

    None of the class's code runs.
    """
    if dataclasses.is_dataclass(kind):
        if {field.name for field in dataclasses.fields(kind)} != items.keys():
            return items
        result = object.__new__(kind)  # type: ignore[arg-type]
        for key, value in items.items():
            object.__setattr__(result, key, value)
        return result
    if not all(isinstance(key, int) for key in items):
        return items
    if kind and issubclass(kind, tuple) and len(getattr(kind, "_fields", "?")) == len(items):
        return tuple.__new__(kind, items.values())
    return tuple(items.values())


def make_member(kind: Any, value: Any) -> Any:
    """Return the member of an Enum that has `value`, or the value if `kind` is no Enum."""
    if kind and issubclass(kind, enum.Enum):
        return kind(value)
    return value
