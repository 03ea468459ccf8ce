"""Refuse to verify a program whose loaders are on a part of `world.split`.

A `Loader` calls this as it is made, and a `Run` as it is entered.
"""

from hpcload.comm.context import Context
from hpcload.errors import HpcloadError
from hpcload.probe.probe import PROBE


def refuse_parts(context: Context) -> None:
    """Raise under the probe if a loader's world is only some of the job's ranks."""
    if PROBE is not None and context.channel.size < context.root.channel.size:
        raise HpcloadError(
            "hpcload verify cannot check a loader on a part of world.split: it compares with one "
            "rank, which cannot hold tensor- or pipeline-parallel parts. Verify the program with "
            "data parallelism alone."
        )
