"""Name the file in the stack that is printed if a format's own library crashes the process."""

import faulthandler
import types
from collections.abc import Callable
from typing import Any, TypeVar

from hpcload.errors import printable

T = TypeVar("T")

_STDERR = 2
_LONGEST = 480  # characters: faulthandler cuts a name at 500


def report_crashes() -> None:
    """Have a fatal signal print the Python stacks.

    Call it before any file is mapped, since the guard against SIGBUS must be the last handler.
    """
    if not faulthandler.is_enabled():
        faulthandler.enable(_STDERR)


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def reading(path: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` from a frame that is named after `path`, so that any stack shows the file."""
    name = f"reading {printable(path)[-_LONGEST:]}"
    named = types.FunctionType(_call.__code__.replace(co_name=name, co_qualname=name), globals())
    result: T = named(function, *arguments)
    return result


def call_naming_file(function: Callable[[Any], T], item: Any) -> T:
    """Run a task of a `Spread`, whose item is a path, an object with one, or a tuple led by one."""
    subject = item
    if isinstance(item, tuple | list) and item:
        subject = item[0]
    path = getattr(subject, "path", subject)
    if isinstance(path, str):
        return reading(path, function, item)
    return function(item)
