"""Train with Lightning's own `Trainer` on hpcload's ranks and loaders."""

# ruff: noqa: E402
from hpcload.extras import require as _require

_require("lightning", "lightning")

from hpcload.lightning.strategy import Strategy

__all__ = ["Strategy"]
