"""Train with Lightning's own `Trainer` on hpcload's ranks and loaders.

`Strategy` is the only public name. Read `strategy.py` first. It wraps each `Loader` (`loaders.py`)
and adds two callbacks: `shares.py` weights each batch's loss, and `progress.py` saves and restores
the position. The other files serve those two. `hpcload.trainers` defines share, filler and window.
"""

# ruff: noqa: E402
from hpcload.extras import require as _require

_require("lightning", "lightning")

from hpcload.lightning.strategy import Strategy

__all__ = ["Strategy"]
