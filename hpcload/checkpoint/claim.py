"""Keep a run's directory to one live job."""

from pathlib import Path

from hpcload.checkpoint import folders
from hpcload.comm import claim
from hpcload.errors import CheckpointError


def _prepare(directory: Path) -> None:
    (directory / folders.FOLDER).mkdir(exist_ok=True)
    folders.sweep(directory)


class Claim(claim.Claim):
    """Raises `CheckpointError` if a live job has the directory, or if it cannot be written."""

    def __init__(self, directory: Path) -> None:
        try:
            super().__init__(directory, CheckpointError, _prepare)
        except OSError as error:
            raise CheckpointError(f"{directory} cannot hold a run: {error}.") from error
