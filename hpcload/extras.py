"""Import optional dependencies."""

import importlib
from typing import Any

from hpcload.errors import HpcloadError


class MissingExtraError(HpcloadError, ModuleNotFoundError):
    """A library cannot be imported. Programs catch that as Python's error or as ours."""


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module.partition('.')[0]}, which hpcload's {extra!r} extra installs: "
            f"{error}."
        ) from error
