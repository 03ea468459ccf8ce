"""Transformers' Trainer, fed by hpcload. It needs the extra "transformers".

`Trainer` is the only public name. Read `trainer.py` first. `loaders.py` makes a `Feed` (`feed.py`)
in place of a DataLoader, `inputs.py` and `packed.py` turn its batches into a model's arguments, and
`position.py` adds the loader's position to a checkpoint. An *item* is what a loss is a mean over: a
scored token, or a row. `hpcload.trainers` defines share, filler and window.
"""

from hpcload.transformers.trainer import Trainer

__all__ = ["Trainer"]
