"""Import the libraries that only some users need."""

import importlib
from typing import Any

from hpcload.errors import HpcloadError


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HpcloadError(
            f"This needs {module}, which hpcload's {extra!r} extra installs: {error}."
        ) from error
