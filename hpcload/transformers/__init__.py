"""Transformers' Trainer, fed by hpcload. It needs the extra "transformers"."""

from hpcload.transformers.trainer import Trainer

__all__ = ["Trainer"]
