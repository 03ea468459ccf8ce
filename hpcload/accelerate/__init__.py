"""An Accelerator that prepares hpcload's loaders. It needs the extra "transformers"."""

from hpcload.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
