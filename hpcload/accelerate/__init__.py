"""An Accelerator that prepares hpcload's loaders. It needs the extra "transformers".

`Accelerator` is the only public name. Read `accelerator.py`, and then `prepared.py`, which iterates
a loader for it. `hpcload.transformers` also uses `joining.py`, `weights.py` and `gathering.py`.
`hpcload.trainers` defines share, filler and window.
"""

from hpcload.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
