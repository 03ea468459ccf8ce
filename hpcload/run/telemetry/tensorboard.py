"""TensorBoard's event files, written at once: a thread's queue would be lost in a kill."""

import time
from pathlib import Path
from typing import Any

from hpcload.extras import require


class TensorBoard:
    """A new event file. Its START event makes TensorBoard drop earlier values from `step` on."""

    def __init__(self, folder: Path, step: int) -> None:
        self._protos = require("tensorboardX.proto.event_pb2", "tensorboard")
        self._scalar = require("tensorboardX.summary", "tensorboard").scalar
        writer = require("tensorboardX.event_file_writer", "tensorboard").EventsWriter
        folder.mkdir(exist_ok=True)
        # The suffix keeps the starts in order: two may fall within one second.
        self._file = writer(str(folder / "events"), f".{time.time_ns()}")
        session = self._protos.SessionLog
        self._event(step, session_log=session(status=session.START))

    def _event(self, step: int, **content: Any) -> None:
        self._file.write_event(self._protos.Event(wall_time=time.time(), step=step, **content))

    def write(self, steps: dict[int, dict[str, float]]) -> None:
        """Record the metrics of finished steps."""
        for step, values in steps.items():
            for name, value in values.items():
                self._event(step, summary=self._scalar(name, value))
        self._file.flush()

    def close(self) -> None:
        """Close the file."""
        self._file.close()
